"""Writes checkpoints that survive a kill and load anywhere."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.atomic import atomic_path

_LONGEST_GAP = 600  # seconds
_OVERHEAD = 0.02


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """With CPU tensors, since `-pretrained_weights` loads without a map_location."""
    checkpoint = tree_map_only(torch.Tensor, torch.Tensor.cpu, checkpoint)
    if not all(weight.isfinite().all() for weight in checkpoint["network_weights"].values()):
        raise UserError(f"The weights are no longer finite, so {path} was left as it was. Lower learning_rate.")
    try:
        with atomic_path(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch wraps the OSError of a failed write
        raise UserError(
            f"{path} could not be written ({error.__context__ or error}). Earlier checkpoints are intact: make room "
            "on that disk and resume with --c."
        ) from error


class SaveTimer:
    """A checkpoint is due whenever it costs next to nothing, and before ten minutes pass without one."""

    def __init__(self) -> None:
        self.saved_at = time.monotonic()
        self.cost = 0.0

    def due(self, epoch_seconds: float) -> bool:
        elapsed = time.monotonic() - self.saved_at
        return self.cost <= _OVERHEAD * elapsed or elapsed + 1.5 * epoch_seconds >= _LONGEST_GAP

    def __enter__(self) -> None:
        self.saved_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.cost = time.monotonic() - self.saved_at
