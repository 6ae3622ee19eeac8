"""torch's layers, steered around the cases that its CPU kernels get wrong, or take many times too long over."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


def channels_last(x: Tensor) -> Tensor:
    """The same tensor with its channels adjacent in memory, which convolutions and the scan read fastest."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def pad_thin_volume(x: Tensor, padding: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """A convolution's input, and the padding left for it to add.

    Left to pad a volume no thicker than its window, oneDNN returns a wrong weight gradient or writes out of bounds.
    """
    thin = any(margin and size <= 2 * margin + 1 for size, margin in zip(x.shape[2:], padding, strict=True))
    if thin and x.is_cpu and x.ndim == 5:
        return F.pad(x, [margin for margin in reversed(padding) for _ in range(2)]), (0, 0, 0)
    return x, padding


class VolumeConv(nn.Conv3d):
    padding: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        x, padding = pad_thin_volume(x, self.padding)
        return F.conv3d(x, self.weight, self.bias, self.stride, padding, groups=self.groups)


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return channels_last(gradient)


def with_dense_gradient(x: Tensor) -> Tensor:
    """Concatenation hands back a slice of its gradient, which sends upsampling down a path that is not vectorised."""
    return _DenseGradient.apply(x) if x.is_cpu and x.requires_grad else x


class GroupNorm(nn.GroupNorm):
    """With channels last, the CPU's backward pass is vectorised only within a group, so narrow groups are slow."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.requires_grad and self.num_channels < 16 * self.num_groups and not x.is_contiguous():
            return channels_last(super().forward(x.contiguous()))
        return super().forward(x)


def _depthwise(x: Tensor, weight: Tensor) -> Tensor:
    conv = getattr(F, f"conv{x.ndim - 2}d")
    return conv(x, weight, padding=[extent // 2 for extent in weight.shape[2:]], groups=len(weight))


class _Depthwise(torch.autograd.Function):
    """oneDNN's depthwise gradients are fast only in 2D and up to three columns wide, so ours are made of those."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _depthwise(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        gradient = channels_last(gradient)
        channels, (depth, rows, columns) = len(weight), (1, *weight.shape[2:])[-3:]

        def as_volume(tensor: Tensor) -> Tensor:  # (batch, depth, rows, columns, channels)
            return (tensor if tensor.ndim == 5 else tensor[:, :, None]).movedim(1, -1)

        def as_slices(volume: Tensor) -> Tensor:
            return volume.contiguous().flatten(0, 1).movedim(-1, 1)

        dy, padded = as_volume(gradient), F.pad(as_volume(x), (0, 0, *[columns // 2] * 2, 0, 0, *[depth // 2] * 2))
        result = weight.new_empty(channels, 1, depth, rows, columns)
        for z in range(depth):
            for first in range(0, columns, 3):
                width = min(3, columns - first)
                window = padded[:, z : z + dy.shape[1], :, first : first + dy.shape[3] + width - 1]
                result[:, :, z, :, first : first + width] = conv2d_weight(
                    as_slices(window), (channels, 1, rows, width), as_slices(dy), 1, (rows // 2, 0), groups=channels
                )
        return _depthwise(gradient, weight.flip(list(range(2, weight.ndim)))), result.view_as(weight)


class WideDepthwise:
    """Mixed into a depthwise convolution of stride 1 that keeps the grid."""

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (x.is_cpu and torch.is_grad_enabled()):
            return super()._conv_forward(x, weight, bias)  # type: ignore[misc]
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        y = _Depthwise.apply(channels_last(x.to(dtype)), weight.to(dtype))
        return y if bias is None else y + bias.to(dtype).view(-1, *[1] * (x.ndim - 2))


class WideDepthwise2d(WideDepthwise, nn.Conv2d):
    pass


class WideDepthwise3d(WideDepthwise, nn.Conv3d):
    pass
