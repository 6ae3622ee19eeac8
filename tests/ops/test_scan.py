"""One contract for every back end."""

import pytest
import torch
from naive_scan import assert_matches_naive, naive_grid_scan
from ops.scan_checks import deterministically, opcheck, under_autocast

from nnunet_mamba.errors import UserError
from nnunet_mamba.ops import grid_scan, selective_scan, torch_scan
from nnunet_mamba.ops.examples import example, output_and_gradients
from nnunet_mamba.ops.layout import Operands

CASES = {
    "one token, channel and state": (1, (1,), 1, 1),
    "63 tokens, 17 channels, 5 states": (1, (63,), 17, 5),
    "one token past a chunk, three blocks": (1, (33,), 47, 16),
    "17 chunks": (1, (515,), 3, 8),
    "64 states": (2, (7,), 16, 64),
    "5×7, past a chunk": (1, (5, 7), 20, 16, 3),
    "2×3×2, rank 18": (1, (2, 3, 2), 16, 8, 18),
    "a single column, rank 0": (1, (3, 1), 5, 4, 0),
    "fp16": (2, (2, 3), 16, 8, 1, torch.float16),
    "bf16": (1, (2, 2), 16, 8, 2, torch.bfloat16),
    "plain bf16": (1, (5,), 16, 8, 0, torch.bfloat16),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_output_and_every_gradient_match_the_naive_loop(backend, case):
    inputs, dy = example(*case)
    assert_matches_naive(backend(output_and_gradients, inputs, dy), inputs, dy)


@pytest.mark.parametrize(("usual", "rare"), [(1e-5, 1e-5), (5, 5), (0.01, 100)])
def test_extreme_steps_keep_their_precision(backend, usual, rare):
    inputs, dy = example(1, (40,), 16, 16)
    inputs["A"] = -torch.arange(1.0, 17).expand(16, 16)
    inputs["delta"].fill_(usual)[:, 1::32] = rare
    assert_matches_naive(backend(output_and_gradients, inputs, dy), inputs, dy)


@pytest.mark.parametrize("bias", [-12, 30])
def test_softplus_keeps_its_precision_at_both_ends(backend, bias):
    inputs, dy = example(1, (2, 2), 16, 8)
    inputs["step_bias"].fill_(bias)
    inputs["A"] /= 30
    inputs["D"].zero_()
    assert_matches_naive(backend(output_and_gradients, inputs, dy), inputs, dy)


def test_output_beyond_fp16_survives_autocast(backend):
    inputs, dy = example(1, (2, 2), 16, 8, 2, torch.float16)
    inputs["u"] *= 1000
    inputs["step_bias"].fill_(50)
    inputs["A"] /= 50
    results = backend(under_autocast, inputs, dy / 1000)
    assert results["y"].abs().max() > torch.finfo(torch.float16).max
    assert_matches_naive(results, inputs, dy / 1000)


def test_deterministic_mode_repeats_exactly(backend):
    inputs, dy = example(1, (2, 2), 48, 8)
    first, second = (backend(deterministically, inputs, dy) for _ in range(2))
    assert_matches_naive(first, inputs, dy)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_an_overflow_reaches_the_gradients(backend):
    """Or the gradient scaler would not skip the step."""
    inputs, dy = example(1, (2, 2), 16, 8)
    inputs["coefficients"][0, 0, 1, 0, 0] = torch.nan
    results = backend(output_and_gradients, inputs, dy)
    assert not any(results[name].isfinite().all() for name in ("y", "u", "A", "step_weight"))


def test_strided_tensors_are_read_as_they_lie(backend):
    inputs, dy = example(1, (2, 3), 16, 8)
    strided = {name: tensor.mT.contiguous().mT for name, tensor in inputs.items()}
    assert_matches_naive(backend(output_and_gradients, strided, dy.mT.contiguous().mT), inputs, dy)


def test_operators_pass_opcheck_with_transposed_fp16(backend):
    inputs, dy = example(1, (1, 2), 16, 8, 2, torch.float16)
    u, coefficients, dy = (x.mT.contiguous().mT for x in (inputs["u"], inputs["coefficients"], dy))
    operands = Operands(u, u.new_empty(0), coefficients, torch.ones(1, 1, 2, 2), -torch.ones(4, 12, 16).mT)
    reports = backend(opcheck, operands._asdict(), dy)
    assert {outcome for report in reports.values() for outcome in report.values()} == {"SUCCESS"}


def test_torch_version_joins_its_slabs(monkeypatch):
    monkeypatch.setenv("NNUNET_MAMBA_SCAN", "torch")
    monkeypatch.setattr(torch_scan, "SLAB_STATES", 2 * 2 * 32 * 16 * 8)
    inputs, dy = example(2, (13, 11), 16, 8)
    assert_matches_naive(output_and_gradients(inputs, dy), inputs, dy)


@pytest.mark.parametrize(("scan", "grid"), [(selective_scan, (37,)), (grid_scan, (5, 7))])
def test_compiling_does_not_break_the_graph(scan, grid):
    inputs, dy = example(2, grid, 17, 5)
    compiled = torch.compile(scan, backend="aot_eager", fullgraph=True)
    assert_matches_naive(output_and_gradients(inputs, dy, compiled), inputs, dy)


@pytest.mark.parametrize(("grid", "optional"), [((9,), ["D"]), ((3, 4), ["step_scale", "input_gain"])])
def test_optional_arguments_may_be_left_out(grid, optional):
    inputs, dy = example(2, grid, 16, 8)
    inputs = {name: tensor for name, tensor in inputs.items() if name not in optional}
    assert_matches_naive(output_and_gradients(inputs, dy), inputs, dy)


def test_inference_gives_the_same_output():
    inputs, _ = example(2, (7, 9), 16, 8)
    with torch.inference_mode():
        torch.testing.assert_close(grid_scan(**inputs), naive_grid_scan(**inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", [(0, (5,), 4, 4), (2, (0,), 4, 4), (0, (3, 3), 4, 4)])
def test_an_empty_input_gives_an_empty_output_and_zero_gradients(case):
    inputs, dy = example(*case)
    results = output_and_gradients(inputs, dy)
    assert results["y"].shape == dy.shape
    assert not results["A"].any()


@pytest.mark.parametrize(("scan", "grid"), [(selective_scan, (5,)), (grid_scan, (3, 4))])
def test_a_wrong_shape_or_device_is_refused_by_name(scan, grid):
    inputs, _ = example(2, grid, 16, 8)
    for name in inputs.keys() - {"u"}:
        for wrong in inputs[name][1:], inputs[name].to("meta"):
            with pytest.raises(UserError, match=f"^{name} must be"):
                scan(**inputs | {name: wrong})
    with pytest.raises(UserError, match=r"^u must be"):
        scan(**inputs | {"u": inputs["u"][0]})
