"""The scan as a float64 loop over tokens, and seeded inputs to compare on."""

import torch
import torch.nn.functional as F

from nnunet_mamba.ops import grid_scan, selective_scan


def naive_selective_scan(u, delta, A, B, C, D=None):
    h, outputs = 0, []
    for u_t, delta_t, B_t, C_t in zip(*(x.unbind(1) for x in (u, delta, B, C)), strict=True):
        h = torch.exp(delta_t[..., None] * A) * h + (delta_t * u_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    return torch.stack(outputs, 1) + (0 if D is None else D * u)


def naive_grid_scan(u, coefficients, step_weight, step_bias, A, D, step_scale=None, input_gain=None):
    axes, y = list(range(1, u.ndim - 1)), 0
    for k in range(2 * len(axes)):
        code, B, C = coefficients[..., k, :].split([step_weight.shape[-1], A.shape[-1], A.shape[-1]], -1)
        delta = F.softplus(code @ step_weight[k].T + step_bias[k]) * (
            1 if step_scale is None else step_scale[..., None]
        )
        B = B if input_gain is None else B * input_gain[..., None]
        rotated = axes[k // 2 :] + axes[: k // 2]
        flipped = axes if k % 2 else []
        turned = [x.movedim(rotated, axes).flip(flipped) for x in (u, delta, B, C)]
        u_k, delta_k, B_k, C_k = (x.flatten(1, -2) for x in turned)
        y_k = naive_selective_scan(u_k, delta_k, A[k], B_k, C_k, D[k])
        y = y + y_k.view(turned[0].shape).flip(flipped).movedim(axes, rotated)
    return y


def scan_inputs(batch, grid, channels, state, rank=2, dtype=torch.float32, device="cpu"):
    """Arguments of selective_scan for a grid of one axis, otherwise of grid_scan."""
    torch.manual_seed(0)
    tokens, per_channel = (batch, *grid), (2 * len(grid), channels)
    u, A, D = torch.randn(*tokens, channels), -torch.randn(*per_channel, state).exp(), torch.randn(per_channel)
    if len(grid) == 1:
        B, C = torch.randn(2, *tokens, state).to(dtype)
        inputs = dict(u=u.to(dtype), delta=(torch.randn_like(u) - 3).exp().to(dtype), A=A[0], B=B, C=C, D=D[0])
    else:
        inputs = dict(
            u=u.to(dtype),
            coefficients=torch.randn(*tokens, 2 * len(grid), rank + 2 * state).to(dtype),
            step_weight=torch.randn(*per_channel, rank) / max(rank, 1) ** 0.5,
            step_bias=torch.rand(per_channel) * 7 - 7,
            A=A,
            D=D,
            step_scale=torch.rand(tokens) + 0.05,
            input_gain=torch.rand(tokens) + 1,
        )
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def run_scan(inputs, scan=None):
    """The output and every gradient, by name."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    y = (scan or (selective_scan if "delta" in inputs else grid_scan))(**leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


def assert_matches_naive(inputs, results=None):
    """Within 1e-4 in relative norm; a 16-bit gradient, within its own rounding."""
    naive = naive_selective_scan if "delta" in inputs else naive_grid_scan
    expected = run_scan({name: tensor.cpu().double() for name, tensor in inputs.items()}, naive)
    for name, actual in (results or run_scan(inputs)).items():
        assert actual.dtype == (torch.float32 if name == "y" else inputs[name].dtype), name
        assert actual.shape == expected[name].shape, name
        error, norm = (actual.cpu() - expected[name]).norm(), expected[name].norm()
        assert error <= max(1e-4, torch.finfo(actual.dtype).eps) * norm, f"{name} is off by {error / norm:.1e}"
