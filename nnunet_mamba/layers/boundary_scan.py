"""BASM's Mamba branch: a scan in every direction whose step and input follow the boundaries (Eq. 5 to 8)."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.boundary import BoundaryPosterior, positive
from nnunet_mamba.layers.level import Level
from nnunet_mamba.ops import grid_scan

type Retained = Literal["background", "boundary"]


def inverse_softplus(x: Tensor) -> Tensor:
    return x.expm1().log()


def log_decay_rates(*shape: int) -> nn.Parameter:
    """`a` in A = −exp(a), such that A starts as −1, −2, … along the last axis."""
    return nn.Parameter(torch.arange(1.0, shape[-1] + 1).log().expand(shape).clone())


class BoundaryModulation(nn.Module):
    """From the boundary posterior to the factors of Δ (Eq. 5, 7) and of B (Eq. 6, 8), each (batch, *grid)."""

    def __init__(
        self, level: Level, retention: float, enhancement: float, retained: Retained = "background", features: int = 0
    ) -> None:
        super().__init__()
        self.posterior = BoundaryPosterior(level, features)
        self.log_retention = positive(retention)  # μ_R
        self.log_enhancement = positive(enhancement)  # μ_E
        self.retained = retained

    def forward(self, boundary: Tensor) -> tuple[Tensor, Tensor]:
        """`boundary` is what `self.posterior` gave."""
        boundary = boundary[:, 0]
        retention = self.log_retention.exp() * (boundary if self.retained == "boundary" else 1 - boundary)
        # Without the floor, μ_R above 1 would make Δ negative and the state would grow.
        return (1 - retention).clamp(min=0.05), 1 + self.log_enhancement.exp() * boundary


class DirectionalScan(nn.Module):
    """Four selective scans in 2D and six in 3D, summed. Takes (batch, *grid, channels); returns that in float32."""

    def __init__(self, level: Level, channels: int, states: int, modulation: BoundaryModulation | None) -> None:
        super().__init__()
        self.directions = 2 * level.dimensions
        rank = math.ceil(channels / 16)
        self.modulation = modulation
        self.coefficients = nn.Linear(channels, self.directions * (rank + 2 * states), bias=False)
        with torch.no_grad():  # with B and C any smaller, the skip term would drown the state
            self.coefficients.weight.unflatten(0, (self.directions, -1))[:, rank:] *= 4
        self.step_weight = nn.Parameter(torch.empty(self.directions, channels, rank).uniform_(-1, 1) / rank**0.5)
        steps = torch.empty(self.directions, channels).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(inverse_softplus(steps))
        self.log_decay = log_decay_rates(self.directions, channels, states)
        self.skip = nn.Parameter(torch.ones(self.directions, channels))  # D

    def forward(self, u: Tensor, boundary: Tensor | None) -> Tensor:
        factors = self.modulation(boundary) if self.modulation else ()
        coefficients = self.coefficients(u).unflatten(-1, (self.directions, -1))
        return grid_scan(u, coefficients, self.step_weight, self.step_bias, -self.log_decay.exp(), self.skip, *factors)


class ConvolutionalScan(nn.Module):
    """The control for DirectionalScan: local, and with about as many parameters."""

    modulation = None

    def __init__(self, level: Level, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(level.depthwise(channels, 7), level.conv(channels, channels))

    def forward(self, u: Tensor, boundary: None) -> Tensor:
        return self.layers(u.movedim(-1, 1)).movedim(1, -1)


class MambaBranch(nn.Module):
    """The gating around a scan. Takes and returns (batch, *grid, channels)."""

    def __init__(self, level: Level, channels: int, scan: nn.Module) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(channels)
        self.to_scanned = nn.Linear(channels, channels, bias=False)
        self.to_gate = nn.Linear(channels, channels, bias=False)
        self.filter = level.depthwise(channels, bias=True)
        self.scan = scan
        self.output_norm = nn.LayerNorm(channels)
        self.output = nn.Linear(channels, channels, bias=False)

    def forward(self, x: Tensor, boundary: Tensor | None) -> Tensor:
        x = self.input_norm(x)
        gate = F.silu(self.to_gate(x))
        u = F.silu(self.filter(self.to_scanned(x).movedim(-1, 1))).movedim(1, -1)
        # The scan's output outgrows fp16, so it is narrowed only after its normalisation.
        return self.output(self.output_norm(self.scan(u, boundary)).to(gate.dtype) * gate)
