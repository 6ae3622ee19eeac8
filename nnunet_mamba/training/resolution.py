"""From the user's plans to the plans of one run."""

import math
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mamba.errors import UserError
from nnunet_mamba.planning.fitting import fit
from nnunet_mamba.planning.memory import GB, trace_step
from nnunet_mamba.precision import autocast_dtype
from nnunet_mamba.resources import available_memory
from nnunet_mamba.settings import Network, Settings
from nnunet_mamba.settings.mirroring import left_right_pairs

_GENEROUS_BYTES_PER_VOXEL = 20_000  # several times what either network needs at the paper's size
_RESIDENT = 1.3  # on a CPU, the heap holds gaps and oneDNN's scratch space beside the tensors


def wanted_settings(network: Network, chosen: dict[str, Any], dataset_json: dict, source: Path) -> Settings:
    try:
        settings = Settings.resolve(network, chosen)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    if settings.mirroring == "auto":
        # Any flip will do harm: with nnU-Net's half-turn rotations, a front-back flip is a left-right one too.
        return settings.model_copy(
            update={"mirroring": "never" if left_right_pairs(dataset_json["labels"]) else "always"}
        )
    return settings


def training_dtype(settings: Settings, device: torch.device) -> torch.dtype | None:
    dtypes = {"auto": autocast_dtype(device), "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
    return dtypes[settings.precision]


def fitted_settings(
    settings: Settings, plans: dict, name: str, dataset_json: dict, device: torch.device, ranks: int
) -> Settings:
    """With a patch and a batch. On a CPU they must fit the free memory, or the system would kill us without a word."""
    plans_manager = PlansManager(plans)
    manager = plans_manager.get_configuration(name)
    free = available_memory() if device.type == "cpu" else math.inf
    voxels = (settings.batch_size or 0) * math.prod(settings.patch_size or [0])
    if voxels and 3 * GB + _GENEROUS_BYTES_PER_VOXEL * voxels < free:
        return settings  # nothing to decide, and tracing takes seconds
    memory = trace_step(
        settings,
        manager.configuration,
        determine_num_input_channels(plans_manager, manager, dataset_json),
        plans_manager.get_label_manager(dataset_json).num_segmentation_heads,
        sixteen_bit=training_dtype(settings, device) is not None,
    )
    settings = fit(settings, manager.configuration, memory, ranks)
    assert settings.batch_size and settings.patch_size
    if (needed := _RESIDENT * memory.peak(math.ceil(settings.batch_size / ranks), settings.patch_size)) > free:
        raise UserError(too_little_memory(settings, f"about {needed / GB:.1f} GB, and {free / GB:.1f} GB are free"))
    return settings


def too_little_memory(settings: Settings, amount: str) -> str:
    return (
        f"A step with batch_size {settings.batch_size} and patch_size {list(settings.patch_size or ())} needs "
        f"{amount}. In the plans' settings, lower memory_gb (now {settings.memory_gb:g}), or those two if set."
    )
