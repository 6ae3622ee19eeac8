"""From logits to labels on another grid, slice by slice, so that no volume of logits ever exists."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.stock import SCIPY_RESAMPLER, TORCH_RESAMPLER


class Export:
    """Fills `labels` (z, y, x) and `probabilities` (classes, z, y, x) from slices of logits of another shape."""

    def __init__(
        self,
        model: Model,
        logits_shape: Sequence[int],
        spacings: tuple[Sequence[float], Sequence[float]],
        labels: np.ndarray,
        probabilities: np.ndarray | None = None,
    ) -> None:
        self.manager, self.labels, self.probabilities = model.labels, labels, probabilities
        kind = _SlicewiseResampler if _is_linear(model.configuration.configuration) else _WholeResampler
        self.resampler = kind(model, logits_shape, labels.shape, spacings)

    def add(self, index: int, logits: Tensor) -> None:
        """Give the slices (classes, y, x) in order. Starting again from 0 is allowed."""
        for position, plane in self.resampler.add(index, logits):
            if type(self.manager) is LabelManager and not self.manager.has_regions:
                labels = plane.max(0).indices.short()  # nnU-Net's own would copy all classes to the CPU
            elif type(self.manager) is LabelManager:
                labels = self.manager.convert_logits_to_segmentation(plane)
            else:
                labels = torch.as_tensor(self.manager.convert_logits_to_segmentation(plane[:, None].cpu()))[0]
            self.labels[position] = labels.cpu().numpy()
            if self.probabilities is not None:
                self.probabilities[:, position] = self.manager.apply_inference_nonlin(plane).cpu().numpy()


def _is_linear(configuration: dict) -> bool:
    """Whether the planned resampler blends, on each axis, at most the two nearest voxels."""
    name, options = configuration["resampling_fn_probabilities"], configuration["resampling_fn_probabilities_kwargs"]
    if name == SCIPY_RESAMPLER:
        return options.get("order", 3) <= 1 and options.get("order_z", 0) <= 1
    return name == TORCH_RESAMPLER and not {"mode", "aniso_axis_mode"} & options.keys()


class _WholeResampler:
    """For a resampler of the user's choice, which needs the whole volume."""

    def __init__(self, model: Model, shape: Sequence[int], new_shape: Sequence[int], spacings: tuple) -> None:
        self.resample = lambda logits: model.configuration.resampling_fn_probabilities(logits, new_shape, *spacings)
        self.logits = torch.empty(model.labels.num_segmentation_heads, *shape)

    def add(self, index: int, plane: Tensor) -> Iterator[tuple[int, Tensor]]:
        self.logits[:, index] = plane
        if index == self.logits.shape[1] - 1:
            yield from enumerate(torch.as_tensor(self.resample(self.logits)).unbind(1))


class _SlicewiseResampler:
    def __init__(self, model: Model, shape: Sequence[int], new_shape: Sequence[int], spacings: tuple) -> None:
        resample = model.configuration.resampling_fn_probabilities
        if model.configuration.configuration["resampling_fn_probabilities"] == TORCH_RESAMPLER:
            resample = partial(resample, num_threads=torch.get_num_threads())
        # Resampling a ramp tells where the planned resampler puts each new voxel: its choice of the thick axis, and
        # its rounding between two equally near slices, are then ours too.
        positions = []
        for axis, sizes in enumerate(zip(shape, new_shape, strict=True)):
            line, new_line = ([size if other == axis else 1 for other in range(3)] for size in sizes)
            ramp = np.arange(sizes[0], dtype=np.float32).reshape(1, *line)
            positions.append(torch.as_tensor(resample(ramp, new_line, *spacings)).flatten().clamp(0, sizes[0] - 1))
        self.in_plane = {axis: positions[axis] for axis in (1, 2) if shape[axis] != new_shape[axis]}
        self.completed_by: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for new_index, position in enumerate(positions[0].tolist()):
            index = int(np.ceil(position))
            self.completed_by[index].append((new_index, index - position))
        self.previous = torch.empty(0)

    def add(self, index: int, plane: Tensor) -> Iterator[tuple[int, Tensor]]:
        plane = plane.movedim(0, -1)
        for new_index, share_of_previous in self.completed_by[index]:
            blended = plane.lerp(self.previous, share_of_previous) if share_of_previous else plane
            for axis, positions in self.in_plane.items():
                blended = _interpolate(blended, axis - 1, positions.to(plane.device))
            yield new_index, blended.movedim(-1, 0)
        self.previous = plane.clone()  # a view would keep its whole slab alive


def _interpolate(plane: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Along an axis of (y, x, classes)."""
    below, above = (plane.index_select(axis, index.long()) for index in (positions.floor(), positions.ceil()))
    return below.lerp_(above, positions.frac().view(-1, *[1] * (2 - axis)))
