"""Renders the report's templates and writes ``report.html``."""

import os
import re
from pathlib import Path
from typing import Any

import jinja2

from ...utils.errors import InputError, format_count
from ...utils.fileio import Publisher, atomic_write
from ...utils.logging import escape_unprintable
from ...utils.ownership import claim_file
from .figures import shorten_text

REPORT_FILE = 'report.html'
_MARKER = re.compile(rb'<meta name="generator" content="cornernet (check|evaluate|train)">')


def _escape_template_value(value: Any) -> Any:
    """Escape control characters and undecodable file name bytes. ``Markup`` is already rendered, and is skipped."""
    if type(value) is str and not value.isprintable():
        return escape_unprintable(value, 'utf-8')
    return value


def _format_percent(ratio: float | None) -> str:
    return '-' if ratio is None or ratio < 0 else f'{100 * ratio:.1f}'


def _render_report(command: str, title: str, sections: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_template_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_count=format_count, format_percent=_format_percent, shorten=shorten_text)
    sections = dict.fromkeys(('model', 'run', 'data')) | sections
    return environment.get_template('report.html').render(command=command, title=title, **sections)


def _read_report_command(path: Path) -> str | None:
    """Return the command that wrote the file at ``path``, or ``None`` if there is no report."""
    if not path.is_file():
        return None
    with path.open('rb') as file:
        match = _MARKER.search(file.read(512))
    return match[1].decode() if match else None


def _claim_report_file(output_directory: Path, command: str) -> Publisher:
    """Return the publisher for ``report.html``. It first renames another command's report to its backup name."""
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        raise InputError(f'--out must be a directory, but {output_directory} is not.')
    report_path = output_directory / REPORT_FILE
    previous_command = _read_report_command(report_path)
    publish_report = claim_file(report_path, lambda path: _read_report_command(path) is not None)
    if previous_command in (None, command):
        return publish_report
    backup_path = output_directory / f'report-{previous_command}.html'
    publish_backup = claim_file(backup_path, lambda path: _read_report_command(path) == previous_command)

    def publish_after_backup(temporary_path: Path, path: Path) -> None:
        publish_backup(path, backup_path)
        publish_report(temporary_path, path)

    return publish_after_backup


def check_report_directory(output_directory: Path, command: str) -> None:
    """Raise ``InputError`` if :func:`write_report` would overwrite a file that is not a report."""
    _claim_report_file(output_directory, command)


def write_report(output_directory: Path, command: str, title: str, **sections: Any) -> Path:
    """Write ``report.html`` and return its path. Another command's report is renamed to ``report-COMMAND.html``.

    Args:
        output_directory: The directory to write into.
        command: ``'check'``, ``'evaluate'`` or ``'train'``.
        title: The heading of the report.
        **sections: The template variables of any of the sections ``model``, ``run`` and ``data``.
    """
    html = _render_report(command, title, sections)
    report_path = output_directory / REPORT_FILE
    with atomic_write(report_path, _claim_report_file(output_directory, command)) as temporary_path:
        temporary_path.write_text(html, 'utf-8', 'backslashreplace')
    return report_path
