"""The multi-axis external weight block: learned filters in the frequency domain."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.cpu_kernels import GroupNorm
from nnunet_mamba.layers.float32 import widen
from nnunet_mamba.layers.level import Level, per_channel, resize


class InvertedResidual(nn.Module):
    def __init__(self, level: Level, inputs: int, outputs: int) -> None:
        super().__init__()
        hidden = 2 * inputs
        self.residual = inputs == outputs
        self.layers = nn.Sequential(
            *(level.conv(inputs, hidden), GroupNorm(4, hidden), nn.GELU()),
            *(level.depthwise(hidden), GroupNorm(4, hidden), nn.GELU()),
            *(level.conv(hidden, outputs), GroupNorm(4, outputs)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


class SpectralFilter(nn.Module):
    """Real FFT over `axes` (1 is the channels; the last named is halved), a complex weight, and the inverse FFT.

    The weight is a table that is resized to the spectrum, so one model serves any input size. If `generated`, it then
    passes through three blocks of convolutions.
    """

    def __init__(self, channels: int, axes: Sequence[int], *, generated: bool = True) -> None:
        super().__init__()
        self.axes = tuple(axes)
        self.grid_axes = tuple(axis for axis in axes if axis != 1)
        level = Level.isotropic(len(self.grid_axes))
        # The leading 2 acts as a batch, and yields the real and imaginary parts.
        self.table = nn.Parameter(1 + 0.1 * torch.randn(2, channels, *[16] * level.dimensions))
        self.generate = (
            nn.Sequential(
                InvertedResidual(level, channels, 2 * channels),
                InvertedResidual(level, 2 * channels, 2 * channels),
                InvertedResidual(level, 2 * channels, channels),
            )
            if generated
            else nn.Identity()
        )
        self.frozen: dict[tuple[int, ...], Tensor] | None = None

    def freeze(self) -> None:
        """From now on, generate the weight once for each spectrum size."""
        self.frozen = {}

    def weight(self, grid: tuple[int, ...]) -> Tensor:
        if self.frozen and grid in self.frozen:
            return self.frozen[grid]
        weight = torch.complex(*widen(self.generate(resize(self.table, grid, align_corners=True))))
        if self.frozen is not None:
            self.frozen[grid] = weight.detach()
        return weight

    def forward(self, x: Tensor) -> Tensor:
        # cuFFT refuses 16 bits unless the sizes are powers of two. Autocast leaves these operations alone.
        spectrum = torch.fft.rfftn(widen(x), dim=self.axes, norm="ortho")
        weight = self.weight(tuple(spectrum.shape[axis] for axis in self.grid_axes))
        shape = [size if axis == 1 or axis in self.grid_axes else 1 for axis, size in enumerate(spectrum.shape)]
        sizes = [x.shape[axis] for axis in self.axes]
        return torch.fft.irfftn(spectrum * weight.reshape(shape), sizes, self.axes, norm="ortho").to(x.dtype)


class MEWB(nn.Module):
    """Channel quarters are filtered over (channel, W), (channel, H), the whole grid, and locally; then an FFN."""

    def __init__(self, level: Level, channels: int, *, generated: bool = True) -> None:
        super().__init__()
        if channels % 16:
            raise ValueError(f"MEWB needs a width divisible by 16, such as {-(-channels // 16) * 16}, not {channels}")
        quarter, width_axis = channels // 4, level.dimensions + 1
        self.norm = GroupNorm(4, channels)
        self.quarters = nn.ModuleList(
            [
                SpectralFilter(quarter, (1, width_axis), generated=generated),
                SpectralFilter(quarter, (1, width_axis - 1), generated=generated),
                SpectralFilter(quarter, range(2, width_axis + 1), generated=generated),
                InvertedResidual(level, quarter, quarter),
            ]
        )
        self.ffn = nn.Sequential(
            GroupNorm(4, channels),
            level.conv(channels, 4 * channels, bias=True),
            nn.GELU(),
            level.conv(4 * channels, channels, bias=True),
        )
        self.scales = nn.Parameter(torch.ones(2, channels))

    def start_gently(self) -> None:
        """Disturb a pretrained encoder's features little at first."""
        nn.init.constant_(self.scales, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.norm(x).chunk(4, dim=1)
        filtered = [quarter(part).movedim(1, -1) for quarter, part in zip(self.quarters, parts, strict=True)]
        x = x.addcmul(torch.cat(filtered, dim=-1).movedim(-1, 1), per_channel(self.scales[0], x))
        return x.addcmul(self.ffn(x), per_channel(self.scales[1], x))
