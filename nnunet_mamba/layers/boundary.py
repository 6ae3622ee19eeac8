"""Where organs end: CS-MUNet's guidance map (Eq. 1) and boundary posterior (Eq. 4). Both run in float32."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.float32 import full_precision, widen
from nnunet_mamba.layers.level import Level

EPSILON = 1e-6
MAX_DISTANCE = 8


def positive(initial: float) -> nn.Parameter:
    """A learnable positive scalar, stored as its logarithm."""
    return nn.Parameter(torch.tensor(math.log(initial)))


def sobel_filters(level: Level) -> Tensor:
    """(axes, 1, *window): a central difference along each spanned axis, smoothed along the others."""

    def taps(axis: int, along: int) -> Tensor:
        if level.kernel[axis] == 1:
            return torch.ones(1)
        return torch.tensor([-1.0, 0.0, 1.0] if axis == along else [0.25, 0.5, 0.25])

    axes = range(level.dimensions)
    filters = [
        functools.reduce(lambda outer, inner: outer[..., None] * inner, [taps(axis, along) for axis in axes])
        for along in axes
        if level.kernel[along] > 1
    ]
    return torch.stack(filters)[:, None]


class GuidanceMap(nn.Module):
    """Eq. 1: M = σ(w_b·Sobel(cos(F_e, F_d)) + w_f·P_fg). Returns M and the logits of P_fg, each (batch, 1, *grid)."""

    sobel: Tensor

    def __init__(self, level: Level, channels: int) -> None:
        super().__init__()
        self.level = level
        self.foreground = nn.Linear(channels, 1)
        self.edge_weight = nn.Parameter(torch.ones(()))
        self.foreground_weight = nn.Parameter(torch.ones(()))
        self.register_buffer("sobel", sobel_filters(level), persistent=False)

    def forward(self, encoded: Tensor, decoded: Tensor) -> tuple[Tensor, Tensor]:
        with full_precision(encoded):
            encoded, decoded = widen(encoded).movedim(1, -1), widen(decoded).movedim(1, -1)
            dot = torch.linalg.vecdot
            norms = (dot(encoded, encoded) + EPSILON) * (dot(decoded, decoded) + EPSILON)
            cosine = (dot(encoded, decoded) * norms.rsqrt())[:, None]
            slopes = getattr(F, f"conv{self.level.dimensions}d")(self.level.pad(cosine, "replicate"), self.sobel)
            edges = (slopes.square().sum(1, keepdim=True) + EPSILON).sqrt()
            foreground = self.foreground(decoded)[:, None, ..., 0]
            return (self.edge_weight * edges + self.foreground_weight * foreground.sigmoid()).sigmoid(), foreground


def soft_distance(level: Level, mask: Tensor) -> Tensor:
    """For a binary mask, the chessboard distance to it, capped at MAX_DISTANCE. Differentiable for a soft one."""
    covered = mask
    for _ in range(MAX_DISTANCE - 1):
        mask = level.max_pool(mask)
        covered = covered + mask
    return MAX_DISTANCE - covered


class BoundaryPosterior(nn.Module):
    """Eq. 4: P_b ∝ exp(−α·distance to the contour of M > τ) · σ(Q·K / γ), scaled to a maximum of 1 in each sample.

    K comes from the first factor, and Q from M and from `features` more channels.
    """

    def __init__(self, level: Level, features: int = 0) -> None:
        super().__init__()
        self.level = level
        self.threshold_logit = nn.Parameter(torch.zeros(()))  # τ
        self.log_falloff = positive(1)  # α
        self.log_temperature = positive(4)  # γ
        self.features = features
        self.query, self.key = (
            nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), nn.Linear(16, 16)) for inputs in (1 + features, 1)
        )

    def likelihood(self, evidence: Tensor, prior: Tensor) -> Tensor:
        """ℓ, the second factor."""
        agreement = torch.linalg.vecdot(self.query(evidence.movedim(1, -1))[:, None], self.key(prior[..., None]))
        return (agreement / self.log_temperature.exp()).sigmoid()

    def forward(self, guidance: Tensor, x: Tensor) -> Tensor:
        grid = tuple(range(2, guidance.ndim))
        with full_precision(guidance):
            low, high = guidance.amin(grid, keepdim=True), guidance.amax(grid, keepdim=True)
            mask = (((guidance - low) / (high - low + EPSILON) - self.threshold_logit.sigmoid()) / 0.05).sigmoid()
            contour = self.level.max_pool(mask) + self.level.max_pool(-mask)
            prior = (-self.log_falloff.exp() * soft_distance(self.level, contour)).exp()
            evidence = torch.cat([guidance, widen(x)], dim=1) if self.features else guidance
            posterior = prior * self.likelihood(evidence, prior)
            return posterior / (posterior.amax(grid, keepdim=True) + EPSILON)
