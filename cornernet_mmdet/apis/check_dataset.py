"""``check_dataset()``, which ``cornernet check`` calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..annotations.dataset_reader import DatasetReader
from ..annotations.statistics import summarize_dataset
from ..utils.logging import logger


def check_dataset(data: Sequence[Path], unlabelled: str | None, out: Path | None) -> dict[str, dict[str, Any]]:
    """Validate one or more datasets, and return the summary that ``cornernet check --json`` prints.

    Args:
        data: The datasets, which are merged as for training.
        unlabelled: How to treat images without an annotation file: ``'background'`` or ``'skip'``.
        out: A directory to write ``report.html`` into.
    """
    if out is None:
        return summarize_dataset(DatasetReader(data, True, unlabelled))
    from ..evaluation.report.data_section import build_data_section  # slow to import
    from ..evaluation.report.html_writer import check_report_directory, write_report

    check_report_directory(out, 'check')
    reader = DatasetReader(data, True, unlabelled)
    summary = summarize_dataset(reader)
    report_path = write_report(out, 'check', f'Dataset {reader.name}', data=build_data_section(reader, summary))
    logger.info(f'Report: {report_path}')
    return summary
