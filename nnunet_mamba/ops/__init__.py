"""The selective scan, in plain PyTorch terms. Its kernels load on first use."""

from nnunet_mamba.ops.backends import scan_backend
from nnunet_mamba.ops.scan import grid_scan, selective_scan

__all__ = ["grid_scan", "scan_backend", "selective_scan"]
