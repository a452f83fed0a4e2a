"""Run the teacher once on every training image, before the first step, and store its outputs in the run directory."""

import random
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from numpy.typing import NDArray

from ..annotations.dataset_reader import DatasetReader
from ..data import teacher_targets
from ..data.teacher_targets import RESTORE_HINT, Manifest, TeacherOutput, UnlabeledImage
from ..engine.hooks.checkpoint_hook import find_latest_checkpoint
from ..image_io.decoding import read_image
from ..inference.backends.pytorch import load_torch_backend
from ..inference.predictor import Predictor
from ..models.distillation import find_distilled_level, get_target_grid_size
from ..models.fast.inference import select_compute_dtype
from ..models.utils import get_image_transforms
from ..utils.errors import InputError
from ..utils.fileio import compute_file_digest
from ..utils.logging import logger, track_progress
from .launcher import SetupError
from .teacher_config import list_unlabeled_images

#: The subdirectory of a run for the teacher's outputs.
TEACHER_DIRECTORY = 'teacher'
# In a timed run, the teacher gets at most this fraction of the time.
_MAX_TIME_FRACTION = 0.4
_MIN_BOX_SIDE = 1


class Teacher:
    """A checkpoint that returns its boxes and its feature map from one forward pass."""

    def __init__(self, path: Path, device: str, needs_features: bool = True) -> None:
        backend = load_torch_backend(path, device)
        model = backend.model
        self.predictor = Predictor(backend)
        self.needs_features = needs_features
        self.uses_bf16 = model.fast and select_compute_dtype(torch.device(device), torch.float32) == torch.bfloat16
        self.level_index = find_distilled_level(model.get_feature_shapes())
        model.fast = False  # the fast path runs a copy of the layers, which has no hooks
        self._outputs: dict[str, Any] = {}
        for name, module in dict(
            batch=model.data_preprocessor, features=getattr(model, 'neck', model.backbone)
        ).items():
            module.register_forward_hook(lambda _, __, output, name=name: self._outputs.update({name: output}))

    def compute_output(self, pixels: NDArray[np.uint8]) -> TeacherOutput:
        """Run the teacher on a BGR image ``[H, W, 3]``, at the teacher's own image size."""
        min_score = self.predictor.score_thr * teacher_targets.THRESHOLD_RATIOS[0]
        with torch.autocast('cpu', enabled=self.uses_bf16):
            predictions, _ = self.predictor.detect(pixels, min_score, tile=False if self.needs_features else None)
        boxes = np.column_stack([predictions.boxes, predictions.labels, predictions.scores]).astype(np.float32)
        box_sides = boxes[:, 2:4] - boxes[:, :2]
        boxes = boxes[box_sides.min(1) >= _MIN_BOX_SIDE]
        if not self.needs_features:
            return TeacherOutput(np.zeros(0, np.float16), np.zeros(0, np.float32), boxes, np.array(pixels.shape[1::-1]))

        batch = self._outputs['batch']
        input_size = batch['inputs'].shape[2:]
        level = self._outputs['features'][self.level_index][0]  # with test_cfg.flip, the flipped image comes second
        features = F.adaptive_avg_pool2d(level.float(), get_target_grid_size(input_size))
        origin, scale, image_size = get_image_transforms(batch['data_samples'], True, torch.device('cpu'))[0]
        region = torch.stack([origin, origin + scale * image_size]) / torch.tensor(input_size[::-1])
        return TeacherOutput(features.half().cpu().numpy(), region.numpy(), boxes, image_size.long().numpy())


