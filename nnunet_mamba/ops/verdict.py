"""Whether the Triton kernels can be trusted on a card: found once, in a subprocess, and remembered.

An illegal memory access spoils a process's CUDA context, so no fallback could follow a check in this process.
"""

import hashlib
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

import torch
from filelock import FileLock

from nnunet_mamba.ops.caches import cache_folder, source_digest

AGREES = "The kernels agree with the torch version."
DISAGREES = "they disagree with the torch version"
TIMEOUT_SECONDS = 300


def card_fault(device: torch.device) -> str | None:
    """Why the kernels must not run on this card, or None."""
    folder = cache_folder()
    record = folder / f"scan-{_fingerprint(device)}.txt"
    with ExitStack() as stack:
        verdict = ""
        with suppress(OSError):  # nothing remembered yet, or nowhere to remember it
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(record.with_suffix(".lock"), timeout=TIMEOUT_SECONDS))  # DDP's ranks wait
            verdict = record.read_text(errors="replace")
        if not _conclusive(verdict):
            verdict = _run_check(device)
            if not _conclusive(verdict):  # a full card or a missing compiler may be mended by the next run
                return f"their check failed ({verdict})"
            with suppress(OSError):
                record.write_text(verdict)
    return None if verdict == AGREES else f"{verdict}. Delete {record} to check again."


def _conclusive(verdict: str) -> bool:
    return verdict == AGREES or verdict.startswith(DISAGREES)


def _fingerprint(device: torch.device) -> str:
    import triton

    versions = f"{torch.cuda.get_device_name(device)} {torch.__version__} {triton.__version__}"
    return hashlib.sha256(f"{versions} {source_digest('*.py')}".encode()).hexdigest()[:16]


def _run_check(device: torch.device) -> str:
    """The check's verdict, or the last words of its failure."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    command = [sys.executable, "-P", "-m", "nnunet_mamba.ops.self_check", str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        run = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {TIMEOUT_SECONDS} s"
    lines = (run.stderr if run.returncode else run.stdout).strip().splitlines()
    if run.returncode:
        lines = [line for line in lines if "Error" in line] or [f"exit status {run.returncode}"]
    return lines[-1] if lines else "no output"
