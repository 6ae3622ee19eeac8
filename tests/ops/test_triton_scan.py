"""What a card demands and the interpreter does not: compilation, launch limits, bounds and freedom from races."""

import os
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from naive_scan import assert_matches_naive  # noqa: E402
from ops.scan_checks import deterministically, run_on, shapes_through_triton  # noqa: E402
from ops.triton_addresses import dry_run  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from nnunet_mamba.ops import grid_scan, scan_backend, triton_scan  # noqa: E402
from nnunet_mamba.ops.examples import CHECKED_ON_A_CARD, example, largest_error, output_and_gradients  # noqa: E402

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
CARDS = [75, 80, 86, 89, 90, 120]
# Every case for every card takes minutes, so by default each card gets one case, and each case one card.
COMPILED = list(
    product(CARDS, CHECKED_ON_A_CARD) if os.getenv("COMPILE_ALL") else zip(CARDS, CHECKED_ON_A_CARD, strict=True)
)


def compile_for(monkeypatch, card, *cases):
    """Compile through Triton's own launch path, so with the specialisations that a real call gets."""
    target, compiled = GPUTarget("cuda", card, 32), []
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{card}", get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def launch(kernel, programs, device, **arguments):
        compiled.append(kernel.warmup(grid=(programs,), **arguments))

    monkeypatch.setattr(triton_scan, "launch", launch)
    for case in cases:
        shapes_through_triton(*case)
    return compiled


@pytest.mark.parametrize(("card", "case"), COMPILED, ids=str)
def test_kernels_compile_ahead_of_time(monkeypatch, card, case):
    compiled = compile_for(monkeypatch, card, case)
    assert len(compiled) == 6
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert f"sm_{card}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 48 * 1024


def test_no_other_batch_or_grid_compiles_again(monkeypatch):
    _, _, *rest = CHECKED_ON_A_CARD[0]
    shapes = [(1, (1, 1)), (16, (16, 32)), (3, (257, 259)), (2, (4, 1, 16))]
    compiled = compile_for(monkeypatch, CARDS[0], *[(*shape, *rest) for shape in shapes])
    assert len({kernel.hash for kernel in compiled}) == 5


@pytest.mark.parametrize(
    "case",
    [
        (1, (256, 256), 64, 16, 4),
        (1, (64, 64, 64), 64, 16, 4),
        (8, (256, 256, 256), 64, 16, 4),
        (70000, (9,), 1024, 16),
    ],
)
def test_the_largest_launches_fill_a_card_within_its_limits(monkeypatch, case):
    launches = []
    monkeypatch.setattr(triton_scan, "launch", lambda *head, **arguments: launches.append((*head[:2], arguments)))
    shapes_through_triton(*case)
    assert len(launches) == 6
    for kernel, programs, arguments in launches:
        assert programs < 2**31  # the limit of a grid's first axis, the only one that `launch` uses
        assert 32 * arguments["num_warps"] <= 1024
        assert kernel.__name__ == "carry" or programs >= 132 * 32  # all that an H100 holds at once


@pytest.mark.parametrize("case", [(2, (33,), 48, 8), (1, (1, 3), 48, 8, 3), (1, (3, 11), 16, 8, 3)])
def test_programs_stay_in_bounds_and_share_no_address_in_deterministic_mode(interpreter, case):
    found = interpreter(dry_run, case, True)
    assert {key[0] for key in found} == {1, 2, 3, 4, 5, 6}
    for key, (size, accesses) in found.items():
        writer = np.full(size, -1)
        for access, program, offsets in accesses:
            assert 0 <= offsets.min() <= offsets.max() < size, key
            if access != "load":
                assert (writer[offsets] == -1).all(), key
                writer[offsets] = program
        for _, program, offsets in accesses:
            assert np.isin(writer[offsets], [-1, program]).all(), key


def test_offsets_do_not_wrap_at_32_bits(interpreter):
    found = interpreter(dry_run, (2**17, (4, 8), 1024, 16, 64), True, True)
    assert max(size for size, _ in found.values()) > 2**36
    for key, (size, accesses) in found.items():
        offsets = np.concatenate([offsets for _, _, offsets in accesses])
        assert 0.7 * size <= offsets.min() <= offsets.max() < size, key


@needs_a_card
def test_the_card_passes_the_self_check(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert scan_backend(torch.device("cuda")) == "triton"


@needs_a_card
@pytest.mark.parametrize(
    "case", [(1, (256, 256), 64, 16, 4), (1, (64, 64, 64), 32, 16, 2), (4, (16, 16), 1024, 16, 64)]
)
def test_long_and_wide_scans_agree_with_the_cpu_and_repeat_exactly(monkeypatch, case):
    inputs, dy = example(*case)
    expected = output_and_gradients(inputs, dy)
    monkeypatch.setenv("NNUNET_MAMBA_SCAN", "triton")
    assert largest_error(run_on("cuda", output_and_gradients, inputs, dy), expected) < 1e-4
    first, second = (run_on("cuda", deterministically, inputs, dy) for _ in range(2))
    assert largest_error(first, expected) < 1e-4
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_a_card
def test_inductor_compiles_around_the_kernels(monkeypatch):
    monkeypatch.setenv("NNUNET_MAMBA_SCAN", "triton")
    inputs, dy = example(2, (13, 11), 40, 16, 3, torch.float16)
    compiled = torch.compile(grid_scan, fullgraph=True)
    assert_matches_naive(run_on("cuda", partial(output_and_gradients, scan=compiled), inputs, dy), inputs, dy)
