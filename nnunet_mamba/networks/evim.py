"""The Transformer-Mamba hybrid: TransUNet with MEWB after each stage, an EViM block, and DA+ on the skips."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnunet_mamba.layers.dual_attention import DualAttention
from nnunet_mamba.layers.evim import HSMSSD, EViMBlock, convolutional_mixer
from nnunet_mamba.layers.level import Level
from nnunet_mamba.layers.mewb import MEWB
from nnunet_mamba.layers.pyramid_attention import LocalPyramidAttention
from nnunet_mamba.layers.resnet import pad_same
from nnunet_mamba.layers.transformer import Transformer
from nnunet_mamba.networks import encoders
from nnunet_mamba.networks.decoder import Decoder
from nnunet_mamba.networks.geometry import PerStage, plan_levels
from nnunet_mamba.networks.options import EViMOptions, Size


class EViMNet(nn.Module):
    """Maps (batch, in_channels, *grid) to logits (batch, num_classes, *grid), in 2D or 3D and for any grid.

    `chosen` are fields of EViMOptions. With `deep_supervision` the result is a list of logits, finest first.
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
        self.options = options = EViMOptions.of_size(size, **chosen)
        levels = plan_levels(patch_size, 4, strides, kernel_sizes, options.norm)
        widths, dimensions = list(options.encoder_widths), len(patch_size)

        if options.encoder != "plain":
            residual = {"r50": encoders.r50, "basic": encoders.basic}[options.encoder]
            self.encoder = residual(levels, in_channels, widths, options.encoder_depths)
            stage_levels, self.skips, self.token_size = levels[2:], slice(0, 3), (1,) * dimensions
        else:  # it ends one level higher, so the embedding takes the last stride
            self.encoder = encoders.plain(levels, in_channels, widths)
            stage_levels, self.skips, self.token_size = levels[1:4], slice(1, 4), levels[4].stride
        if options.mewb:
            self.encoder.after_stage = nn.ModuleList(
                MEWB(level, width, generated=options.filter_generator)
                for level, width in zip(stage_levels, widths[1:], strict=True)
            )

        self.slot = _block(options.slot, stage_levels[-1], widths[-1], options)
        conv = getattr(nn, f"Conv{dimensions}d")
        self.embedding = conv(widths[-1], options.transformer_width, self.token_size, self.token_size)
        self.transformer = Transformer(
            dimensions, options.transformer_width, options.transformer_depth, options.transformer_heads, options.dropout
        )
        self.bottleneck = levels[4].conv_norm_relu(options.transformer_width, options.bottleneck_width, 3)

        self.skip_attention = nn.ModuleList(
            _block(options.skip_attention, level, width, options)
            for level, width in zip(levels[1:4], widths[self.skips], strict=True)
        )
        self.decoder = Decoder(
            levels,
            options.decoder_widths,
            in_channels=in_channels,
            detail_width=options.detail_width,
            skip_widths=widths[self.skips],
            bottleneck_width=options.bottleneck_width,
            num_classes=num_classes,
            heads=options.supervised_outputs,
            head_size=3,
            deep_supervision=deep_supervision,
        )

    def forward(self, image: Tensor, *, with_foreground: bool = False) -> Any:
        """`with_foreground` returns (logits, []), to match CSMUNet: this network has no foreground heads."""
        features = self.encoder(image)
        x = pad_same(self.slot(features[-1]), self.token_size, self.token_size)
        x = self.bottleneck(self.transformer(self.embedding(x)))
        logits = self.decoder(image, features[self.skips], x, lambda index, skip, _: self.skip_attention[index](skip))
        return (logits, []) if with_foreground else logits


def _block(name: str, level: Level, channels: int, options: EViMOptions) -> nn.Module:
    match name:
        case "evim" if options.state_space:
            return EViMBlock(level, channels, HSMSSD(level, channels, options.states, options.gate))
        case "evim":
            return EViMBlock(level, channels, convolutional_mixer(level, channels))
        case "da" | "da+":
            keys_per_axis = round(options.attention_keys ** (1 / level.dimensions))
            return DualAttention(
                level, channels, keys_per_axis, separable=name == "da+", cosine=options.cosine_attention
            )
        case "lpa":
            return LocalPyramidAttention(level, channels)
        case "none":
            return nn.Identity()
    raise ValueError(f"unknown block {name!r}: choose evim, da, da+, lpa or none")
