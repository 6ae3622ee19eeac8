import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from ops.scan_checks import mend_interpreter, run_on

from nnunet_mamba.ops import backends


@pytest.fixture(autouse=True)
def nothing_forced_or_remembered(monkeypatch):
    monkeypatch.delenv(backends.VARIABLE, raising=False)
    yield
    backends._default.cache_clear()


@pytest.fixture(scope="session")
def interpreter():
    """Calls a function in a process with Triton's interpreter on, which has to be chosen before Triton is imported."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv(backends.VARIABLE, "triton")
            pool.submit(mend_interpreter).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(params=["numba", "torch", "interpreter", "cuda"])
def backend(request, monkeypatch):
    """Calls a function of (inputs, dy) on one back end."""
    if request.param == "interpreter":
        call = request.getfixturevalue("interpreter")
        return lambda *arguments: call(run_on, "cpu", *arguments)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    monkeypatch.setenv(backends.VARIABLE, "triton" if request.param == "cuda" else request.param)
    return lambda *arguments: run_on("cuda" if request.param == "cuda" else "cpu", *arguments)
