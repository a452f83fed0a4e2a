"""Time the suite's models and YOLO on the same images, and plot their mean AP against that time."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from cornernet_mmdet import Detector, compat
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.image_io.decoding import read_image

from .prediction import measure_detector_ms, measure_yolo_ms

# The results of Ultralytics' own trainer, which this project does not depend on. docs/benchmarks.md has the method.
_PEER_RESULTS_FILE = Path(__file__).with_name('peer_results.json')
_TIMED_IMAGE_COUNT = 8


class Entry(NamedTuple):
    """One model, trained on one dataset."""

    checkpoint: Path
    ap: float


class Point(NamedTuple):
    """The means of one model over the datasets."""

    name: str
    ap: float
    milliseconds: float | None  # None if YOLO was not timed
    is_peer: bool = False


def measure_points(
    entries_by_name: dict[str, dict[str, Entry]], datasets_root: Path, yolo_python: Path | None
) -> list[Point]:
    """Time each model at the image size that it trained with, on one thread, from decoded pixels to boxes.

    Args:
        entries_by_name: The entry of each model for each dataset.
        datasets_root: The directory that contains the datasets.
        yolo_python: The interpreter of an environment with ultralytics, or ``None`` to leave YOLO untimed.
    """
    compat.keep_freed_memory()
    peer = json.loads(_PEER_RESULTS_FILE.read_text())
    datasets = list(next(iter(entries_by_name.values())))
    times: dict[str, list[float]] = {name: [] for name in entries_by_name}
    peer_times = []
    for dataset in datasets:
        paths = DatasetReader(datasets_root / dataset).read_split('val').paths
        paths = paths[:: max(len(paths) // _TIMED_IMAGE_COUNT, 1)][:_TIMED_IMAGE_COUNT]
        images = [read_image(path) for path in paths]
        for name, entries in entries_by_name.items():
            times[name].append(measure_detector_ms(Detector(entries[dataset].checkpoint, 'cpu'), images))
        if yolo_python:
            peer_times.append(measure_yolo_ms(yolo_python, peer['architecture'], 'pt', peer['size'], paths, 1))
    points = [
        Point(name, statistics.mean(entry.ap for entry in entries.values()), statistics.mean(times[name]))
        for name, entries in entries_by_name.items()
    ]
    if not peer['ap'].keys() >= set(datasets):  # a mean over other datasets would not be comparable
        return points
    peer_ap = statistics.mean(peer['ap'][dataset] for dataset in datasets)
    return [*points, Point(peer['name'], peer_ap, statistics.mean(peer_times) if peer_times else None, is_peer=True)]


def draw_plot(points: list[Point], training_minutes: int, path: Path) -> None:
    """Write a scatter plot with a logarithmic time axis. An untimed point is drawn as a horizontal line."""
    figure = Figure(figsize=(6.4, 3.6), layout='constrained')
    axes = figure.subplots()
    for point in points:
        color = 'tab:gray' if point.is_peer else 'tab:blue'
        if point.milliseconds is None:
            axes.axhline(point.ap, color=color, linestyle='--', label=point.name)
            axes.legend()
            continue
        position = (point.milliseconds, point.ap)
        axes.scatter(*position, color=color, marker='s' if point.is_peer else 'o')
        axes.annotate(point.name, position, (0, 7), textcoords='offset points', ha='center', color=color)
    axes.set(
        xscale='log',
        xlabel='Prediction time per image on one CPU thread (ms)',
        ylabel='AP, mean of five datasets',
        title=f'After {training_minutes} minutes of training on one CPU thread',
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.15, 0.2)
    axes.grid(alpha=0.3)
    figure.savefig(path, metadata=dict(Date=None))
