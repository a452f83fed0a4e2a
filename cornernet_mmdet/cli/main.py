"""The ``cornernet`` command. Each subcommand imports its implementation lazily, so that ``--help`` is fast."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import compat
from ..compat.deferred_imports import defer_unused_imports
from ..config_files import DEFAULT_PRESET, get_preset_paths
from ..inference.stream_source import DEFAULT_TIMEOUT
from ..utils.errors import InputError, format_count, format_items
from ..utils.logging import handle_cli_errors, logger
from ..utils.user_modules import import_user_module
from ..version import __version__
from . import tables

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class UnlabelledPolicy(StrEnum):
    skip = 'skip'
    background = 'background'


class LabelFormat(StrEnum):
    coco = 'coco'
    yolo = 'yolo'
    voc = 'voc'
    cvat = 'cvat'
    labelme = 'labelme'
    label_studio = 'label-studio'


DataArgument = Annotated[
    list[Path], typer.Argument(metavar='DATA...', help='A dataset of images and annotations. Several are merged.')
]
ReportDirectoryOption = Annotated[Path | None, typer.Option('--out', help='The directory to write report.html to.')]
ModelArgument = Annotated[
    Path, typer.Argument(metavar='MODEL', help='A .pth file from train or convert, or a .onnx file from export.')
]
JsonOption = Annotated[bool, typer.Option('--json', help='Print the result as JSON.')]
UnlabelledOption = Annotated[
    UnlabelledPolicy | None,
    typer.Option(help='How to treat images without an annotation file. The default depends on the format.'),
]
TileOption = Annotated[
    bool | None,
    typer.Option(
        '--tile/--no-tile',
        help='Predict on tiles at the training scale. Default: only for images much larger than in training.',
    ),
]
DeviceOption = Annotated[
    str | None, typer.Option(help='cpu, cuda, cuda:N or a GPU index. Default: a GPU if there is one.')
]
SizeOption = Annotated[
    int | None, typer.Option(help='The long side to which images are resized. Default: as in training.')
]
FlipOption = Annotated[
    bool | None,
    typer.Option('--flip/--no-flip', help='Also predict on the mirrored image, which takes twice as long.'),
]
ThresholdOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar='T', help="The minimum score: 0.3, or by class as helmet=0.4,vest=0.3. Default: the model's threshold."
    ),
]


def _parse_threshold_option(arguments: list[str] | None) -> Any:
    from ..inference.thresholds import parse_thresholds

    try:
        return parse_thresholds(arguments)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint='--score-thr') from None


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _apply_global_options(
    context: typer.Context,
    modules: Annotated[
        list[str] | None,
        typer.Option('--import', metavar='MODULE', help='A module name or .py file that registers custom components.'),
    ] = None,
    version: Annotated[
        bool, typer.Option('--version', is_eager=True, callback=_print_version, help='Print the version.')
    ] = False,
) -> None:
    """Train, evaluate, run and export CornerNet object detectors."""
    compat.keep_freed_memory()
    if not modules and context.invoked_subcommand in ('predict', 'evaluate', 'export'):
        context.with_resource(compat.hide_unused_packages())
    if not modules and context.invoked_subcommand == 'predict' and 'torch' not in sys.modules:
        context.with_resource(defer_unused_imports())
    for module in modules or ():
        import_user_module(module)


@app.command()
def train(
    data: DataArgument,
    out: Annotated[Path, typer.Option(help='A new or empty directory for the run.')],
    model: Annotated[
        str | None,
        typer.Option(
            help=f'{", ".join(get_preset_paths())}, or a config that inherits from one. Default: {DEFAULT_PRESET}.'
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(help='A checkpoint to fine-tune, from this package, MMDetection or the original CornerNet.'),
    ] = None,
    # These are strings, because Path would turn an unset shell variable into the current directory.
    teacher: Annotated[
        str | None,
        typer.Option(metavar='PATH', help='A checkpoint to learn from, usually of a slower and more accurate model.'),
    ] = None,
    teacher_images: Annotated[
        list[str] | None,
        typer.Option(metavar='PATH', help='A directory of unlabeled images, which --teacher labels for training.'),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(help='The number of epochs. Default: chosen from the size of the dataset.')
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(help='The wall-clock time for the entire command, instead of --epochs.')
    ] = None,
    early_stop: Annotated[
        int | None, typer.Option(metavar='N', help='End the run after N validations without a better AP.')
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help='The number of images per step and process. Default: 2 to 16.')
    ] = None,
    size: Annotated[int | None, typer.Option(help='The long side to which images are resized.')] = None,
    lr: Annotated[float | None, typer.Option(help='The learning rate. Default: scaled with the batch size.')] = None,
    flip: Annotated[
        bool | None,
        typer.Option(
            '--flip/--no-flip', help='Flip training images horizontally. Default: yes, or as --weights was trained.'
        ),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help='The number of GPUs; 0 trains on the CPU. Default: 1 if available.')
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help='The random seed. On a CPU, the same seed gives the same weights.')
    ] = None,
    unlabelled: UnlabelledOption = None,
    tensorboard: Annotated[bool, typer.Option('--tensorboard', help='Also write TensorBoard logs.')] = False,
    overrides: Annotated[
        list[str] | None, typer.Option('--set', metavar='KEY=VALUE', help='Override a config value. Repeatable.')
    ] = None,
    resume: Annotated[bool, typer.Option('--resume', help='Resume the run in OUT, if there is one.')] = False,
) -> None:
    """Train a model, and write best.pth, config.py and report.html to the directory OUT."""
    from ..apis import train as train_api

    if teacher_images and len(teacher_images) > 1:
        raise InputError(
            f'--teacher-images takes one directory, got {teacher_images}. Pass a directory with links to them.'
        )
    train_api.train(
        data,
        out,
        model=model,
        weights=weights,
        teacher=teacher,
        teacher_images=teacher_images[0] if teacher_images else None,
        epochs=epochs,
        minutes=minutes,
        early_stop=early_stop,
        batch_size=batch_size,
        size=size,
        lr=lr,
        flip=flip,
        gpus=gpus,
        seed=seed,
        unlabelled=unlabelled,
        tensorboard=tensorboard,
        set=overrides,
        resume=resume,
    )


@app.command()
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    split: Annotated[str, typer.Option(help='The split to evaluate on: train, val or test.')] = 'val',
    score_thr: ThresholdOption = None,
    device: DeviceOption = None,
    size: SizeOption = None,
    flip: FlipOption = None,
    tile: TileOption = None,
    unlabelled: UnlabelledOption = None,
    out: ReportDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print COCO AP, overall and per class, and the causes of errors."""
    from ..apis import evaluate as evaluate_api

    settings = dict(score_thr=_parse_threshold_option(score_thr), device=device, size=size, flip=flip)
    result = evaluate_api.evaluate(model, data, split, tile, unlabelled, out, **settings)
    if as_json:
        print(json.dumps(result))
    else:
        tables.print_evaluation(result)


