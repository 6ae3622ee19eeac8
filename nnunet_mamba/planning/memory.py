"""The peak memory of a training step, traced on tensors that hold no data, so that no GPU is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.settings import Settings, build_network

GB = 2**30
LEVELS = 6  # of a plan, the most that our networks use
_TRANSIENT = 1.1  # the backward pass holds a few gradients beside everything that was saved for it


@dataclass(frozen=True)
class StepMemory:
    """Bytes. `fixed` grows with neither batch nor patch; `gradients` arrive only as the saved activations are freed.

    `shared` is what grows with the patch but serves the whole batch (MEWB's generated weights), counted in samples.
    """

    fixed: int
    gradients: int
    per_voxel: float
    shared: float = 0

    def peak(self, batch_size: int, patch_size: Sequence[int]) -> int:
        activations = self.per_voxel * (batch_size + self.shared) * math.prod(patch_size)
        return round(self.fixed + max(self.gradients, activations))

    def samples_within(self, budget: float, patch_size: Sequence[int]) -> float:
        if budget <= self.fixed + self.gradients:
            return 0
        return max(0, (budget - self.fixed) / self.per_voxel / math.prod(map(int, patch_size)) - self.shared)


def total_stride(configuration: dict) -> np.ndarray:
    return np.prod(configuration["architecture"]["arch_kwargs"]["strides"][:LEVELS], axis=0)


def trace_step(
    settings: Settings, configuration: dict, in_channels: int, num_classes: int, *, sixteen_bit: bool = True
) -> StepMemory:
    """Count what autograd saves at two batch sizes and two patch sizes, which separates the parts.

    The traced patch follows from the strides alone, so that planner and trainer arrive at the same figure.
    """
    stride = total_stride(configuration)
    patch = tuple((stride * (8 if len(stride) == 2 else 4)).tolist())
    traced = settings.model_copy(update={"patch_size": patch})
    with FakeTensorMode(), torch.enable_grad():
        network = build_network(traced, configuration, in_channels, num_classes, deep_supervision=True)
        weights = {parameter.untyped_storage(): parameter.numel() * 4 for parameter in network.parameters()}

        def saved_bytes(batch_size: int, *grid: int) -> int:
            saved = set()

            def record(tensor: Tensor) -> None:
                saved.add(tensor.untyped_storage())

            image = torch.empty(batch_size, in_channels, *grid)
            target = torch.empty(batch_size, 1, *grid, dtype=torch.int16)
            with (
                torch.autograd.graph.saved_tensors_hooks(record, lambda _: image),
                torch.autocast("cpu", torch.bfloat16, enabled=sixteen_bit),
            ):
                logits, foreground = network(image, with_foreground=True)
                DeepSupervision(SegmentationLoss())(logits, target, foreground)
            return sum(storage.nbytes() for storage in saved - weights.keys())

        two, three, doubled = saved_bytes(2, *patch), saved_bytes(3, *patch), saved_bytes(2, 2 * patch[0], *patch[1:])
    size, per_sample = sum(weights.values()), three - two
    shared = max(0, doubled - two - 2 * per_sample)
    copies = {"sgd": 2, "adamw": 3, "muon": 3}[settings.optimizer]  # the weights and the optimiser's moments
    fixed = copies * size + two - 2 * per_sample - shared
    return StepMemory(fixed, size, _TRANSIENT * per_sample / math.prod(patch), shared / per_sample)
