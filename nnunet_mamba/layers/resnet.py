"""TransUNet's R50 parts: bottlenecks with standardised filters and GroupNorm, padded as TensorFlow pads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.cpu_kernels import pad_thin_volume
from nnunet_mamba.layers.level import Level, PerAxis, group_norm


def pad_same(x: Tensor, window: PerAxis, stride: PerAxis) -> Tensor:
    """Pad so that the output has ceil(size / stride) positions; the odd voxel goes at the end."""
    padding: list[int] = []
    for size, extent, step in zip(x.shape[2:], window, stride, strict=True):
        total = max(extent - 1 - (size - 1) % step, 0)
        padding = [total // 2, total - total // 2, *padding]
    return F.pad(x, padding) if any(padding) else x


class StandardisedConv(nn.Module):
    """A convolution whose filters have zero mean and unit variance."""

    def __init__(self, level: Level, inputs: int, outputs: int, size: int = 1, *, strided: bool = False) -> None:
        super().__init__()
        self.window = level.window(size)
        self.stride = level.stride if strided else (1,) * level.dimensions
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(outputs, inputs, *self.window)))
        self.frozen = False

    def filters(self) -> Tensor:
        return self.weight if self.frozen else F.layer_norm(self.weight, self.weight.shape[1:], eps=1e-8)

    def freeze(self) -> None:
        self.weight.data = self.filters().detach()
        self.frozen = True

    def forward(self, x: Tensor) -> Tensor:
        conv = getattr(F, f"conv{len(self.window)}d")
        if max(self.stride) == 1:
            x, padding = pad_thin_volume(x, tuple(extent // 2 for extent in self.window))
            return conv(x, self.filters(), padding=padding)
        return conv(pad_same(x, self.window, self.stride), self.filters(), stride=self.stride)


def standardised_conv_norm(
    level: Level, inputs: int, outputs: int, size: int = 1, *, strided: bool = False
) -> nn.Sequential:
    return nn.Sequential(StandardisedConv(level, inputs, outputs, size, strided=strided), group_norm(outputs))


class SameMaxPool(nn.Module):
    """For inputs after a ReLU, where padding with zeros changes no maximum."""

    def __init__(self, level: Level) -> None:
        super().__init__()
        self.window, self.stride = level.window(3), level.stride

    def forward(self, x: Tensor) -> Tensor:
        pool = getattr(F, f"max_pool{len(self.window)}d")
        return pool(pad_same(x, self.window, self.stride), self.window, self.stride)


class BasicBlock(nn.Module):
    """ResNet-18's block, which suits widths too narrow for a bottleneck."""

    def __init__(self, level: Level, inputs: int, outputs: int, *, strided: bool) -> None:
        super().__init__()
        self.filters = level.conv_norm_relu(inputs, outputs, 3, strided=strided) + level.conv_norm(outputs, outputs, 3)
        self.shortcut = level.conv_norm(inputs, outputs, strided=True) if strided else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.filters(x) + self.shortcut(x)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, level: Level, inputs: int, outputs: int, *, first: bool, strided: bool) -> None:
        super().__init__()
        self.reduce = standardised_conv_norm(level, inputs, outputs // 4)
        self.filter = standardised_conv_norm(level, outputs // 4, outputs // 4, 3, strided=strided)
        self.expand = standardised_conv_norm(level, outputs // 4, outputs)
        self.shortcut = standardised_conv_norm(level, inputs, outputs, strided=strided) if first else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.expand(self.filter(self.reduce(x).relu_()).relu_()) + self.shortcut(x)).relu_()