def _write_outputs(cfg: Config, reader: DatasetReader, directory: Path, deadline: float) -> None:
    """Write the output of as many images as ``deadline`` allows, then the manifest. Existing outputs are reused."""
    request = cfg.request
    needs_features = bool(cfg.model.get('distillation'))
    teacher = Teacher(Path(request.teacher), 'cuda' if request.gpus else 'cpu', needs_features)
    teacher_digest = compute_file_digest(request.teacher)
    unlabeled_paths = list_unlabeled_images(request.teacher_images, reader, logger.info)
    labeled_paths = list(reader.read_split('train').paths) if needs_features else []
    # If the time runs out, the result is a random sample. Unlabeled images come first, because they also add boxes.
    for paths in (unlabeled_paths, labeled_paths):
        random.Random(0).shuffle(paths)
    paths = unlabeled_paths + labeled_paths
    logger.info(f'Running the teacher on {len(unlabeled_paths)} unlabeled and {len(labeled_paths)} labeled images.')

    predictor = teacher.predictor
    manifest = Manifest(teacher_digest, predictor.classes, predictor.score_thr, set(), [])
    for index, path in enumerate(track_progress(paths, 'Teacher')):
        image_digest = compute_file_digest(path)
        output_path = teacher_targets.get_output_path(directory, teacher_digest, image_digest)
        if not zipfile.is_zipfile(output_path):
            if index and time.time() > deadline:
                logger.warning(
                    f'The teacher stops after {index} of {len(paths)} images, because it may use only '
                    f'{_MAX_TIME_FRACTION:.0%} of --minutes. The remaining unlabeled images are not used, and the '
                    'remaining labeled ones train without the teacher. Raise --minutes to include them.'
                )
                break
            try:
                pixels = read_image(path, predictor.spec.pixel_range)
            except InputError as error:
                logger.warning(f'The teacher skips an image: {error}')
                continue
            teacher_targets.write_output(output_path, teacher.compute_output(pixels))
        manifest.image_digests.add(image_digest)
        if index < len(unlabeled_paths):
            output = teacher_targets.read_output(output_path)
            relative_path = Path(path).relative_to(request.teacher_images).as_posix()
            width, height = output.image_size.tolist()
            image = UnlabeledImage(relative_path, image_digest, width, height, output.boxes.tolist())
            manifest.unlabeled_images.append(image)
    teacher_targets.write_manifest(directory, manifest)


def _check_files_unchanged(directory: Path, image_root: str | None) -> None:
    """Raise unless the teacher's outputs and the unlabeled images are those with which the run started."""
    manifest = teacher_targets.read_manifest(directory)
    for image_digest in manifest.image_digests:
        path = teacher_targets.get_output_path(directory, manifest.teacher_digest, image_digest)
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"The run cannot resume, because the teacher's output {path} is missing or truncated. {RESTORE_HINT}"
            )
    for image in manifest.unlabeled_images:
        path = Path(image_root or '', image.relative_path)
        if not path.is_file() or compute_file_digest(path) != image.digest:
            raise InputError(
                f'The run cannot resume, because {path} of --teacher-images is missing or has changed. {RESTORE_HINT}'
            )


def link_teacher_outputs(cfg: Config, run_directory: Path) -> None:
    """Make the training set of ``cfg`` read the teacher's outputs from ``run_directory``, if the run has a teacher."""
    if cfg.request.get('teacher'):
        directory = str(run_directory.absolute() / TEACHER_DIRECTORY)
        cfg.train_dataloader.dataset.teacher_targets = dict(
            directory=directory, image_root=cfg.request.teacher_images, has_features=bool(cfg.model.get('distillation'))
        )


def prepare_teacher_outputs(cfg: Config, reader: DatasetReader, run_directory: Path, start_time: float) -> None:
    """Run the teacher, unless the run has none or resumes from a checkpoint.

    Args:
        cfg: The run's config.
        reader: The labeled dataset.
        run_directory: The locked run directory.
        start_time: The ``time.time()`` from which a timed run counts.
    """
    if not cfg.request.get('teacher'):
        return
    directory = run_directory / TEACHER_DIRECTORY
    if find_latest_checkpoint(run_directory):
        try:
            _check_files_unchanged(directory, cfg.request.teacher_images)
        except InputError as error:  # the saved config must keep the path of the original images
            raise SetupError(str(error)) from None
        return
    deadline = start_time + _MAX_TIME_FRACTION * 60 * cfg.train_cfg.get('minutes', np.inf)
    _write_outputs(cfg, reader, directory, deadline)
    torch.cuda.empty_cache()  # the ranks of a multi-GPU run are other processes


def delete_teacher_features(cfg: Config, run_directory: Path) -> None:
    """Free the disk space of a finished run's teacher outputs. The manifest remains, as the run's list of images."""
    if not cfg.request.get('teacher'):
        return
    directory = run_directory / TEACHER_DIRECTORY
    manifest = teacher_targets.read_manifest(directory)
    manifest.image_digests.clear()
    teacher_targets.write_manifest(directory, manifest)
    for path in directory.glob(teacher_targets.OUTPUT_PATTERN):
        path.unlink()
