"""Print the results of ``cornernet evaluate`` and ``cornernet check`` as tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from ..utils.errors import format_count
from ..utils.logging import escape_unprintable

# Markup is disabled, because class names and paths may contain brackets.
_stdout_console = Console(markup=False, emoji=False, highlight=False)


def _escape_text(value: object) -> str:
    return escape_unprintable(value, _stdout_console.encoding)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*map(_escape_text, row))
    _stdout_console.print(table)


def _format_percent(value: float | None) -> str:
    return '-' if value is None else f'{100 * value:.1f}%'


def _format_threshold(value: float | None) -> str:
    return '-' if value is None else f'{value:.2f}'


def print_evaluation(result: dict[str, Any]) -> None:
    """Print the metrics and the error counts of the dict that ``evaluate()`` returns."""
    metric_keys = ['AP', 'AP50', 'AP75', 'precision', 'recall']

    def format_row(name: str, metrics: dict[str, Any]) -> list[str]:
        return [name, *(_format_percent(metrics[key]) for key in metric_keys)]

    class_rows = [
        [*format_row(name, metrics), *(_format_threshold(metrics[key]) for key in ('score_thr', 'best_score_thr'))]
        for name, metrics in [('all', result), *result['classes'].items()]
    ]
    _print_table(['class', *metric_keys, 'thr', 'best thr'], class_rows)
    _stdout_console.print()
    _print_table(['size', *metric_keys], [format_row(name, metrics) for name, metrics in result['sizes'].items()])
    totals = f'{format_count(result["boxes"], "object")} in {format_count(result["images"], "image")}'
    _stdout_console.print(f'\nOf {totals}, at these thresholds:')
    for heading, counts in (('missed objects', result['errors']), ('false boxes', result['false_causes'])):
        cause_rows = [(cause.replace('_', ' '), count) for cause, count in counts.items()]
        _stdout_console.print()
        _print_table([heading, 'count'], [*cause_rows, ('total', sum(counts.values()))])


def print_dataset_summary(summary: dict[str, dict[str, Any]]) -> None:
    """Print the dict that ``check_dataset()`` returns, with one column per split, followed by its warnings."""
    splits = summary.values()
    count_keys = ['images', 'boxes', 'crowd_regions', 'images_without_boxes']
    rows = [[key.replace('_', ' '), *(split[key] for split in splits)] for key in count_keys]
    rows += [
        [f'box side, {statistic}', *(split['box_sizes'].get(statistic, '') for split in splits)]
        for statistic in ('min', 'p10', 'median', 'p90', 'max')
    ]
    class_names = sorted({name for split in splits for name in split['classes']})
    rows += [[f'class {name}', *(split['classes'].get(name, 0) for split in splits)] for name in class_names]
    _print_table(['', *summary], rows)
    for split in splits:
        if 'held_back_for_val' in split:
            holdout = format_count(split['held_back_for_val'], 'image')
            _stdout_console.print(f'There is no separate val split: training will hold out {holdout}.')
        for warning in split.get('notes', ()):
            _stdout_console.print(_escape_text(warning), soft_wrap=True)
        for cause, count in split['skipped'].items():
            _stdout_console.print(_escape_text(f'Skipped {count}: {cause}'), soft_wrap=True)
