"""Muon (Jordan et al., 2024): a matrix moves along its orthogonalised momentum. Other parameters get AdamW.

torch.optim.Muon refuses convolutions, and takes one matrix at a time, which is slow for many small ones.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_mamba.precision import autocast_dtype

MOMENTUM = 0.9
# Each step maps a singular value s to as + bs³ + cs⁵. These three are fitted to do nearly the work of the usual five.
_NEWTON_SCHULZ = ((7.574, -20.891, 14.758), (3.184, -2.302, 0.46), (2.218, -1.552, 0.384))


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of matrices with all but their smallest singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.to(autocast_dtype(x.device) or x.dtype)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(torch.optim.AdamW):
    """A matrix's update is scaled to the size of AdamW's (Liu et al., 2025), so that one learning rate serves both."""

    def __init__(self, matrices: list[nn.Parameter], others: list[dict], lr: float, weight_decay: float) -> None:
        super().__init__([{"params": matrices, "weight_decay": weight_decay}, *others], lr, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        alike = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                alike[len(weight), weight[0].numel()].append(weight)
        for shape, weights in alike.items():
            gradients = torch.stack([weight.grad.reshape(shape) for weight in weights])
            state = self.state[weights[0]]  # holds the momentum of them all
            if not state:
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(gradients)}
            state["step"] += 1
            momentum = state["momentum"].lerp_(gradients, 1 - MOMENTUM)
            updates = orthogonalised(gradients.lerp_(momentum, MOMENTUM)).contiguous()
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            shaped = [update.view_as(weight) for update, weight in zip(updates, weights, strict=True)]
            torch._foreach_add_(weights, shaped, alpha=-0.2 * max(shape) ** 0.5 * group["lr"])
        matrices, group["params"] = group["params"], []
        try:
            super().step()
        finally:
            group["params"] = matrices
