"""Detection of the image fields in a Label Studio task's data, and of the field that each region belongs to."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import format_items
from ...text_files import read_bytes_with_limit
from ..parsing import wrap_parse_errors
from ..splits.names import tokenize_name
from .regions import RegionTarget

_LIST_INDEX = re.compile(r'\[\d+\]')
_REPEATER_INDEX = re.compile(r'\{\{\w+\}\}')
# These words do not distinguish a task's images: the tag `img_left` shows the field `left_image_url`.
_GENERIC_WORDS = frozenset(
    {'image', 'images', 'img', 'photo', 'picture', 'pic', 'url', 'path', 'file'}
    | {'label', 'labels', 'box', 'boxes', 'bbox', 'rect'}
)
_METADATA_WORDS = frozenset({'source', 'original', 'origin', 'meta', 'name', 'filename', 'id', 'link'})
_AUXILIARY_WORDS = frozenset({'thumb', 'thumbnail', 'preview', 'mask', 'depth'})


def parse_image_name(url: str) -> str:
    """Return the file path in an image URL. A plain path is returned unchanged."""
    parts = urlsplit(url)
    if not (parts.scheme[1:] or url.startswith(('/data/', '/storage-data/'))):  # a path, maybe with a drive letter
        return url
    query = parse_qs(parts.query)
    return (query.get('d') or query.get('filepath') or [unquote(parts.path)])[0]


def find_image_fields(data: object, key: str = '') -> dict[str, str]:
    """Return the image URLs in a task's ``data`` by their key in a labeling config: ``image``, ``pages[0].url``."""
    if isinstance(data, str):
        # The substring test avoids parsing free text as a URL, which can fail.
        text = data.lower()
        has_image_suffix = any(suffix in text for suffix in IMAGE_SUFFIXES)
        if has_image_suffix and parse_image_name(data).lower().endswith(IMAGE_SUFFIXES):
            return {key: data}
        return {}
    image_fields: dict[str, str] = {}
    if isinstance(data, dict):
        for name, value in data.items():
            image_fields |= find_image_fields(value, f'{key}.{name}' if key else name)
    elif isinstance(data, list):
        for index, value in enumerate(data):
            image_fields |= find_image_fields(value, f'{key}[{index}]')
    return image_fields


def _strip_indices(key: str) -> str:
    return _LIST_INDEX.sub('[]', key)


def _get_distinctive_tokens(name: str) -> list[str]:
    name = _LIST_INDEX.sub('', name)
    return [word for word in tokenize_name(name) if word not in _GENERIC_WORDS] + re.findall(r'\d+', name)


def _match_keys_by_name(keys: Sequence[str], tag_name: str, is_image_tag: bool) -> list[str]:
    """Return the keys that the ``<Image>`` tag or control tag ``tag_name`` may refer to, judging by names."""
    if matches := [key for key in keys if _LIST_INDEX.sub('', key) == tag_name]:
        return matches
    tag_tokens = _get_distinctive_tokens(tag_name)
    matches = [key for key in keys if _get_distinctive_tokens(key) == tag_tokens]
    # A control tag with a generic name, such as `label`, could refer to any image.
    if matches and (tag_tokens or is_image_tag):
        return ['image'] if 'image' in matches else matches
    primary_keys = [key for key in keys if _AUXILIARY_WORDS.isdisjoint(tokenize_name(key))]
    # Label Studio's templates show `image`. A field such as `source` or `image_url` next to it is metadata.
    if 'image' in keys:
        primary_keys = [
            key
            for key in primary_keys
            if key == 'image' or (_get_distinctive_tokens(key) and _METADATA_WORDS.isdisjoint(tokenize_name(key)))
        ]
    return primary_keys if len(set(map(_strip_indices, primary_keys))) == 1 else []