@app.command()
def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar='INPUT...', help='Images, videos and directories; or one video URL or camera index.'),
    ],
    out: Annotated[
        Path,
        typer.Option(help='The directory for annotated copies and predictions.json, or for the dataset of --format.'),
    ],
    score_thr: ThresholdOption = None,
    device: DeviceOption = None,
    size: SizeOption = None,
    flip: FlipOption = None,
    tile: TileOption = None,
    explain: Annotated[bool, typer.Option('--explain', help='Also draw the heatmaps and the paired corners.')] = False,
    classes: Annotated[
        list[str] | None, typer.Option(metavar='NAMES', help='Keep only these comma-separated classes.')
    ] = None,
    max_boxes: Annotated[
        int | None, typer.Option(min=1, help='The maximum number of boxes per image, by descending score.')
    ] = None,
    label_format: Annotated[
        LabelFormat | None,
        typer.Option('--format', help='Write a dataset to correct and train on, instead of annotated copies.'),
    ] = None,
    every: Annotated[int, typer.Option(min=1, help='The stride between the predicted video frames.')] = 1,
    timeout: Annotated[
        float, typer.Option(help='The seconds without a frame after which a URL or camera fails.')
    ] = DEFAULT_TIMEOUT,
    skip_images: Annotated[
        bool, typer.Option('--no-pictures', help='Write only predictions.json, without annotated copies.')
    ] = False,
) -> None:
    """Detect objects in images and videos."""
    from ..apis.predict import PredictOptions, predict_files

    options = PredictOptions(
        score_thr=_parse_threshold_option(score_thr),
        tile=tile,
        classes=classes,
        max_boxes=max_boxes,
        explain=explain,
        label_format=label_format,
        frame_step=every,
        write_copies=not skip_images,
        device=device,
        size=size,
        flip=flip,
        timeout=timeout,
    )
    raise typer.Exit(0 if predict_files(model, inputs, out, options) else 1)


