"""Channel Mamba state aggregation: a state-space model along the channels of CS-MUNet's bottleneck (Eq. 12 to 15)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.boundary import EPSILON
from nnunet_mamba.layers.boundary_scan import inverse_softplus
from nnunet_mamba.layers.float32 import full_precision, widen
from nnunet_mamba.layers.level import Level

STATES = 8
DESCRIPTOR = 32
MAX_DECAY = 0.95  # λ


class ChannelScan(nn.Module):
    """A token is one channel's whole map. Its coefficients come from its mean and spread, so any grid will do.

    Clipping the products of decays (Eq. 14) leaves no recurrence, so each group is one triangular matrix product.
    """

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        if channels % groups:
            raise ValueError(f"CMSA's width, {channels}, must be a multiple of its {groups} groups")
        self.groups = groups
        self.describe = nn.Linear(2, DESCRIPTOR, bias=False)
        self.embedding = nn.Parameter(torch.randn(groups, channels // groups, DESCRIPTOR))
        self.coefficients = nn.Linear(DESCRIPTOR, 1 + 2 * STATES)
        with torch.no_grad():
            self.coefficients.weight[1:] *= 4  # with B and C any smaller, the skip term would drown the state
            self.coefficients.bias[:1] = inverse_softplus(torch.tensor(0.1))
        # At that step, memories of 1 to 40 tokens: the clipping binds on the long ones.
        self.log_decay = nn.Parameter(torch.linspace(math.log(0.25), math.log(8), STATES))
        self.cap_logit = nn.Parameter(torch.tensor(0.8 / MAX_DECAY).logit())  # Λ = λ·σ(cap_logit)
        self.skip = nn.Parameter(torch.ones(()))  # D

    def carry(self, step: Tensor) -> Tensor:
        """w_kj below the diagonal, (batch, groups, states, k, j): how much of token j's input is left at token k."""
        log_decay = (-self.log_decay.exp()[:, None] * step.mT).clamp(max=math.log(MAX_DECAY))  # Eq. 13
        elapsed = log_decay.cumsum(dim=-1)
        log_cap = math.log(MAX_DECAY) + F.logsigmoid(self.cap_logit)
        # The floor keeps exp away from subnormal numbers, which are slow on a CPU.
        return (elapsed[..., :, None] - elapsed[..., None, :]).clamp(min=-60).clamp(max=log_cap).exp()  # Eq. 14

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            u = widen(x).flatten(2).unflatten(1, (self.groups, -1))  # Eq. 12: (batch, groups, tokens, pixels)
            variance, mean = torch.var_mean(u, dim=-1, correction=0)
            descriptor = self.describe(torch.stack([mean, (variance + EPSILON).sqrt()], dim=-1)) + self.embedding
            step, write, read = self.coefficients(F.silu(descriptor)).split([1, STATES, STATES], dim=-1)
            step = F.softplus(step)
            write = step * write
            earlier = (self.carry(step) * write.mT[..., None, :] * read.mT[..., :, None]).sum(dim=2).tril(-1)
            own = torch.linalg.vecdot(read, write) + self.skip
            return (earlier @ u + own[..., None] * u).reshape(x.shape).to(x.dtype)


class CMSA(nn.Module):
    """`mixer` acts on `inner` projected channels: a ChannelScan, or a convolution as its control."""

    def __init__(self, level: Level, channels: int, inner: int, mixer: nn.Module) -> None:
        super().__init__()
        self.project = level.conv_norm(channels, inner).append(nn.SiLU())
        self.mixer = mixer
        self.restore = level.conv_norm(inner, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.restore(self.mixer(self.project(x)))
