"""Reads nnU-Net checkpoints without running any code that they may carry."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_mamba.errors import UserError

# nnU-Net's log of losses and Dice scores holds NumPy values. NumPy 1 pickled them under another module name.
_NUMPY_BUILDERS: list[Any] = [np.float32(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
    *_NUMPY_BUILDERS,
    *[(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS],
]


def load_checkpoint(path: Path) -> dict:
    """A checkpoint of any nnU-Net trainer, with its tensors on the CPU."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch ignores the checksums, and would load altered weights
                raise zipfile.BadZipFile("wrong checksum")
        with torch.serialization.safe_globals(_NUMPY_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds objects other than tensors and plain values, which could run code.") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Copy it again, or use another.") from error
    if not isinstance(checkpoint, dict) or not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys():
        raise UserError(f"{path} is not a checkpoint of an nnU-Net trainer.")
    return checkpoint
