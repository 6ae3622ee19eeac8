import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive_scan import assert_matches_naive

import nnunet_mamba
from nnunet_mamba.ops import numba_scan
from nnunet_mamba.ops.examples import example, output_and_gradients
from nnunet_mamba.ops.layout import Sizes
from nnunet_mamba.ops.numba_scan import Split


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@given(
    st.integers(1, 3),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple),
    st.integers(1, 70),
    st.integers(1, 33),
    st.integers(0, 19),
)
def test_any_size_matches_the_naive_loop(batch, grid, channels, state, rank):
    inputs, dy = example(batch, grid, channels, state, rank)
    assert_matches_naive(output_and_gradients(inputs, dy), inputs, dy)


@pytest.mark.parametrize(
    ("grid", "split"),
    [
        ((13, 11), Split(3, 1, 1)),
        ((13, 11), Split(2, 2, 1)),
        ((13, 11), Split(4, 2, 3)),
        ((5, 4, 6), Split(6, 1, 4)),
        ((2000,), Split(1, 2, 7)),
    ],
)
def test_every_way_to_share_the_work_matches_the_naive_loop(monkeypatch, grid, split):
    monkeypatch.setattr(numba_scan, "plan", lambda sizes, threads: split)
    inputs, dy = example(2, grid, 48, 8)
    assert_matches_naive(output_and_gradients(inputs, dy), inputs, dy)


@pytest.mark.parametrize("directions", [1, 4])
@pytest.mark.parametrize("threads", [2, 8, 32])
def test_one_narrow_sample_has_a_task_for_every_thread(directions, threads):
    split = numba_scan.plan(Sizes(1, 65536, directions, 16, 16, 1), threads)
    assert split.direction_groups * split.channel_groups * split.segments >= threads


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_repeat_exactly_and_leave_torchs_count_alone(monkeypatch, three_threads, openmp):
    if not openmp:
        monkeypatch.setattr(numba_scan, "_openmp_parallel", lambda: None)
    inputs, dy = example(1, (13, 11), 48, 8)
    first, second = output_and_gradients(inputs, dy), output_and_gradients(inputs, dy)
    assert torch.get_num_threads() == 3
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.set_num_threads(1)
    assert_matches_naive(first, inputs, dy)


def test_python_threads_may_scan_at_once():
    inputs, dy = example(2, (40, 40), 32, 8)
    expected = output_and_gradients(inputs, dy)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(output_and_gradients, [inputs] * 8, [dy] * 8):
            torch.testing.assert_close(results, expected)


BARE_MACHINE = """
import os, sys
sys.modules["triton"] = None
import torch
from naive_scan import assert_matches_naive
from nnunet_mamba.ops import examples, scan_backend

inputs, dy = examples.example(1, (5, 7), 16, 8)
torch.set_num_threads(2)
examples.output_and_gradients(inputs, dy)
print(examples.__file__, scan_backend(torch.device("cpu")), torch.get_num_threads(), flush=True)
if os.fork() == 0:  # as a data loader's worker does
    torch.set_num_threads(1)
    assert_matches_naive(examples.output_and_gradients(inputs, dy), inputs, dy)
    print("worker", flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_read_only_install_without_triton_scans_and_so_does_a_forked_worker(tmp_path):
    package = tmp_path / "nnunet_mamba"
    shutil.copytree(Path(nnunet_mamba.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "ops" / "__pycache__"
    blocked.touch()  # permissions do not stop root, but a file in a folder's place does
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    environment |= {"PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    environment["NUMBA_OPT"] = "0"  # compiles sooner
    command = [sys.executable, "-P", "-c", BARE_MACHINE]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.stdout.splitlines() == [f"{package / 'ops' / 'examples.py'} numba 2", "worker"], run.stderr
    assert not list(tmp_path.rglob("*.nbi"))


def test_the_compiled_kernel_is_cached():
    numba_scan._worker()
    assert numba_scan.compile_worker().cache_hits == 1
