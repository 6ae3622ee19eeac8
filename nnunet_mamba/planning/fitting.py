"""The patch and the batch that fit a memory budget."""

import math
from collections.abc import Callable

import numpy as np

from nnunet_mamba.errors import UserError
from nnunet_mamba.planning.memory import GB, StepMemory, total_stride
from nnunet_mamba.settings import Settings

# The rest of the budget is for what tensors do not count: the CUDA context, workspaces and the allocator's slack.
TENSOR_SHARE = 0.85
_SMALLEST_BATCH = 2


def fit(settings: Settings, configuration: dict, memory: StepMemory, ranks: int = 1) -> Settings:
    """The plan's patch, and the largest batch up to the plan's that `memory_gb` holds on each of `ranks` devices.

    The patch shrinks only if the smallest batch does not fit. A size that the user chose stays as it is.
    """
    budget = TENSOR_SHARE * settings.memory_gb * GB
    smallest = math.ceil((settings.batch_size or min(_SMALLEST_BATCH, configuration["batch_size"])) / ranks)
    patch_size = settings.patch_size or _shrink(configuration, lambda p: memory.samples_within(budget, p) >= smallest)
    fitting = int(memory.samples_within(budget, patch_size))
    if fitting < (1 if settings.patch_size else smallest) and not (settings.batch_size and settings.patch_size):
        needed = memory.peak(1 if settings.patch_size else smallest, patch_size) / TENSOR_SHARE / GB
        raise UserError(
            f"memory_gb is {settings.memory_gb:g}, but this network needs {needed:.2f} GB even with a patch of "
            f'{list(patch_size)}. Raise memory_gb, or set size to "small".'
        )
    batch_size = settings.batch_size or max(min(fitting * ranks, configuration["batch_size"]), ranks)
    return settings.model_copy(update={"patch_size": patch_size, "batch_size": batch_size})


def _shrink(configuration: dict, fits: Callable[[list[int]], bool]) -> tuple[int, ...]:
    """Shorten the axis that is longest in millimetres, in steps that keep it divisible by the network's strides."""
    patch = np.array(configuration["patch_size"])
    step = total_stride(configuration)
    while not fits(patch.tolist()) and (reducible := patch >= 3 * step).any():
        axis = np.argmax(patch * np.array(configuration["spacing"]) * reducible)
        patch[axis] -= step[axis]
    return tuple(patch.tolist())
