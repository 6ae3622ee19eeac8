"""The encoders. Each returns its feature maps from half resolution downwards."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from nnunet_mamba.layers.float32 import Stem
from nnunet_mamba.layers.level import Level
from nnunet_mamba.layers.res2net import Res2NetBlock
from nnunet_mamba.layers.resnet import BasicBlock, Bottleneck, SameMaxPool, standardised_conv_norm


class Encoder(nn.Module):
    """A stem, then stages. `after_stage` holds one module for the output of each stage, such as a MEWB."""

    def __init__(self, stem: nn.Module, pool: Callable[[Tensor], Tensor], stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stem = stem
        self.pool = pool
        self.stages = nn.ModuleList(stages)
        self.after_stage = nn.ModuleList(nn.Identity() for _ in stages)

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.stem(image)]
        x = self.pool(features[0])
        for stage, after in zip(self.stages, self.after_stage, strict=True):
            x = after(stage(x))
            features.append(x)
        return features


def _residual_stages(
    levels: Sequence[Level], widths: Sequence[int], depths: Sequence[int], blocks: Sequence[Callable[..., nn.Module]]
) -> list[nn.Module]:
    """The first stage follows a max-pool, so only the later ones stride."""
    return [
        nn.Sequential(
            block(level, widths[stage], widths[stage + 1], first=True, strided=stage > 0),
            *(block(level, widths[stage + 1], widths[stage + 1], first=False, strided=False) for _ in range(depth - 1)),
        )
        for stage, (level, depth, block) in enumerate(zip(levels[2:], depths, blocks, strict=True))
    ]


def r50(levels: Sequence[Level], in_channels: int, widths: Sequence[int], depths: Sequence[int]) -> Encoder:
    stem = Stem(*standardised_conv_norm(levels[1], in_channels, widths[0], 7, strided=True), nn.ReLU(inplace=True))
    return Encoder(stem, SameMaxPool(levels[2]), _residual_stages(levels, widths, depths, [Bottleneck] * len(depths)))


def basic(levels: Sequence[Level], in_channels: int, widths: Sequence[int], depths: Sequence[int]) -> Encoder:
    stem = Stem(*levels[1].conv_norm_relu(in_channels, widths[0], 5, strided=True))
    stages = [
        nn.Sequential(
            BasicBlock(level, inputs, outputs, strided=True),
            *(BasicBlock(level, outputs, outputs, strided=False) for _ in range(depth - 1)),
        )
        for level, inputs, outputs, depth in zip(levels[2:], widths, widths[1:], depths, strict=False)
    ]
    return Encoder(nn.Sequential(stem, levels[1].conv_norm_relu(widths[0], widths[0], 3)), nn.Identity(), stages)


def res2net(
    levels: Sequence[Level], in_channels: int, widths: Sequence[int], depths: Sequence[int], split_width: int
) -> Encoder:
    stem = Stem(*levels[1].conv_norm_relu(in_channels, widths[0], 7, strided=True))
    blocks = [partial(Res2NetBlock, split=split_width * 2**stage) for stage in range(len(depths))]
    return Encoder(stem, partial(levels[2].max_pool, strided=True), _residual_stages(levels, widths, depths, blocks))


def plain(levels: Sequence[Level], in_channels: int, widths: Sequence[int]) -> Encoder:
    """The hybrid paper's text: two convolutions a level. Its first feature map is at full resolution."""
    stem = Stem(*levels[0].conv_norm_relu(in_channels, widths[0], 3))
    stages = [
        level.conv_norm_relu(inputs, outputs, 3, strided=True) + level.conv_norm_relu(outputs, outputs, 3)
        for level, inputs, outputs in zip(levels[1:], widths, widths[1:], strict=False)
    ]
    return Encoder(nn.Sequential(stem, levels[0].conv_norm_relu(widths[0], widths[0], 3)), nn.Identity(), stages)
