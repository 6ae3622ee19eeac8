"""The scan as a float64 loop over tokens."""

import torch
import torch.nn.functional as F

from nnunet_mamba.ops.examples import output_and_gradients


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


def assert_matches_naive(results, inputs, dy):
    """The output and every gradient are within 1e-4 in relative norm; a 16-bit gradient, within its own rounding."""
    naive = naive_selective_scan if "delta" in inputs else naive_grid_scan
    expected = output_and_gradients({name: tensor.double() for name, tensor in inputs.items()}, dy, naive)
    assert results.keys() == expected.keys()
    for name, actual in results.items():
        assert actual.dtype == (torch.float32 if name == "y" else inputs[name].dtype), name
        assert actual.shape == expected[name].shape, name
        error, norm = (actual - expected[name]).norm(), expected[name].norm()
        assert error <= max(1e-4, torch.finfo(actual.dtype).eps) * norm, f"{name} is off by {error / norm:.1e}"
