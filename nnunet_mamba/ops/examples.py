"""Seeded scans to compare two versions on. The self-check, the tests and the benchmark share them."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnunet_mamba.ops.scan import grid_scan, selective_scan

type Named = dict[str, Tensor]

# Arguments of `example`. Triton compiles each state size, rank and type apart, so these follow what training uses.
CHECKED_ON_A_CARD = [
    (1, (257, 259), 64, 16, 4, torch.float16),
    (2, (5, 6, 7), 256, 16, 16, torch.float16),
    (2, (13, 11), 512, 16, 32, torch.float16),
    (3, (7, 9), 1024, 16, 64, torch.float16),
    (3, (9, 11), 16, 8, 1, torch.bfloat16),
    (2, (777,), 48, 16, 0, torch.float32),
]


def example(
    batch: int,
    grid: tuple[int, ...],
    channels: int,
    state: int,
    rank: int = 2,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> tuple[Named, Tensor]:
    """Arguments of selective_scan (for a grid of one axis) or grid_scan, and a gradient for the output."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    tokens, directions = (batch, *grid), 2 * len(grid)
    u, dy = normal(*tokens, channels).to(dtype), normal(*tokens, channels)
    A, D = -normal(directions, channels, state).exp(), normal(directions, channels)
    if len(grid) == 1:
        B, C = normal(2, *tokens, state).to(dtype)
        return {"u": u, "delta": (normal(*u.shape) - 3).exp().to(dtype), "A": A[0], "B": B, "C": C, "D": D[0]}, dy
    inputs = {
        "u": u,
        "coefficients": normal(*tokens, directions, rank + 2 * state).to(dtype),
        "step_weight": normal(directions, channels, rank) / max(rank, 1) ** 0.5,
        "step_bias": 1.5 * normal(directions, channels) - 4,
        "A": A,
        "D": D,
        "step_scale": normal(*tokens).sigmoid(),
        "input_gain": normal(*tokens).sigmoid() + 1,
    }
    return inputs, dy


def output_and_gradients(inputs: Named, dy: Tensor, scan: Callable[..., Tensor] | None = None) -> Named:
    """The output as "y", and each gradient under its input's name. By default the scan is ours."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    y = (scan or (selective_scan if "delta" in inputs else grid_scan))(**leaves)
    return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.to(y)), strict=True))


def largest_error(actual: Named, expected: Named) -> float:
    """In relative norm, beyond the rounding of a 16-bit result. NaN if any value is."""
    errors = []
    for name, ours in actual.items():
        theirs = expected[name].double()
        error = (ours.double() - theirs).norm() / theirs.norm().clamp(min=1e-30)
        errors.append(error - (torch.finfo(ours.dtype).eps if ours.itemsize == 2 else 0))
    return float(torch.stack(errors).max())
