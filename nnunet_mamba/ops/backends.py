"""Which back end runs on a device."""

import importlib
from types import ModuleType

import torch


def scan_backend(device: torch.device) -> str:
    return "torch"


def load_backend(device: torch.device) -> ModuleType:
    return importlib.import_module(f"nnunet_mamba.ops.{scan_backend(device)}_scan")
