"""The two public forms of the selective scan. Both check their arguments and pack them for one operator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_mamba.errors import UserError
from nnunet_mamba.ops.layout import LANES, MIN_STATE, Operands
from nnunet_mamba.ops.operators import scan


def selective_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None) -> Tensor:
    """hₜ = exp(ΔₜA)⊙hₜ₋₁ + ΔₜBₜuₜ and yₜ = ⟨Cₜ, hₜ⟩ + Duₜ, from h₀ = 0.

    u, delta (positive), y (float32): (batch, length, channels). A (negative): (channels, state).
    B, C: (batch, length, state). D: (channels,).
    """
    if u.ndim != 3 or A.ndim != 2:
        raise UserError(f"u must be (batch, length, channels) and A (channels, state), not {u.shape} and {A.shape}")
    batch, length, channels = u.shape
    state = A.shape[1]
    per_token = (batch, length, state)
    _check(u, delta=(delta, u.shape), A=(A, (channels, state)), B=(B, per_token), C=(C, per_token), D=(D, (channels,)))
    zeros = A.new_zeros(channels, 1)
    parameters = torch.cat([A.float(), zeros if D is None else D.float()[:, None], zeros], -1)
    coefficients = torch.cat([B.float(), C.float()], -1)
    modulation = parameters.new_ones(batch, length, 2)
    return _padded_scan(Operands(u, delta, coefficients[:, :, None], modulation, parameters[None]))


def grid_scan(
    u: Tensor,
    coefficients: Tensor,
    step_weight: Tensor,
    step_bias: Tensor,
    A: Tensor,
    D: Tensor,
    step_scale: Tensor | None = None,
    input_gain: Tensor | None = None,
) -> Tensor:
    """The sum of selective scans over an image or volume, in K = 2·len(grid) directions (CS-MUNet, Eqs. 5–8).

    Direction 2j flattens the grid with axis j first and the others after it in cyclic order; 2j + 1 is its reverse.
    Direction k scans with Δ = softplus(code · step_weight[k]ᵀ + step_bias[k]) · step_scale and B = B⁰ · input_gain.

    u, y (float32): (batch, *grid, channels). coefficients: (batch, *grid, K, rank + 2·state), each direction's code,
    B⁰ and C. step_weight: (K, channels, rank). step_bias, D: (K, channels). A (negative): (K, channels, state).
    step_scale, input_gain: (batch, *grid).
    """
    if u.ndim not in (4, 5):
        raise UserError(f"u must be (batch, *grid, channels) with a grid of 2 or 3 axes, not {tuple(u.shape)}")
    tokens, directions = u.shape[:-1], 2 * (u.ndim - 2)
    per_channel, rank, state = (directions, u.shape[-1]), step_weight.shape[-1], A.shape[-1]
    _check(
        u,
        coefficients=(coefficients, (*tokens, directions, rank + 2 * state)),
        step_weight=(step_weight, (*per_channel, rank)),
        step_bias=(step_bias, per_channel),
        A=(A, (*per_channel, state)),
        D=(D, per_channel),
        step_scale=(step_scale, tokens),
        input_gain=(input_gain, tokens),
    )
    parameters = torch.cat([part.float() for part in (A, D[..., None], step_bias[..., None], step_weight)], -1)
    factors = [parameters.new_ones(tokens) if part is None else part.float() for part in (step_scale, input_gain)]
    return _padded_scan(Operands(u, u.new_empty(0), coefficients, torch.stack(factors, -1), parameters))


def _check(u: Tensor, **expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """The kernels index raw memory, so nothing of another shape or device may reach them."""
    for name, (tensor, shape) in expected.items():
        if tensor is not None and (tensor.shape != shape or tensor.device != u.device):
            raise UserError(
                f"{name} must be {tuple(shape)} on {u.device}, not {tuple(tensor.shape)} on {tensor.device}"
            )


def _padded_scan(operands: Operands) -> Tensor:
    """Add idle channels and states up to the kernels' sizes, so that no kernel needs a mask for either."""
    u, delta, coefficients, modulation, parameters = operands
    *_, channels, state, rank = operands.sizes
    padded_state = MIN_STATE
    while padded_state < state:
        padded_state *= 2
    if idle := padded_state - state:
        code, B, C = coefficients.split([rank, state, state], -1)
        coefficients = torch.cat([code, F.pad(B, (0, idle)), F.pad(C, (0, idle))], -1)
        parameters = torch.cat([F.pad(parameters[..., :state], (0, idle)), parameters[..., state:]], -1)
    if idle := -channels % LANES:
        u, parameters = F.pad(u, (0, idle)), F.pad(parameters, (0, 0, 0, idle))
        delta = F.pad(delta, (0, idle)) if operands.has_delta else delta
    tensors = u, delta, coefficients, modulation, parameters
    y, _ = scan(*tensors, torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    return y[..., :channels].contiguous() if idle else y
