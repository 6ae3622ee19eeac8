"""What the benchmarks share: a timer, a memory gauge and a description of the hardware. For Linux."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

CPU = torch.device("cpu")


def median_seconds(run: Callable[[], object], device: torch.device = CPU, seconds: float = 1, runs: int = 3) -> float:
    """The median time of a call, after one to warm up, over at least `runs` calls and `seconds`."""

    def once() -> float:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    once()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < runs or time.perf_counter() < end:
        times.append(once())
    return statistics.median(times)


def peak_bytes(run: Callable[[], object], device: torch.device = CPU) -> int:
    """The most memory that a call adds: allocated on a GPU, resident on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_peak()
    run()
    return _resident_peak() - before


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        features = torch.backends.cpu.get_cpu_capability()
        name = f"{model[1] if model else platform.machine()} ({features}), {torch.get_num_threads()} threads"
    return f"{name}; Python {platform.python_version()}, torch {torch.__version__}"
