"""What this process may use: the machine's cores and memory, less what its affinity or container withholds."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def allowed_cpus() -> int:
    """Cores within the CPU affinity and the container's quota."""
    import joblib

    return int(joblib.cpu_count())


def available_memory() -> int:
    """Bytes that can still be allocated, within the limits of a container or batch job (cgroup v2)."""
    available = int(psutil.virtual_memory().available)
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return available
    own = _CGROUP / membership.read_text().strip().rpartition("::")[2].lstrip("/")
    for group in (own, *own.parents):
        limit = group / "memory.max"
        if limit.exists() and (text := limit.read_text().strip()) != "max":
            # memory.current would count the file cache, which the kernel gives back.
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            available = min(available, int(text) - int(usage["anon"]))
    return available
