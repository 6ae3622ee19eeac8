"""The EViM block and its HSM-SSD layer (the hybrid paper, Eq. 1 to 5)."""

from typing import Literal

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.float32 import full_precision, widen
from nnunet_mamba.layers.level import Level, per_channel

type Gate = Literal["sigmoid", "silu"]


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class HSMSSD(nn.Module):
    """Pools L tokens into N hidden states, mixes channels there, and reads the states back out.

    The output is float32: before its normalisation it can come near fp16's limit.
    """

    def __init__(self, level: Level, channels: int, states: int, gate: Gate = "sigmoid") -> None:
        super().__init__()
        self.coefficients = nn.Sequential(level.conv(channels, 3 * states), level.depthwise(3 * states))  # Eq. 1, 2
        self.log_sharpness = nn.Parameter(torch.zeros(()))  # â
        self.to_gated = nn.Linear(channels, 2 * channels, bias=False)
        self.from_gated = nn.Linear(channels, channels, bias=False)
        self.skip = nn.Parameter(torch.ones(()))  # d
        self.gate = {"sigmoid": nn.Sigmoid, "silu": nn.SiLU}[gate]()

    def forward(self, x: Tensor) -> Tensor:
        write, read, step = widen(self.coefficients(x)).flatten(2).chunk(3, dim=1)  # B, C, Δ: (batch, N, L)
        with full_precision(x):
            share = (self.log_sharpness.exp() * step).softmax(dim=-1)  # A
            hidden = (share * write) @ widen(x).flatten(2).mT  # Eq. 3: (batch, N, channels)
            hidden, gate = self.to_gated(hidden).chunk(2, dim=-1)
            hidden = self.from_gated(hidden * (self.gate(gate) + self.skip))  # Eq. 4
            return (read.mT @ hidden).mT.unflatten(2, x.shape[2:])  # Eq. 5


def convolutional_mixer(level: Level, channels: int) -> nn.Module:
    """The control for HSM-SSD: local, and with about as many parameters."""
    hidden = 3 * channels // 2
    return nn.Sequential(level.conv(channels, hidden), level.depthwise(hidden), nn.GELU(), level.conv(hidden, channels))


class EViMBlock(nn.Module):
    """Depthwise filter, `mixer`, depthwise filter, FFN; each is blended in as x ← (1 − g)x + g·f(x)."""

    def __init__(self, level: Level, channels: int, mixer: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                nn.Sequential(level.depthwise(channels), level.normalization(channels)),
                nn.Sequential(ChannelNorm(channels), mixer, level.normalization(channels)),
                nn.Sequential(level.depthwise(channels), level.normalization(channels)),
                level.conv_norm_relu(channels, 4 * channels) + level.conv_norm(4 * channels, channels),
            ]
        )
        self.gate_logits = nn.Parameter(torch.zeros(4, channels))

    def start_gently(self) -> None:
        """With its gates at ½, a fresh block would keep only 1/16 of a pretrained encoder's features."""
        nn.init.constant_(self.gate_logits, -3)

    def forward(self, x: Tensor) -> Tensor:
        for branch, gate in zip(self.branches, self.gate_logits.sigmoid(), strict=True):
            x = x.lerp(branch(x).to(x.dtype), per_channel(gate, x))
        return x
