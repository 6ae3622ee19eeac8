"""Which back end runs on a device. Each is a module with `forward` and `backward`, imported on first use."""

import importlib
import logging
import os
from functools import cache
from types import ModuleType

import torch

from nnunet_mamba.errors import UserError
from nnunet_mamba.ops.verdict import card_fault

VARIABLE = "NNUNET_MAMBA_SCAN"
_KERNELS = {"cpu": "numba", "cuda": "triton"}


def scan_backend(device: torch.device) -> str:
    """The back end that will run: "numba", "triton" or "torch". On an untried card, this checks the kernels first."""
    forced = os.environ.get(VARIABLE)
    if not forced:
        return _default(device)
    usable = {"torch", _KERNELS.get(device.type, "torch")}
    if os.environ.get("TRITON_INTERPRET") == "1":
        usable.add("triton")
    if forced not in usable:
        choices = " or ".join(sorted(usable))
        raise UserError(f"{VARIABLE}={forced} cannot run on {device.type}. Unset it, or set it to {choices}.")
    if fault := _import_fault(forced):
        raise UserError(f"{VARIABLE}={forced} asks for kernels, but {fault}. Unset it to use the torch version.")
    return forced


def load_backend(name: str) -> ModuleType:
    return importlib.import_module(f"nnunet_mamba.ops.{name}_scan")


def _import_fault(name: str) -> str | None:
    try:
        load_backend(name)
    except Exception as error:  # a library that does not match its neighbours fails in many ways
        return f"they cannot be imported ({error})"
    return None


@cache
def _default(device: torch.device) -> str:
    name = _KERNELS.get(device.type, "torch")
    fault = _import_fault(name)
    if fault is None and name == "triton":
        fault = card_fault(device)
    if fault is None:
        return name
    logging.getLogger(__name__).warning("The scan uses its slower torch version, not the %s kernels: %s", name, fault)
    return "torch"
