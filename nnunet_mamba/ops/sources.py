"""A digest of the kernels' source, so that nothing remembered about them outlives a change."""

import hashlib
from pathlib import Path


def source_digest(*patterns: str) -> str:
    files = sorted(file for pattern in patterns for file in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
