"""Write a run's curves as ``loss.png`` and ``ap.png``."""

from contextlib import suppress
from pathlib import Path

from matplotlib.figure import Figure

from ..utils.fileio import atomic_write
from ..utils.ownership import FileConflictError, claim_file
from .curves import Curve, TrainingCurves

# Matplotlib writes its name into a PNG's Software field, which is within this many bytes of the start.
_PNG_HEADER_BYTES = 256


def _has_matplotlib_marker(path: Path) -> bool:
    with path.open('rb') as file:
        return b'Matplotlib' in file.read(_PNG_HEADER_BYTES)


def _write_plot(path: Path, curves: list[Curve], y_label: str, y_scale: str, y_factor: float = 1) -> None:
    figure = Figure(figsize=(7, 4), layout='constrained')
    axes = figure.add_subplot(xlabel='step', ylabel=y_label, yscale=y_scale)
    for curve in curves:
        axes.plot(curve.steps, [y_factor * value for value in curve.values], '.-', label=curve.name)
    axes.grid(alpha=0.3)
    if curves:
        figure.legend(loc='outside right upper')
    with suppress(FileConflictError), atomic_write(path, claim_file(path, _has_matplotlib_marker)) as temporary_path:
        figure.savefig(temporary_path)


def write_plots(run_directory: Path, curves: TrainingCurves) -> None:
    """Write both plots. An existing file of either name is preserved, unless it is a plot."""
    _write_plot(run_directory / 'loss.png', curves.losses, 'loss', 'log')
    _write_plot(run_directory / 'ap.png', curves.val_aps, 'val AP in percent', 'linear', y_factor=100)
