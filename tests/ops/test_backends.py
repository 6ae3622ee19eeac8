"""Choosing a back end, and the self-check that guards the Triton kernels."""

import importlib
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from nnunet_mamba.errors import UserError
from nnunet_mamba.ops import backends, examples, scan_backend, torch_scan, verdict

CPU, CARD = torch.device("cpu"), torch.device("cuda:0")


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "nnunet_mamba.ops.triton_scan", raising=False)


@pytest.fixture
def fake_card(monkeypatch, tmp_path):
    """Sets the code that the check's subprocess runs as it starts. Returns a counter of those subprocesses."""
    pytest.importorskip("triton")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some card")
    monkeypatch.syspath_prepend(tmp_path)
    starts = tmp_path / "starts"

    def set_up(code):
        starts.write_text("")
        (tmp_path / "sitecustomize.py").write_text(f"import os, sys\nopen({str(starts)!r}, 'a').write('.')\n{code}")
        return lambda: len(starts.read_text())

    return set_up


def answering(text):
    return f"print({text!r}, flush=True); os._exit(0)"


def in_a_new_process():
    backends._default.cache_clear()
    return scan_backend(CARD)


def test_defaults():
    assert scan_backend(CPU) == "numba"
    assert scan_backend(torch.device("mps")) == "torch"


def test_a_forced_back_end_is_the_one_that_runs(monkeypatch):
    calls, forward = [], torch_scan.forward
    monkeypatch.setattr(torch_scan, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    monkeypatch.setenv(backends.VARIABLE, "torch")
    examples.output_and_gradients(*examples.example(1, (3,), 4, 4))
    assert calls == [1]


@pytest.mark.parametrize(("name", "device"), [("triton", CPU), ("numba", CARD), ("fastest", CPU)])
def test_a_back_end_that_cannot_run_is_refused(monkeypatch, name, device):
    monkeypatch.setenv(backends.VARIABLE, name)
    with pytest.raises(UserError, match=f"NNUNET_MAMBA_SCAN={name} cannot run on {device.type}.*torch"):
        scan_backend(device)


def test_without_triton_a_card_uses_torch_and_says_so_once(without_triton, caplog):
    assert [scan_backend(CARD), scan_backend(CARD)] == ["torch", "torch"]
    (message,) = caplog.messages
    assert "cannot be imported" in message


def test_forcing_a_missing_triton_is_refused(without_triton, monkeypatch):
    monkeypatch.setenv(backends.VARIABLE, "triton")
    with pytest.raises(UserError, match="cannot be imported"):
        scan_backend(CARD)


def test_forcing_triton_skips_the_check(fake_card, monkeypatch):
    checks = fake_card("os._exit(1)")
    monkeypatch.setenv(backends.VARIABLE, "triton")
    assert (scan_backend(CARD), checks()) == ("triton", 0)


def test_agreement_is_remembered_for_each_card_and_version(fake_card, monkeypatch):
    checks = fake_card(answering(verdict.AGREES))
    assert (in_a_new_process(), in_a_new_process(), checks()) == ("triton", "triton", 1)
    changes = [
        (torch.cuda, "get_device_name", lambda device: "Another card"),
        (torch, "__version__", "9.0"),
        (importlib.import_module("triton"), "__version__", "9.0"),
        (verdict, "source_digest", lambda *patterns: "edited"),
    ]
    for count, change in enumerate(changes, 2):
        monkeypatch.setattr(*change)
        assert (in_a_new_process(), checks()) == ("triton", count)


def test_disagreement_is_remembered_and_explained(fake_card, caplog, tmp_path):
    checks = fake_card(answering(verdict.DISAGREES))
    assert (in_a_new_process(), in_a_new_process(), checks()) == ("torch", "torch", 1)
    (record,) = tmp_path.glob("cache/*/*.txt")
    assert f"{verdict.DISAGREES}. Delete {record}" in caplog.text


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("os.write(2, b'RuntimeError: an illegal memory access\\nadvice\\n'); os._exit(1)", "an illegal memory access"),
        ("os.kill(os.getpid(), 9)", "exit status"),
        ("os._exit(0)", "no output"),
    ],
)
def test_a_failed_check_falls_back_and_is_tried_again(fake_card, caplog, code, reason):
    checks = fake_card(code)
    assert (in_a_new_process(), in_a_new_process(), checks()) == ("torch", "torch", 2)
    assert reason in caplog.text


def test_a_check_that_hangs_falls_back(fake_card, monkeypatch, caplog):
    fake_card("import time; time.sleep(60)")
    monkeypatch.setattr(verdict, "TIMEOUT_SECONDS", 0.2)
    assert scan_backend(CARD) == "torch"
    assert "no answer" in caplog.text


def test_a_damaged_record_or_no_place_for_one_means_checking_again(fake_card, monkeypatch, tmp_path):
    checks = fake_card(answering(verdict.AGREES))
    in_a_new_process()
    (record,) = tmp_path.glob("cache/*/*.txt")
    record.write_bytes(b"The ker\xff")
    assert (in_a_new_process(), checks()) == ("triton", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(record))
    assert (in_a_new_process(), checks()) == ("triton", 3)


def test_the_real_check_passes_the_real_kernels_in_the_interpreter(fake_card, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    checks = fake_card(
        "from ops.scan_checks import mend_interpreter; mend_interpreter()\n"
        "from nnunet_mamba.ops import examples; examples.CHECKED_ON_A_CARD[:] = [(1, (2, 2), 16, 8)]"
    )
    assert (verdict.card_fault(CPU), checks()) == (None, 1)


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_the_real_check_catches_one_wrong_gradient(monkeypatch, capsys, factor):
    def backward(*arguments):
        gradients = torch_scan.backward(*arguments)
        return gradients._replace(modulation=gradients.modulation * factor)

    faulty = SimpleNamespace(forward=torch_scan.forward, backward=backward)
    monkeypatch.setitem(sys.modules, "nnunet_mamba.ops.triton_scan", faulty)
    monkeypatch.setattr(examples, "CHECKED_ON_A_CARD", [(1, (2, 2), 16, 8)])
    monkeypatch.setattr(sys, "argv", ["self_check", "cpu"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv(backends.VARIABLE, "")  # the check sets it, and this restores it afterwards
    runpy.run_module("nnunet_mamba.ops.self_check", run_name="__main__")
    assert capsys.readouterr().out.startswith(verdict.DISAGREES)