@app.command()
def check(
    data: DataArgument,
    unlabelled: UnlabelledOption = None,
    out: ReportDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a dataset, and print its statistics, skipped boxes and errors."""
    from ..apis import check_dataset

    summary = check_dataset.check_dataset(data, unlabelled, out)
    if as_json:
        print(json.dumps(summary))
    else:
        tables.print_dataset_summary(summary)
    errors = dict.fromkeys(error for split in summary.values() for error in split['problems'])
    for error in errors:
        logger.error(f'Error: {error}')
    raise typer.Exit(1 if errors else 0)


@app.command()
def convert(
    weights: Annotated[
        Path,
        typer.Argument(
            metavar='WEIGHTS', help="A .pkl of the original CornerNet, or a checkpoint of MMDetection's CornerNet."
        ),
    ],
    out: Annotated[Path, typer.Option(help='The checkpoint to write.')],
    classes: Annotated[
        str | None,
        typer.Option(help="Comma-separated class names in label order. Default: the file's, or else COCO's."),
    ] = None,
) -> None:
    """Convert the weights of another CornerNet implementation to a self-contained checkpoint."""
    from ..apis.convert import convert_checkpoint

    checkpoint = convert_checkpoint(weights, out, classes.split(',') if classes else None)
    class_names = checkpoint.spec.classes
    class_count = format_count(len(class_names), 'class', 'classes')
    logger.info(f'{out}: weights of {checkpoint.origin}, for {class_count}: {format_items(class_names)}')


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(metavar='CHECKPOINT', help='A .pth file from train or convert.')],
    out: Annotated[Path, typer.Option(help='The .onnx file to write.')],
    size: Annotated[
        tuple[int, int] | None, typer.Option(metavar='H W', help='Fix the height and width of the input.')
    ] = None,
    long_side: SizeOption = None,
    flip: FlipOption = None,
    int8: Annotated[
        Path | None,
        typer.Option(metavar='DATA', help='Quantize to int8 on this dataset, and print the AP before and after.'),
    ] = None,
    unlabelled: UnlabelledOption = None,
) -> None:
    """Export one ONNX file that includes pre- and postprocessing, and verify it with onnxruntime."""
    from ..apis.export import export_onnx

    export_onnx(checkpoint, out, size, int8, unlabelled, long_side, flip)


@app.command(context_settings=dict(allow_extra_args=True, ignore_unknown_options=True, allow_interspersed_args=False))
def mmdet(
    context: typer.Context,
    tool: Annotated[str, typer.Argument(metavar='TOOL', help='The name of the script, such as browse_dataset.')],
) -> None:
    """Run one of MMDetection's scripts with the remaining arguments."""
    from .mmdet_tools import run_script

    run_script(tool, context.args)


def main() -> None:
    """Run the command line. This is the entry point of the ``cornernet`` script."""
    with handle_cli_errors():
        app()
