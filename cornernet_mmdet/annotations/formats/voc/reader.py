"""Reading of Pascal VOC datasets: matching XML files to images, and assigning splits."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path
from xml.etree import ElementTree

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import InputError, format_items
from ....utils.paths import normalize_filename, resolve_case_insensitive
from ...annotation_table import AnnotationTable
from ..dataset_layout import DatasetLayout
from ..empty_images import find_unannotated_images, normalize_stem
from ..format_detection import read_xml_root_tag
from ..image_annotation import ImageAnnotation, collect_class_names
from ..image_finder import find_images, list_readable_files
from ..splits.assignment import SplitEvidence, assign_splits
from ..splits.image_lists import get_reversed_components
from ..splits.names import find_split_in_path
from ..table_builder import build_annotation_table
from .image_sets import read_image_sets
from .writer import CLASS_FILE, LIST_FILE
from .xml_files import VocAnnotation, parse_xml_file, rescale_to_upright


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Images without an XML file are excluded, unless ``unlabelled`` is ``'background'``."""
    all_xml_files = list_readable_files(path, ('.xml',))
    # A malformed file has no root tag. It is included so that it is reported.
    xml_files = [file for file in all_xml_files if read_xml_root_tag(file) in ('annotation', None)]
    image_sets = read_image_sets(xml_files, path)
    annotations, error_by_file, missing_files = _parse_files(image_sets.files_by_split, path)
    evidence = [
        SplitEvidence(annotation.file.parent, '', annotation.path, annotation.declared_split)
        for annotation in annotations
    ]
    assignment = assign_splits(evidence, path, collect_class_names(annotations))
    annotations_by_split = assignment.group_by_split(annotations)

    def read_split(split: str) -> AnnotationTable:
        is_listed = split in image_sets.files_by_split
        # The VOC devkit lists test images without publishing their annotations.
        split_unlabelled = 'background' if split == 'test' and is_listed else unlabelled
        files = [annotation.file for annotation in annotations_by_split[split]]
        errors = list(dict.fromkeys(error_by_file[file] for file in files if file in error_by_file))
        warnings = []
        if missing_stems := [file.stem for file in files if file in missing_files and file not in error_by_file]:
            message = f'ImageSets/Main lists {format_items(missing_stems)}, without an XML file below {path}.'
            if split_unlabelled:
                warnings.append(message)
            else:
                errors.append(f'{message} Add --unlabelled skip or --unlabelled background.')

        valid_annotations = [
            annotation for annotation in annotations_by_split[split] if annotation.file not in error_by_file
        ]
        split_annotations = _prepare_annotations(valid_annotations, missing_files, split_unlabelled)
        if split_unlabelled == 'background' and not is_listed:
            split_annotations += _create_background_annotations(split_annotations, all_xml_files)
        table = build_annotation_table(split_annotations, files[0].parent, errors, warnings)
        table.files = files
        return table

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in annotations_by_split},
        [path / CLASS_FILE, path / LIST_FILE, *image_sets.list_files],
        assignment.warnings,
    )


def _parse_files(
    files_by_split: dict[str, list[Path]], root: Path
) -> tuple[list[VocAnnotation], dict[Path, str], set[Path]]:
    """Parse the XML files of each declared split, and locate their images.

    Returns:
        An annotation for each file and declared split, the error messages by file, and the files that do not exist.
        The annotation of a malformed or missing file is empty. Errors are raised only when their split is read, so
        that the other splits remain usable.
    """
    annotations_by_group = defaultdict(list)
    error_by_file = {}
    missing_files = set()
    for declared_split, files in files_by_split.items():
        for file in dict.fromkeys(files):
            annotation = VocAnnotation('', file=file)
            try:
                annotation = parse_xml_file(file)
            except FileNotFoundError:
                missing_files.add(file)
            except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
                error_by_file[file] = f'{file}: {error}'
            annotation.declared_split = declared_split
            annotations_by_group[file.parent, declared_split].append(annotation)

    all_annotations = []
    for (directory, declared_split), annotations in annotations_by_group.items():
        # An image list may take its images from any directory.
        directory_split = None if declared_split else find_split_in_path(os.path.relpath(directory, root))
        try:
            _locate_images(annotations, root, directory_split)
        except InputError as error:
            error_by_file |= {annotation.file: str(error) for annotation in annotations}
        all_annotations += annotations
    return all_annotations, error_by_file, missing_files


