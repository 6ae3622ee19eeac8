"""Dual attention (DA) and its depthwise form (DA+): attention over positions beside attention over channels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.float32 import full_precision, widen
from nnunet_mamba.layers.level import Level


class PositionAttention(nn.Module):
    """PAM: f + γ·softmax(QKᵀ)V, unscaled. Keys and values are pooled to at most `keys` positions an axis."""

    def __init__(self, channels: int, keys: int) -> None:
        super().__init__()
        self.keys = keys
        width = max(channels // 8, 4)
        self.query = nn.Linear(channels, width)
        self.key = nn.Linear(channels, width, bias=False)
        self.value = nn.Linear(channels, channels)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            features = pooled = widen(x)
            if max(x.shape[2:]) > self.keys:
                pool = getattr(F, f"adaptive_avg_pool{x.ndim - 2}d")
                pooled = pool(features, [min(size, self.keys) for size in x.shape[2:]])
            tokens, pooled = features.flatten(2).mT[:, None], pooled.flatten(2).mT[:, None]
            keys = self.key(pooled)
            padding = (0, x.shape[1] - keys.shape[-1])  # the fused kernels want Q and K as wide as V
            attended = F.scaled_dot_product_attention(
                F.pad(self.query(tokens), padding), F.pad(keys, padding), self.gain * self.value(pooled), scale=1.0
            )
        return x + attended[:, 0].mT.unflatten(2, x.shape[2:]).to(x.dtype)


class ChannelAttention(nn.Module):
    """CAM: f + γ·softmax(−ffᵀ)f, with f shaped (channels, L).

    ffᵀ grows with L, which makes that softmax one-hot. With `cosine`, a learned multiple of the cosines replaces it.
    """

    def __init__(self, *, cosine: bool) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(8))) if cosine else None
        self.gain = nn.Parameter(torch.zeros(()))

    def attention(self, tokens: Tensor) -> Tensor:
        """From (batch, L, channels) to (batch, channels, channels)."""
        likeness = tokens.mT @ tokens
        if self.log_sharpness is not None:
            scale = (likeness.diagonal(dim1=1, dim2=2) + 1).rsqrt()  # the 1 serves a channel that is blank
            likeness = likeness * scale[:, None] * (self.log_sharpness.exp() * scale[..., None])
        return (-likeness).softmax(dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            tokens = widen(x).flatten(2).mT
            attended = tokens @ (self.gain * self.attention(tokens)).mT
        return x + attended.mT.unflatten(2, x.shape[2:]).to(x.dtype)


class DualAttention(nn.Module):
    """`separable` gives DA+, whose cheaper convolutions allow four times the inner width."""

    def __init__(self, level: Level, channels: int, keys: int, *, separable: bool, cosine: bool = True) -> None:
        super().__init__()
        inner = max(channels // (4 if separable else 16), 16)

        def filtering(inputs: int) -> nn.Sequential:
            if separable:
                return nn.Sequential(level.depthwise(inputs)) + level.conv_norm_relu(inputs, inner)
            return level.conv_norm_relu(inputs, inner, 3)

        self.position = nn.Sequential(filtering(channels), PositionAttention(inner, keys), filtering(inner))
        self.channel = nn.Sequential(filtering(channels), ChannelAttention(cosine=cosine), filtering(inner))
        dropout = getattr(nn, f"Dropout{level.dimensions}d")(0.05)
        self.output = nn.Sequential(dropout, level.conv(inner, channels, bias=True), nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.position(x) + self.channel(x))
