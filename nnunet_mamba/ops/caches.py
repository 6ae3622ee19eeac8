"""Where compiled kernels and verdicts are kept, and what tells a stale one."""

import hashlib
import os
from pathlib import Path


def source_digest(*patterns: str) -> str:
    files = sorted(file for pattern in patterns for file in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def cache_folder() -> Path:
    """Not inside the package, where files would outlast `pip uninstall`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnunet-mamba"
