"""Local pyramid attention (LPA), one of the alternatives to the EViM block in the hybrid paper's Table 4."""

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.level import Level


class LocalPyramidAttention(nn.Module):
    """A channel gate and then a spatial gate, on the whole map and on each quadrant (octant in 3D), summed."""

    def __init__(self, level: Level, channels: int) -> None:
        super().__init__()
        self.channel_gate = nn.Sequential(
            level.conv(channels, channels // 8), nn.ReLU(), level.conv(channels // 8, channels)
        )
        self.spatial_gate = level.conv(2, 1, 3)

    def gated(self, x: Tensor) -> Tensor:
        grid = tuple(range(2, x.ndim))
        x = x * (self.channel_gate(x.mean(grid, True)) + self.channel_gate(x.amax(grid, True))).sigmoid()
        return x * self.spatial_gate(torch.cat([x.mean(1, True), x.amax(1, True)], dim=1)).sigmoid()

    def gated_in_parts(self, x: Tensor, axis: int = 2) -> Tensor:
        if axis == x.ndim:
            return self.gated(x)
        return torch.cat([self.gated_in_parts(half, axis + 1) for half in x.chunk(2, axis)], axis)

    def forward(self, x: Tensor) -> Tensor:
        return self.gated(x) + self.gated_in_parts(x)
