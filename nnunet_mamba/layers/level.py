"""Convolutions, pooling and normalisation for one resolution of a network, in any number of dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

type PerAxis = tuple[int, ...]
type Norm = Literal["batch", "group"]


@dataclass(frozen=True)
class Level:
    """`kernel` is 3 on the axes that filters span here, and 1 on those still too coarse (thick slices).

    `stride` leads here from the next finer level.
    """

    kernel: PerAxis
    stride: PerAxis
    norm: Norm = "batch"

    @classmethod
    def isotropic(cls, dimensions: int, norm: Norm = "batch") -> "Level":
        return cls((3,) * dimensions, (1,) * dimensions, norm)

    @property
    def dimensions(self) -> int:
        return len(self.kernel)

    def window(self, size: int) -> PerAxis:
        return tuple(size if planned > 1 else 1 for planned in self.kernel)

    def conv(
        self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False, groups: int = 1, bias: bool = False
    ) -> nn.Module:
        window = self.window(size)
        padding = tuple(extent // 2 for extent in window)
        conv = VolumeConv if self.dimensions == 3 and any(padding) else getattr(nn, f"Conv{self.dimensions}d")
        return conv(inputs, outputs, window, self.stride if strided else 1, padding, groups=groups, bias=bias)

    def depthwise(self, channels: int, size: int = 3, *, bias: bool = False) -> nn.Module:
        return self.conv(channels, channels, size, groups=channels, bias=bias)

    def normalization(self, channels: int) -> nn.Module:
        return group_norm(channels) if self.norm == "group" else getattr(nn, f"BatchNorm{self.dimensions}d")(channels)

    def conv_norm(self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False) -> nn.Sequential:
        return nn.Sequential(self.conv(inputs, outputs, size, strided=strided), self.normalization(outputs))

    def conv_norm_relu(self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False) -> nn.Sequential:
        return self.conv_norm(inputs, outputs, size, strided=strided).append(nn.ReLU(inplace=True))

    def max_pool(self, x: Tensor, *, strided: bool = False) -> Tensor:
        window = self.window(3)
        pool = getattr(F, f"max_pool{self.dimensions}d")
        return pool(x, window, self.stride if strided else 1, tuple(extent // 2 for extent in window))

    def pad(self, x: Tensor, mode: str = "constant") -> Tensor:
        """Add the margin that a window of 3 needs."""
        return F.pad(x, [extent // 2 for extent in reversed(self.window(3)) for _ in range(2)], mode)


def pad_thin_volume(x: Tensor, padding: PerAxis) -> tuple[Tensor, PerAxis]:
    """A convolution's input, and the padding left for it to add.

    Left to pad a volume no thicker than its window, oneDNN returns a wrong weight gradient or writes out of bounds.
    """
    thin = any(margin and size <= 2 * margin + 1 for size, margin in zip(x.shape[2:], padding, strict=True))
    if thin and x.is_cpu and x.ndim == 5:
        return F.pad(x, [margin for margin in reversed(padding) for _ in range(2)]), (0, 0, 0)
    return x, padding


class VolumeConv(nn.Conv3d):
    padding: PerAxis

    def forward(self, x: Tensor) -> Tensor:
        x, padding = pad_thin_volume(x, self.padding)
        return F.conv3d(x, self.weight, self.bias, self.stride, padding, groups=self.groups)


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer where a group would be left with one channel."""
    return nn.GroupNorm(math.gcd(32, channels // 2) if channels % 2 == 0 else 1, channels)


def resize(x: Tensor, grid: Sequence[int], *, align_corners: bool = False) -> Tensor:
    if tuple(x.shape[2:]) == tuple(grid):
        return x
    mode = ("linear", "bilinear", "trilinear")[len(grid) - 1]
    return F.interpolate(x, tuple(grid), mode=mode, align_corners=align_corners)


def channels_last(x: Tensor) -> Tensor:
    """The same tensor with its channels adjacent in memory, which convolutions and the scan read fastest."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.to(like.dtype).view(-1, *[1] * (like.ndim - 2))
