"""The Res2Net block (26w4s at the paper's widths)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.level import Level


class Res2NetBlock(nn.Module):
    """Four splits; yᵢ = conv(xᵢ + yᵢ₋₁) for the first three. A stage's first block drops yᵢ₋₁ and pools the fourth."""

    def __init__(self, level: Level, inputs: int, outputs: int, split: int, *, first: bool, strided: bool) -> None:
        super().__init__()
        self.level, self.first = level, first
        self.stride = level.stride if strided else 1
        self.reduce = level.conv_norm_relu(inputs, 4 * split)
        self.filters = nn.ModuleList(level.conv_norm_relu(split, split, 3, strided=strided) for _ in range(3))
        self.expand = level.conv_norm(4 * split, outputs)
        self.shortcut = level.conv_norm(inputs, outputs, strided=strided) if first else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        *splits, last = self.reduce(x).chunk(4, dim=1)
        filtered: list[Tensor] = []
        for split, conv in zip(splits, self.filters, strict=True):
            filtered.append(conv(split + filtered[-1] if filtered and not self.first else split))
        if self.first:  # padded by hand: avg_pool3d refuses a grid smaller than its window
            pool = getattr(F, f"avg_pool{self.level.dimensions}d")
            last = pool(self.level.pad(last), self.level.window(3), self.stride).to(last.dtype)
        return (self.expand(torch.cat([*filtered, last], dim=1)) + self.shortcut(x)).relu_()