class ImageFieldResolver:
    """The mapping from the regions of one export to the image fields of the task data.

    An export names a region's ``<Image>`` tag, but not the field that the tag shows. The labeling config has that
    link; without a config, the names of the tag and the field must correspond.
    """

    def __init__(self, config_file: Path) -> None:
        self._config_file = config_file
        self._tags: list[ElementTree.Element] | None = None  # parsed only if a task has several images
        self._resolved_keys: dict[tuple[tuple[str, ...], RegionTarget], str] = {}
        self._annotated_keys: set[str] = set()

    def resolve_field(self, image_fields: dict[str, str], target: RegionTarget) -> str:
        """Return the key in ``image_fields`` of the image that ``target`` refers to.

        Raises:
            ValueError: If several images are possible.
        """
        keys = tuple(image_fields)
        if (keys, target) not in self._resolved_keys:
            self._resolved_keys[keys, target] = key = self._resolve_key(keys, target)
            self._annotated_keys.add(_strip_indices(key))
        return self._resolved_keys[keys, target]

    def select_annotated_fields(self, image_fields: dict[str, str]) -> list[str]:
        """Return the keys that have regions in any task. The images of other keys were not shown for annotation.

        Call this after :meth:`resolve_field` has been called for all regions.
        """
        keys = [key for key in image_fields if _strip_indices(key) in self._annotated_keys]
        if keys:
            return keys
        default_key = 'image' if 'image' in image_fields else _strip_indices(next(iter(image_fields)))
        return [key for key in image_fields if _strip_indices(key) == default_key]

    def _resolve_key(self, keys: tuple[str, ...], target: RegionTarget) -> str:
        if len(keys) == 1 and not target.item_index:
            return keys[0]
        configured_key = self._get_configured_key(target)
        if configured_key in keys:
            return str(configured_key)
        candidates = [key for key in keys if _LIST_INDEX.sub('', key) == configured_key]
        tag_name = target.to_name or target.from_name or ''
        is_configured = bool(candidates)
        candidates = candidates or _match_keys_by_name(keys, tag_name, is_image_tag=target.to_name is not None)
        if target.item_index is not None:
            # The editor writes item_index only for a list.
            candidates = [key for key in candidates or keys if f'[{target.item_index}]' in key]
        elif target.to_name and (is_configured or not re.search(r'\d', tag_name)):
            # A result without item_index is shown on a list's first image. A number in the tag's name may instead be
            # a list index, which could be 0-based or 1-based.
            candidates = [key for key in candidates if '[0]' in key or not _LIST_INDEX.search(key)]
        if len(candidates) == 1:
            return candidates[0]
        if target.item_index is not None and not candidates:
            raise ValueError(f'a region has item_index={target.item_index}, but the images are {format_items(keys)}')
        hint = f"Save the project's labeling config as {self._config_file}."
        if target.to_name is None:
            hint = 'Export the project as JSON; JSON-MIN omits to_name and item_index.'
        raise ValueError(
            f'the regions of the tag {tag_name!r} could belong to any of the images {format_items(keys)}. {hint}'
        )

    def _get_configured_key(self, target: RegionTarget) -> str | None:
        """Return the key that the labeling config binds to the ``<Image>`` tag of ``target``, if there is one."""
        if self._tags is None:
            self._tags = []
            if self._config_file.is_file():
                with wrap_parse_errors(self._config_file):
                    self._tags = list(ElementTree.fromstring(read_bytes_with_limit(self._config_file)).iter())
        to_name = target.to_name
        if to_name is None:
            to_name = next((tag.get('toName') for tag in self._tags if tag.get('name') == target.from_name), None)
        for tag in self._tags:
            if tag.tag != 'Image':
                continue
            # Inside a <Repeater>, the name and the value have a placeholder for the index: `page_{{idx}}`.
            name_pattern = r'(\d+)'.join(map(re.escape, _REPEATER_INDEX.split(tag.get('name', ''))))
            if match := re.fullmatch(name_pattern, to_name or ''):
                key = (tag.get('valueList') or tag.get('valuelist') or tag.get('value', '')).removeprefix('$')
                return _REPEATER_INDEX.sub(match[1], key) if match.groups() else key
        return None
