"""The decoder that both networks share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.cpu_kernels import with_dense_gradient
from nnunet_mamba.layers.float32 import Stem
from nnunet_mamba.layers.level import Level, resize


class Decoder(nn.Module):
    """At each level: upsample, join the refined skip, two convolutions. Every sequence here runs finest first.

    The papers have no skip at full resolution. `detail_width` adds one: a single convolution of the image.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        widths: Sequence[int],
        *,
        in_channels: int,
        detail_width: int,
        skip_widths: Sequence[int],
        bottleneck_width: int,
        num_classes: int,
        heads: int,
        head_size: int,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        if not 1 <= heads <= len(widths):
            raise ValueError(f"supervised_outputs must be from 1 to {len(widths)}, not {heads}")
        self.deep_supervision = deep_supervision
        self.detail = Stem(*levels[0].conv_norm_relu(in_channels, detail_width, 3)) if detail_width else None
        below = [*widths[1:], bottleneck_width]
        self.stages = nn.ModuleList(
            level.conv_norm_relu(coarse + skip, width, 3) + level.conv_norm_relu(width, width, 3)
            for level, coarse, skip, width in zip(levels[:-1], below, [detail_width, *skip_widths], widths, strict=True)
        )
        self.seg_layers = nn.ModuleList(
            levels[index].conv(widths[index], num_classes, head_size if index == 0 else 1, bias=True)
            for index in range(heads)
        )

    def forward(
        self, image: Tensor, skips: Sequence[Tensor], x: Tensor, refine: Callable[[int, Tensor, Tensor], Tensor]
    ) -> Tensor | list[Tensor]:
        """`refine(index, skip, upsampled)` gives what is joined at the level of `skips[index]`."""
        decoded: list[Tensor] = []
        for index in reversed(range(len(skips))):
            x = with_dense_gradient(resize(x, skips[index].shape[2:]))
            x = self.stages[index + 1](torch.cat([x, refine(index, skips[index], x)], dim=1))
            decoded.insert(0, x)
        x = with_dense_gradient(resize(x, image.shape[2:]))
        x = self.stages[0](torch.cat([x, self.detail(image)], dim=1) if self.detail else x)
        if not self.deep_supervision:
            return self.seg_layers[0](x)
        return [head(features) for head, features in zip(self.seg_layers, [x, *decoded], strict=False)]
