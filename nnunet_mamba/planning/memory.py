"""The peak memory of a training step, traced on tensors that hold no data, so that no GPU is needed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.settings import Settings, build_network

GB = 2**30
_TRANSIENT = 1.1  # the backward pass holds a few gradients beside everything that was saved for it


@dataclass(frozen=True)
class StepMemory:
    """Bytes. `fixed` does not grow with the batch; `gradients` arrive only as the saved activations are freed."""

    fixed: int
    gradients: int
    per_voxel: float

    def peak(self, batch_size: int, patch_size: tuple[int, ...]) -> int:
        return round(self.fixed + max(self.gradients, self.per_voxel * batch_size * math.prod(patch_size)))

    def voxels_within(self, budget: float) -> float:
        return (budget - self.fixed) / self.per_voxel if budget > self.fixed + self.gradients else 0


def trace_step(
    settings: Settings, configuration: dict, in_channels: int, num_classes: int, *, sixteen_bit: bool = True
) -> StepMemory:
    """Count what autograd saves at two batch sizes, which separates the fixed part from the part per sample."""
    patch_size = settings.patch_size or configuration["patch_size"]
    with FakeTensorMode(), torch.enable_grad():
        network = build_network(settings, configuration, in_channels, num_classes, deep_supervision=True)
        weights = {parameter.untyped_storage(): parameter.numel() * 4 for parameter in network.parameters()}

        def saved_bytes(batch_size: int) -> int:
            saved = set()

            def record(tensor: Tensor) -> None:
                saved.add(tensor.untyped_storage())

            image = torch.empty(batch_size, in_channels, *patch_size)
            target = torch.empty(batch_size, 1, *patch_size, dtype=torch.int16)
            with (
                torch.autograd.graph.saved_tensors_hooks(record, lambda _: image),
                torch.autocast("cpu", torch.bfloat16, enabled=sixteen_bit),
            ):
                logits, foreground = network(image, with_foreground=True)
                DeepSupervision(SegmentationLoss())(logits, target, foreground)
            return sum(storage.nbytes() for storage in saved - weights.keys())

        two, three = saved_bytes(2), saved_bytes(3)
    size, per_sample = sum(weights.values()), three - two
    copies = {"sgd": 2, "adamw": 3}[settings.optimizer]  # the weights and the optimiser's moments
    return StepMemory(copies * size + two - 2 * per_sample, size, _TRANSIENT * per_sample / math.prod(patch_size))
