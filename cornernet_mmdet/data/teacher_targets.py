"""The files in which a run stores its teacher's outputs, and their conversion to training targets.

The directory has a manifest, and one ``.npz`` file per image that is named after the teacher's and the image's content.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..annotations.annotation_table import match_classes
from ..models.distillation import get_target_grid_size
from ..utils.errors import InputError
from ..utils.fileio import atomic_write, compute_file_digest

MANIFEST_FILE = 'manifest.json'
RESTORE_HINT = 'Restore it, or fine-tune the last checkpoint in a new directory, with --weights and --teacher.'
#: Each use of an unlabeled image draws its score threshold from this range, as a multiple of the teacher's threshold.
#: A box is then a positive about as often as the teacher is confident of it.
THRESHOLD_RATIOS = (0.5, 1.5)
# Labeled images are repeated until they make up this fraction of an epoch.
_MIN_LABELED_FRACTION = 0.2
_TEACHER_DIGEST_LENGTH = 16
#: The glob pattern of the file names from :func:`get_output_path`.
OUTPUT_PATTERN = '[0-9a-f]' * _TEACHER_DIGEST_LENGTH + '_' + '[0-9a-f]' * 64 + '.npz'


class TeacherOutput(NamedTuple):
    """What the teacher computed for one image."""

    features: NDArray[np.float16]  # [C, h, w]
    region: NDArray[np.float32]  # [2, 2] the image's top-left and bottom-right x, y, where the map spans 0 to 1
    boxes: NDArray[np.float32]  # [N, 6] x1, y1, x2, y2 in the image's pixels, the teacher's label, and the score
    image_size: NDArray[np.int64]  # [2] width and height


class UnlabeledImage(msgspec.Struct, array_like=True):
    """An image of ``--teacher-images``, with the teacher's boxes."""

    relative_path: str
    digest: str
    width: int
    height: int
    boxes: list[list[float]]  # as in TeacherOutput


class Manifest(msgspec.Struct):
    """The index of a directory of teacher outputs."""

    teacher_digest: str
    classes: list[str]
    score_thr: float
    image_digests: set[str]  # the images that have an output file
    unlabeled_images: list[UnlabeledImage]


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path}, which holds the teacher's boxes, cannot be read: {error}. {RESTORE_HINT}") from None


def write_manifest(directory: Path, manifest: Manifest) -> None:
    with atomic_write(directory / MANIFEST_FILE) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(manifest, order='deterministic'))


def get_output_path(directory: Path, teacher_digest: str, image_digest: str) -> Path:
    return directory / f'{teacher_digest[:_TEACHER_DIGEST_LENGTH]}_{image_digest}.npz'


def read_output(path: Path) -> TeacherOutput:
    try:
        with np.load(path) as arrays:
            return TeacherOutput(**arrays)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"The teacher's output {path} cannot be read: {error}. {RESTORE_HINT}") from None


def write_output(path: Path, output: TeacherOutput) -> None:
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, **output._asdict())


def count_labeled_repeats(labeled_count: int, unlabeled_count: int) -> int:
    """Return how often each labeled image occurs in an epoch."""
    min_labeled_count = unlabeled_count * _MIN_LABELED_FRACTION / (1 - _MIN_LABELED_FRACTION)
    return max(round(min_labeled_count / labeled_count), 1)


def warp_features(output: TeacherOutput, sample_to_image: NDArray[np.float64], sample_size: Sequence[int]) -> Tensor:
    """Resample the teacher's features of a whole image on the grid of an augmented sample.

    Args:
        output: The teacher's output.
        sample_to_image: The ``[3, 3]`` homography from the sample's pixels to the image, which spans 0 to 1.
        sample_size: The sample's height and width.

    Returns:
        ``Tensor[C + 1, h, w]``. The last channel is 1 for the cells whose center is in the image, else 0.
    """
    row_count, column_count = get_target_grid_size(sample_size)
    x, y = np.meshgrid(
        (np.arange(column_count) + 0.5) * sample_size[1] / column_count,
        (np.arange(row_count) + 0.5) * sample_size[0] / row_count,
    )
    homogeneous_points = np.stack([x, y, np.ones_like(x)], -1) @ sample_to_image.T
    points = torch.from_numpy(homogeneous_points[..., :2] / homogeneous_points[..., 2:]).float()
    is_in_image = ((points >= 0) & (points <= 1)).all(-1)
    top_left, bottom_right = torch.from_numpy(output.region)
    grid = 2 * torch.lerp(top_left, bottom_right, points) - 1
    features = torch.from_numpy(output.features).float()
    warped = F.grid_sample(features[None], grid[None], padding_mode='border', align_corners=False)[0]
    return torch.cat([warped, is_in_image[None]])


class TeacherTargets:
    """Gives a training set the teacher's features, and the unlabeled images with the teacher's boxes.

    Args:
        directory: The directory of the teacher's outputs.
        image_root: The directory of the unlabeled images.
        has_features: Whether the outputs contain features, and not only boxes.
    """

    def __init__(self, directory: str, image_root: str | None = None, has_features: bool = True) -> None:
        self.has_features = has_features
        self.directory = Path(directory)
        self.image_root = Path(image_root or '')
        manifest = read_manifest(self.directory)
        self.teacher_digest = manifest.teacher_digest
        self.score_thr = manifest.score_thr
        self.image_digests = manifest.image_digests
        self._digests_by_path: dict[str, str] = {}

    def list_unlabeled_images(self, classes: Sequence[str]) -> list[tuple[dict[str, Any], NDArray[np.float64]]]:
        """Return each image's data info, and its boxes ``[N, 6]`` of ``classes``: x1, y1, x2, y2, label and score."""
        manifest = read_manifest(self.directory)
        student_labels = np.array(match_classes(manifest.classes, classes))
        images = []
        for index, image in enumerate(manifest.unlabeled_images):
            boxes = np.array(image.boxes, np.float64).reshape(-1, 6)
            boxes[:, 4] = student_labels[boxes[:, 4].astype(int)]
            path = str(self.image_root / image.relative_path)
            data_info = dict(img_path=path, img_id=f'unlabeled_{index}', width=image.width, height=image.height)
            images.append((data_info, boxes[boxes[:, 4] >= 0]))
        return images

    def sample_instances(self, instances: list[dict[str, Any]], scores: Sequence[float]) -> list[dict[str, Any]]:
        """Return the teacher's ``instances`` whose ``scores`` reach a random threshold."""
        score_thr = self.score_thr * np.random.uniform(*THRESHOLD_RATIOS)
        return [instance for instance, score in zip(instances, scores, strict=True) if score >= score_thr]

    def attach_features(self, path: str, packed: dict[str, Any]) -> None:
        """Set ``teacher_features`` in the data sample of the pipeline's result ``packed``, if the image has any."""
        if path not in self._digests_by_path:
            self._digests_by_path[path] = compute_file_digest(path)
        image_digest = self._digests_by_path[path]
        if image_digest not in self.image_digests:
            return
        output = read_output(get_output_path(self.directory, self.teacher_digest, image_digest))
        sample = packed['data_samples']
        height, width = sample.ori_shape
        image_to_sample = sample.get('homography_matrix', np.eye(3)) @ np.diag([width, height, 1])
        sample.teacher_features = warp_features(output, np.linalg.inv(image_to_sample), packed['inputs'].shape[1:])