def _list_image_directories(xml_directory: Path, root: Path) -> list[Path]:
    """Return the directories that may hold the images of ``xml_directory``, most likely first."""
    # CVAT mirrors the subdirectories of JPEGImages in Annotations.
    mirrored_directories = [
        parent.parent / 'JPEGImages' / xml_directory.relative_to(parent)
        for parent in xml_directory.parents
        if parent.name.lower() == 'annotations'
    ]
    parent = xml_directory.parent
    conventional_directories = [parent / 'JPEGImages', parent / 'images', root / 'images' / xml_directory.name]
    if find_split_in_path(xml_directory.name):
        conventional_directories.reverse()
    return [xml_directory, *map(resolve_case_insensitive, mirrored_directories + conventional_directories)]


def _derive_image_name(annotation: ImageAnnotation) -> str:
    """Return the image name that the XML file's name implies, with the suffix of ``<filename>`` if the stems match."""
    name = annotation.file.name.removesuffix('.xml')
    if name.lower().endswith(IMAGE_SUFFIXES):  # a.jpg.xml, or a list entry with a suffix
        return name
    stem, suffix = os.path.splitext(annotation.image)
    has_same_stem = get_reversed_components(stem)[0] == normalize_filename(annotation.file.stem)
    if not has_same_stem or suffix.lower() not in IMAGE_SUFFIXES:
        suffix = '.jpg'
    return annotation.file.stem + suffix


def _locate_images(annotations: Sequence[ImageAnnotation], root: Path, split: str | None) -> None:
    """Set ``path`` for the XML files of one directory. ``<filename>`` is often stale, so it is only a fallback."""
    xml_directory = annotations[0].file.parent
    image_directories = _list_image_directories(xml_directory, root)

    @functools.cache
    def has_separate_annotations(directory: Path) -> bool:
        return directory not in image_directories and any(directory.glob('*.[xX][mM][lL]'))

    def resolve_names(names: list[str]) -> list[str]:
        # An image in a directory with other XML files belongs to those files, even if its name matches.
        paths = find_images(names, image_directories, [root], root, split).paths
        return [
            str(xml_directory / name) if has_separate_annotations(Path(path).parent) else path
            for name, path in zip(names, paths, strict=True)
        ]

    paths = resolve_names(list(map(_derive_image_name, annotations)))
    missing_indices = [
        index for index, path in enumerate(paths) if not os.path.isfile(path) and annotations[index].image
    ]
    fallback_paths = resolve_names([annotations[index].image for index in missing_indices])
    used_paths = set(paths)
    for index, path in zip(missing_indices, fallback_paths, strict=True):
        if os.path.isfile(path) and path not in used_paths:
            paths[index] = path
            annotations[index].is_path_guessed = True
            annotations[index].image = annotations[index].file.name
    for annotation, path in zip(annotations, paths, strict=True):
        annotation.path = path


def _prepare_annotations(
    annotations: Sequence[VocAnnotation], missing_files: Set[Path], unlabelled: str | None
) -> list[ImageAnnotation]:
    """Return a split's annotations in upright coordinates, with one for each XML file even if several lists name it.

    An image whose XML file is in ``missing_files`` is included only as background, and only if it exists: the VOC
    devkit lists test images that are in a separate download.
    """
    unique_annotations: dict[tuple[Path, str], ImageAnnotation] = {}
    for annotation in annotations:
        if annotation.file in missing_files and not (unlabelled == 'background' and os.path.isfile(annotation.path)):
            continue
        if annotation.is_from_label_studio:
            rescale_to_upright(annotation)
        unique_annotations.setdefault((annotation.file, annotation.path), annotation)
    return list(unique_annotations.values())


def _create_background_annotations(
    annotations: Sequence[ImageAnnotation], xml_files: list[Path]
) -> list[ImageAnnotation]:
    """Return an empty annotation for each image in the directories of ``annotations`` that has no XML file."""
    annotated_paths = {annotation.path for annotation in annotations}
    images = find_unannotated_images(annotated_paths, set(map(normalize_stem, xml_files)))
    return [ImageAnnotation(path, path=path) for path in sorted(set(map(str, images)) - annotated_paths)]
