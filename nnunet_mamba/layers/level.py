"""Convolutions, pooling and normalisation for one resolution of a network, in any number of dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.cpu_kernels import GroupNorm, VolumeConv, WideDepthwise2d, WideDepthwise3d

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

    def margin(self, size: int) -> PerAxis:
        return tuple(extent // 2 for extent in self.window(size))

    def conv(self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False, bias: bool = False) -> nn.Module:
        conv: Any = VolumeConv if self.dimensions == 3 and size > 1 else getattr(nn, f"Conv{self.dimensions}d")
        return conv(inputs, outputs, self.window(size), self.stride if strided else 1, self.margin(size), bias=bias)

    def depthwise(self, channels: int, size: int = 3, *, bias: bool = False) -> nn.Module:
        conv: Any = (nn.Conv1d, WideDepthwise2d if size > 3 else nn.Conv2d, WideDepthwise3d)[self.dimensions - 1]
        return conv(channels, channels, self.window(size), padding=self.margin(size), groups=channels, bias=bias)

    def normalization(self, channels: int) -> nn.Module:
        return group_norm(channels) if self.norm == "group" else getattr(nn, f"BatchNorm{self.dimensions}d")(channels)

    def conv_norm(self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False) -> nn.Sequential:
        return nn.Sequential(self.conv(inputs, outputs, size, strided=strided), self.normalization(outputs))

    def conv_norm_relu(self, inputs: int, outputs: int, size: int = 1, *, strided: bool = False) -> nn.Sequential:
        return self.conv_norm(inputs, outputs, size, strided=strided).append(nn.ReLU(inplace=True))

    def max_pool(self, x: Tensor, *, strided: bool = False) -> Tensor:
        pool = getattr(F, f"max_pool{self.dimensions}d")
        return pool(x, self.window(3), self.stride if strided else 1, self.margin(3))

    def pad(self, x: Tensor, mode: str = "constant") -> Tensor:
        """Add the margin that a window of 3 needs."""
        return F.pad(x, [margin for margin in reversed(self.margin(3)) for _ in range(2)], mode)


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer where a group would be left with one channel."""
    return GroupNorm(math.gcd(32, channels // 2) if channels % 2 == 0 else 1, channels)


def resize(x: Tensor, grid: Sequence[int], *, align_corners: bool = False) -> Tensor:
    if tuple(x.shape[2:]) == tuple(grid):
        return x
    mode = ("linear", "bilinear", "trilinear")[len(grid) - 1]
    return F.interpolate(x, tuple(grid), mode=mode, align_corners=align_corners)


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.to(like.dtype).view(-1, *[1] * (like.ndim - 2))
