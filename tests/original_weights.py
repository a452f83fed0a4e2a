"""An independent functional implementation of the authors' CornerNet, with random weights under their key names."""

import torch
import torch.nn.functional as F

MEAN = torch.tensor([104.014, 114.034, 119.917]).view(3, 1, 1)
STD = torch.tensor([73.603, 69.891, 70.915]).view(3, 1, 1)


class Network:
    """The authors' two-stack network. Each weight is created on first use, and stored in ``weights``.

    Args:
        lite: Whether to use the key names of CornerNet-Lite.
        channels: The width of each hourglass level.
        blocks: The number of residual blocks at each hourglass level.
        classes: The number of classes.
        pooling_channels: The width of the corner pooling branches.
    """

    def __init__(self, lite=False, channels=(16, 24, 32), blocks=(2, 2, 3), classes=80, pooling_channels=8):
        self.weights = {}
        self.lite = lite
        self.channels = channels
        self.blocks = blocks
        self.class_count = classes
        self.pooling_channels = pooling_channels

    def __call__(self, image):
        """Pad and normalize a BGR ``image`` ``[H, W, 3]`` as the authors do, and return :meth:`compute_maps` of it."""
        height, width, _ = image.shape
        canvas = torch.zeros(1, 3, height | 127, width | 127)
        top = canvas.shape[2] // 2 - height // 2
        left = canvas.shape[3] // 2 - width // 2
        canvas[0, :, top : top + height, left : left + width] = torch.from_numpy(image).permute(2, 0, 1)
        return self.compute_maps((canvas - MEAN) / STD)

    def compute_maps(self, inputs):
        """Return the last stack's logits, embeddings and offsets, for the top-left and the bottom-right corner."""
        prefix = 'hg.' if self.lite else ''
        hourglass_name = 'hg.hgs' if self.lite else 'kps'
        width = self.channels[0]
        trunk = self._apply_conv_block(f'{prefix}pre.0', inputs, width // 2, kernel_size=7, stride=2)
        trunk = self._apply_residual(f'{prefix}pre.1', trunk, width, stride=2)
        for stack_index in range(2):
            features = self._apply_hourglass(f'{hourglass_name}.{stack_index}', trunk)
            features = self._apply_conv_block(f'{prefix}cnvs.{stack_index}', features, width)
            maps_by_corner = [self._predict_corner(corner, stack_index, features) for corner in ('tl', 'br')]
            if stack_index == 0:
                trunk = self._apply_projection(f'{prefix}inters_.0', trunk, width)
                trunk = trunk + self._apply_projection(f'{prefix}cnvs_.0', features, width)
                trunk = self._apply_residual(f'{prefix}inters.0', trunk.relu(), width)
        return maps_by_corner

    def save(self, path):
        """Save the weights as torch 0.4 did: a bare dict in the legacy format, without batch counters."""
        state_dict = {f'module.{key}': value for key, value in self.weights.items()}
        torch.save(state_dict, path, _use_new_zipfile_serialization=False)
        return path

    def _apply_conv(self, name, x, width, kernel_size, stride=1, has_bias=False):
        in_channels = x.shape[1]
        if f'{name}.weight' not in self.weights:
            weight = torch.randn(width, in_channels, kernel_size, kernel_size)
            self.weights[f'{name}.weight'] = weight / kernel_size / in_channels**0.5
        bias = self.weights.setdefault(f'{name}.bias', torch.randn(width) / 10) if has_bias else None
        return F.conv2d(x, self.weights[f'{name}.weight'], bias, stride, kernel_size // 2)

    def _apply_norm(self, name, x):
        initial_values = dict(
            running_mean=x.mean((0, 2, 3)),
            running_var=x.var((0, 2, 3)) + 0.1,
            weight=torch.rand(x.shape[1]) + 0.5,
            bias=torch.randn(x.shape[1]) / 10,
        )
        tensors = [self.weights.setdefault(f'{name}.{key}', value) for key, value in initial_values.items()]
        return F.batch_norm(x, *tensors)

    def _apply_conv_block(self, name, x, width, kernel_size=3, stride=1):
        return self._apply_norm(f'{name}.bn', self._apply_conv(f'{name}.conv', x, width, kernel_size, stride)).relu()

    def _apply_projection(self, name, x, width, stride=1):
        return self._apply_norm(f'{name}.1', self._apply_conv(f'{name}.0', x, width, 1, stride))

    def _apply_residual(self, name, x, width, stride=1):
        y = self._apply_norm(f'{name}.bn1', self._apply_conv(f'{name}.conv1', x, width, 3, stride)).relu()
        y = self._apply_norm(f'{name}.bn2', self._apply_conv(f'{name}.conv2', y, width, 3))
        shortcut = x if x.shape == y.shape else self._apply_projection(f'{name}.skip', x, width, stride)
        return (y + shortcut).relu()

    def _apply_stage(self, name, x, widths, stride=1):
        for index, width in enumerate(widths):
            x = self._apply_residual(f'{name}.{index}', x, width, stride if index == 0 else 1)
        return x

    def _apply_hourglass(self, name, x, depth=0):
        width, inner_width = self.channels[depth : depth + 2]
        block_count = self.blocks[depth]
        inner = self._apply_stage(f'{name}.low1', x, [inner_width] * block_count, stride=2)
        if depth + 2 < len(self.channels):
            inner = self._apply_hourglass(f'{name}.low2', inner, depth + 1)
        else:
            inner = self._apply_stage(f'{name}.low2', inner, [inner_width] * self.blocks[-1])
        inner = self._apply_stage(f'{name}.low3', inner, [inner_width] * (block_count - 1) + [width])
        return self._apply_stage(f'{name}.up1', x, [width] * block_count) + F.interpolate(inner, scale_factor=2)

    def _predict_corner(self, corner, stack_index, x):
        name = f'{corner}_{"modules" if self.lite else "cnvs"}.{stack_index}'
        width = x.shape[1]
        pooled = 0
        for branch, axis in (('p1_conv1', 2), ('p2_conv1', 3)):
            flipped_axes = [axis] if corner == 'tl' else []
            branch_features = self._apply_conv_block(f'{name}.{branch}', x, self.pooling_channels)
            pooled = pooled + branch_features.flip(flipped_axes).cummax(axis)[0].flip(flipped_axes)
        merged = self._apply_norm(f'{name}.p_bn1', self._apply_conv(f'{name}.p_conv1', pooled, width, 3))
        merged = merged + self._apply_norm(f'{name}.bn1', self._apply_conv(f'{name}.conv1', x, width, 1))
        features = self._apply_conv_block(f'{name}.conv2', merged.relu(), width)

        offset_branch = 'offs' if self.lite else 'regrs'
        maps = []
        for branch, out_channels in {'heats': self.class_count, 'tags': 1, offset_branch: 2}.items():
            branch_name = f'{corner}_{branch}.{stack_index}'
            hidden = self._apply_conv(f'{branch_name}.0.conv', features, width, 3, has_bias=True).relu()
            maps.append(self._apply_conv(f'{branch_name}.1', hidden, out_channels, 1, has_bias=True))
        return maps
