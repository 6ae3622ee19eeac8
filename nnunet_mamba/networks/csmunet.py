"""CS-MUNet: a Res2Net U-Net with CMSA at the bottleneck and BASM on each skip."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnunet_mamba.layers.basm import BASM
from nnunet_mamba.layers.boundary_scan import BoundaryModulation, ConvolutionalScan, DirectionalScan
from nnunet_mamba.layers.cmsa import CMSA, ChannelScan
from nnunet_mamba.layers.level import Level
from nnunet_mamba.networks import encoders
from nnunet_mamba.networks.decoder import Decoder
from nnunet_mamba.networks.geometry import PerStage, plan_levels
from nnunet_mamba.networks.options import CSMUNetOptions, Size


class CSMUNet(nn.Module):
    """Maps (batch, in_channels, *grid) to logits (batch, num_classes, *grid), in 2D or 3D and for any grid.

    `chosen` are fields of CSMUNetOptions. With `deep_supervision` the result is a list of logits, finest first.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        patch_size: Sequence[int],
        size: Size = "paper",
        *,
        strides: PerStage | None = None,
        kernel_sizes: PerStage | None = None,
        deep_supervision: bool = False,
        **chosen: Any,
    ) -> None:
        super().__init__()
        self.options = options = CSMUNetOptions.of_size(size, **chosen)
        levels = plan_levels(patch_size, 5, strides, kernel_sizes, options.norm)
        *skip_widths, bottleneck_width = options.encoder_widths

        self.encoder = encoders.res2net(
            levels, in_channels, options.encoder_widths, options.encoder_depths, options.split_width
        )
        self.cmsa = _cmsa(levels[5], bottleneck_width, options) if options.cmsa else nn.Identity()
        self.basm = nn.ModuleList()
        if options.basm:
            decoded_widths = [*options.decoder_widths[2:], bottleneck_width]
            for level, width, decoded in zip(levels[1:5], skip_widths, decoded_widths, strict=True):
                scan = _scan(level, width, options) if options.finest_scan or len(self.basm) else None
                self.basm.append(BASM(level, width, decoded, scan, allocate=options.allocation))
        self.decoder = Decoder(
            levels,
            options.decoder_widths,
            in_channels=in_channels,
            detail_width=options.detail_width,
            skip_widths=skip_widths,
            bottleneck_width=bottleneck_width,
            num_classes=num_classes,
            heads=options.supervised_outputs,
            head_size=1,
            deep_supervision=deep_supervision,
        )

    def forward(self, image: Tensor, *, with_foreground: bool = False) -> Any:
        """`with_foreground` returns (logits, each BASM's logits of P_fg), for a loss that supervises those too."""
        foreground: list[Tensor] = []

        def refine(index: int, skip: Tensor, decoded: Tensor) -> Tensor:
            if self.options.basm:
                skip, logits = self.basm[index](skip, decoded)
                foreground.append(logits)
            return skip

        *skips, x = self.encoder(image)
        logits = self.decoder(image, skips, self.cmsa(x), refine)
        return (logits, foreground) if with_foreground else logits


def _cmsa(level: Level, channels: int, options: CSMUNetOptions) -> CMSA:
    inner = channels // 2
    mixer = ChannelScan(inner, options.cmsa_groups) if options.state_space else level.depthwise(inner)
    return CMSA(level, channels, inner, mixer)


def _scan(level: Level, channels: int, options: CSMUNetOptions) -> nn.Module:
    if not options.state_space:
        return ConvolutionalScan(level, channels)
    modulation = (
        BoundaryModulation(
            level, options.retention, options.enhancement, options.retained, channels * options.likelihood_features
        )
        if options.modulation
        else None
    )
    return DirectionalScan(level, channels, options.states, modulation)
