"""Map the state-dict keys of external CornerNet implementations to this package's keys.

The authors' keys (CornerNet and CornerNet-Lite) are mapped to MMDetection's, and those to ours. Conversion, the
Runner and ``CornerHead``'s load hook all use these tables. The module imports nothing from this package, so that the
head can import it.
"""

import re
from typing import Any

_AUTHORS_POOLING_PREFIX = r'^(tl|br)_(?:cnvs|modules)\.(\d+)\.'
_AUTHORS_TO_MMDET_BACKBONE = {
    r'pre\.0\.': 'stem.0.',
    r'pre\.1\.': 'stem.1.0.',
    r'(?:kps|hgs)\.': 'hourglass_modules.',
    r'cnvs\.': 'out_convs.',
    r'inters\.': 'inters.',
    r'inters_\.(\d+)\.0\.': r'conv1x1s.\1.conv.',
    r'inters_\.(\d+)\.1\.': r'conv1x1s.\1.bn.',
    r'cnvs_\.(\d+)\.0\.': r'remap_convs.\1.conv.',
    r'cnvs_\.(\d+)\.1\.': r'remap_convs.\1.bn.',
}
_AUTHORS_TO_MMDET_POOLING = {
    'p1_conv1': 'direction1_conv',
    'p2_conv1': 'direction2_conv',
    'p_conv1': 'aftpool_conv.conv',
    'p_bn1': 'aftpool_conv.bn',
    'conv1': 'conv1.conv',
    'bn1': 'conv1.bn',
    'conv2': 'conv2',
}
_AUTHORS_TO_MMDET_BRANCH = {'heats': 'heat', 'tags': 'emb', 'regrs': 'off', 'offs': 'off'}
# Maps each pattern to its replacement. CornerNet-Lite prefixes the backbone's keys with ``hg.``.
_AUTHORS_TO_MMDET = {
    **{rf'^(?:hg\.)?{source}': f'backbone.{target}' for source, target in _AUTHORS_TO_MMDET_BACKBONE.items()},
    **{
        rf'{_AUTHORS_POOLING_PREFIX}{source}\.': rf'bbox_head.\1_pool.\2.{target}.'
        for source, target in _AUTHORS_TO_MMDET_POOLING.items()
    },
    **{
        rf'^(tl|br)_{source}\.(\d+)\.(\d)\.(?:conv\.)?': rf'bbox_head.\1_{target}.\2.\3.conv.'
        for source, target in _AUTHORS_TO_MMDET_BRANCH.items()
    },
}

# The groups are the corner, the branch, the stack index, the layer and the remainder of the key.
_MMDET_HEAD_KEY = re.compile(r'(tl|br)_(\w+)\.(\d+)\.(\d\.conv|\w+)\.(.+)')
_MMDET_CORNERS = {'tl': 'top_left', 'br': 'bottom_right'}
# Maps MMDetection's (branch, layer) to a layer of a CornerStack.
_MMDET_LAYERS = {
    ('pool', 'direction1_conv'): '{corner}.pooling.vertical_conv',
    ('pool', 'direction2_conv'): '{corner}.pooling.horizontal_conv',
    ('pool', 'aftpool_conv'): '{corner}.pooling.merge',
    ('pool', 'conv1'): '{corner}.pooling.shortcut',
    ('pool', 'conv2'): '{corner}.pooling.out',
    ('heat', '0.conv'): '{corner}.heatmap.hidden.conv',
    ('heat', '1.conv'): '{corner}.heatmap.out',
    ('off', '0.conv'): '{corner}.offset.hidden',
    ('off', '1.conv'): '{corner}.offset.out',
    ('emb', '0.conv'): 'grouping.{corner}_embedding.hidden',
    ('emb', '1.conv'): 'grouping.{corner}_embedding.out',
}


def is_authors_head_key(key: str) -> bool:
    """Return whether ``key`` names a corner pooling layer of the authors' CornerNet."""
    return re.match(_AUTHORS_POOLING_PREFIX, key) is not None


def is_mmdet_head_key(key: str) -> bool:
    """Return whether ``key`` names a corner pooling layer of MMDetection's CornerNet."""
    return key.startswith('bbox_head.tl_pool.')


def convert_authors_key(key: str) -> str:
    """Return MMDetection's key for a key of the authors' CornerNet. Any other key is returned unchanged."""
    for pattern, replacement in _AUTHORS_TO_MMDET.items():
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key).replace('.skip.', '.downsample.')
    return key


def convert_mmdet_key(key: str, head_prefix: str = '') -> str:
    """Return our key for a key of MMDetection's head at ``head_prefix``. Any other key is returned unchanged."""
    match = _MMDET_HEAD_KEY.fullmatch(key, len(head_prefix)) if key.startswith(head_prefix) else None
    if match is None:
        return key
    corner, branch, stack_index, layer, remainder = match.groups()
    if (branch, layer) not in _MMDET_LAYERS:
        return key
    target_layer = _MMDET_LAYERS[branch, layer].format(corner=_MMDET_CORNERS[corner])
    return f'{head_prefix}stacks.{stack_index}.{target_layer}.{remainder}'


def convert_external_key(key: str) -> str:
    """Return our key for a detector's key in any external layout. Any other key is returned unchanged."""
    return convert_mmdet_key(convert_authors_key(key), 'bbox_head.')


def rename_mmdet_keys(state_dict: dict[str, Any], head_prefix: str) -> None:
    """Rename the keys of MMDetection's head at ``head_prefix``, in place."""
    for key in [key for key in state_dict if key.startswith(head_prefix)]:
        state_dict[convert_mmdet_key(key, head_prefix)] = state_dict.pop(key)
