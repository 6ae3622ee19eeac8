"""The boundary-aware state Mamba module, on each of CS-MUNet's skip connections."""

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.boundary import GuidanceMap, positive
from nnunet_mamba.layers.boundary_scan import BoundaryModulation, MambaBranch
from nnunet_mamba.layers.float32 import widen
from nnunet_mamba.layers.level import Level


class SASF(nn.Module):
    """Eq. 2: depthwise filters of size 3, 5 and 7, merged and amplified by 1 + M."""

    def __init__(self, level: Level, channels: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(level.depthwise(channels, size) for size in (3, 5, 7))
        self.merge = level.conv(3 * channels, channels, bias=True)

    def forward(self, x: Tensor, guidance: Tensor) -> Tensor:
        merged = self.merge(torch.cat([conv(x) for conv in self.filters], dim=1))
        return merged * (1 + guidance).to(merged.dtype)


class BranchAllocation(nn.Module):
    """Eq. 9: the Mamba branch's share w_ssm of each pixel; SASF gets the rest. Tensors are (batch, *grid, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 8, 8)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * channels + 1, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, 1))
            for _ in range(2)
        )
        self.log_temperature = positive(1)

    def forward(self, scanned: Tensor, local: Tensor, guidance: Tensor) -> Tensor:
        features = torch.cat([scanned, local, guidance.to(local.dtype)], dim=-1)
        first, second = (widen(head(features)) for head in self.heads)
        return ((first - second) / self.log_temperature.exp()).sigmoid().to(local.dtype)  # a softmax over two


class BASM(nn.Module):
    """Fuses a skip with the decoder's features on the same grid.

    Returns the result, and logits for a loss: those of P_fg, and in a second channel those of P_b if there is one.
    """

    def __init__(self, level: Level, channels: int, decoded: int, scan: nn.Module | None, *, allocate: bool) -> None:
        super().__init__()
        self.project = level.conv_norm_relu(decoded, channels)
        self.join = level.conv_norm_relu(2 * channels, channels)
        self.guidance = GuidanceMap(level, channels)
        self.sasf = SASF(level, channels)
        self.mamba = MambaBranch(level, channels, scan) if scan else None
        self.allocation = BranchAllocation(channels) if scan and allocate else None

    def forward(self, skip: Tensor, decoded: Tensor) -> tuple[Tensor, Tensor]:
        decoded = self.project(decoded)
        x = self.join(torch.cat([skip, decoded], dim=1))
        guidance, foreground = self.guidance(skip, decoded)
        local = self.sasf(x, guidance)
        if self.mamba is None:
            return x + local, foreground
        boundary = None
        if isinstance(modulation := self.mamba.scan.modulation, BoundaryModulation):
            boundary = modulation.posterior(guidance, local)
            # P_b is 0 and 1 at its ends, so its logits are those of a slightly narrower range.
            foreground = torch.cat([foreground, (0.005 + 0.99 * boundary).logit()], dim=1)
        scanned, local = self.mamba(x.movedim(1, -1), boundary), local.movedim(1, -1)
        share = self.allocation(scanned, local, guidance.movedim(1, -1)) if self.allocation else 0.5
        return x + local.lerp(scanned, share).movedim(-1, 1), foreground
