"""Find the input files of ``cornernet predict``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..spec import PixelRange
from ..utils.errors import InputError
from .sources import MEDIA_SUFFIXES, InputImage, list_input_files, read_input_file, read_stream_images
from .stream_source import DEFAULT_TIMEOUT, StreamSource, parse_stream_source


class InputFile(NamedTuple):
    """An image or video to predict."""

    path: Path  # starts with the command-line argument
    relative_path: Path  # relative to the argument if that is a directory, else the file name
    stream: StreamSource | None = None  # for a URL or a camera, whose paths only name its outputs

    def read_images(self, pixel_range: PixelRange | None, frame_step: int) -> Iterator[InputImage]:
        if self.stream:
            return read_stream_images(self.stream, frame_step)
        return read_input_file(self.path, pixel_range, frame_step)


@dataclass
class InputListing:
    """The contents of the paths on the command line."""

    files: list[InputFile] = field(default_factory=list)
    unsupported_files: list[str] = field(default_factory=list)  # neither images nor videos
    errors: list[str] = field(default_factory=list)  # one message for each directory that cannot be listed


def _parse_stream_argument(argument: Path | str, timeout: float) -> StreamSource | None:
    """A number is a camera index, unless a file or a directory has that name."""
    is_index = str(argument).isdecimal() and not Path(argument).exists()
    return parse_stream_source(int(str(argument)) if is_index else argument, timeout)


def find_inputs(
    arguments: Sequence[Path | str], output_directory: Path, timeout: float = DEFAULT_TIMEOUT
) -> InputListing:
    """List each image and video in ``arguments`` once, excluding the outputs of earlier runs."""
    for argument in arguments:
        if stream := _parse_stream_argument(argument, timeout):
            if len(arguments) > 1:
                raise InputError(f'{stream.name} may never end, so it must be the only input, got {len(arguments)}.')
            path = Path(f'{stream.stem}.mp4')
            return InputListing([InputFile(path, path, stream)])
    paths = list(map(Path, arguments))
    _check_missing_paths(paths)
    listing = InputListing()
    files_by_real_path: dict[Path, InputFile] = {}
    for path in paths:
        if not path.is_dir():
            files_by_real_path.setdefault(path.resolve(), InputFile(path, Path(path.name)))
            continue
        if output_directory.resolve() == path.resolve():
            raise InputError(f'--out must not be the input directory {path}.')
        files = list_input_files(path, ('',), listing.errors.append)
        if not any(map(_is_media_file, files)):
            raise InputError(' '.join([f'{path} contains no images or videos.', *listing.errors]))
        for file in files:
            if _is_media_file(file):
                files_by_real_path.setdefault(file.resolve(), InputFile(file, file.relative_to(path)))
            else:
                listing.unsupported_files.append(str(file))
    listing.files = list(files_by_real_path.values())
    return listing


def _is_media_file(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def _check_missing_paths(paths: Sequence[Path]) -> None:
    """Reject a probable typo before the run can replace the results of the previous one.

    A missing image or video among existing paths is tolerated here, and reported when it is read.
    """
    missing_paths = [path for path in paths if not path.exists()]
    for path in missing_paths:
        if len(missing_paths) == len(paths) or not _is_media_file(path):
            raise InputError(f'{path} does not exist.')
