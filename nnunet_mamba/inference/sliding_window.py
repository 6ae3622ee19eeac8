"""nnU-Net's Gaussian-weighted sliding window, holding only the slices that a tile may still touch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional

from nnunet_mamba.inference.ensemble import Ensemble
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.preprocessing import Preprocessed


def _axis_windows(size: int, patch: int, step: float) -> list[tuple[slice, Tensor]]:
    """Each tile's extent along an axis, and its weights there.

    The Gaussian and the grid of tiles are both separable, so weights that sum to 1 along each axis sum to 1 overall.
    """
    if size <= patch:
        return [(slice(0, size), torch.ones(size))]
    starts = range(size) if patch == 1 else compute_steps_for_sliding_window((size,), (patch,), step)[0]
    extents = [slice(start, start + patch) for start in starts]
    gaussian = torch.exp(-0.5 * ((torch.arange(patch) - patch // 2) / (patch / 8)) ** 2)
    total = torch.zeros(size)
    for extent in extents:
        total[extent] += gaussian
    return [(extent, gaussian / total[extent]) for extent in extents]


def predict_slices(
    scan: Preprocessed, model: Model, ensemble: Ensemble, step: float, store: torch.device
) -> Iterator[Tensor]:
    """Yield the logits (classes, y, x) of each slice in turn. Overlapping tiles are summed on the device `store`."""
    shape = scan.data.shape[1:]
    is_2d = len(model.configuration.patch_size) == 2
    patch = [1] * is_2d + model.configuration.patch_size
    axes = [
        [(extent, weights.to(store)) for extent, weights in _axis_windows(size, length, step)]
        for size, length in zip(shape, patch, strict=True)
    ]
    windows = list(product(*axes))
    # A scan that is smaller than the patch lies in its middle.
    spare = [max(length - size, 0) for size, length in zip(shape, patch, strict=True)]
    padding = [side for extra in spare[::-1] for side in (extra // 2, extra - extra // 2)]
    inside = [slice(extra // 2, extra // 2 + size) for extra, size in zip(spare, shape, strict=True)]
    tiles = (
        functional.pad(_cut(scan, [extent for extent, _ in window], model, ensemble.device), padding)
        for window in windows
    )
    # The tiles' ends divide the z axis into slabs, each wholly inside or outside any tile.
    slab_ends = dict(pairwise(sorted({end for extent, _ in axes[0] for end in (extent.start, extent.stop)})))
    slabs: dict[int, Tensor] = {}
    for number, logits in ensemble.predict(tile[:, 0] if is_2d else tile for tile in tiles):
        (z, z_weights), (y, y_weights), (x, x_weights) = windows[number]
        for start in [start for start in slabs if start < z.start]:
            yield from slabs.pop(start).unbind(1)
        logits = (logits[:, None] if is_2d else logits)[:, *inside].to(store)
        weights = z_weights[:, None, None] * y_weights[:, None] * x_weights
        start = z.start
        while start < z.stop:
            part = slice(start - z.start, slab_ends[start] - z.start)
            if start not in slabs:  # classes last, as the networks give them
                slabs[start] = logits.new_zeros(part.stop - part.start, *shape[1:], len(logits)).movedim(-1, 0)
            slabs[start][:, :, y, x].addcmul_(logits[:, part], weights[part])
            start = slab_ends[start]
    for start in list(slabs):
        yield from slabs.pop(start).unbind(1)


def _cut(scan: Preprocessed, extents: Sequence[slice], model: Model, device: torch.device) -> Tensor:
    tile = torch.from_numpy(np.array(scan.data[:, *extents], np.float32)).to(device)
    if scan.previous_stage is None:
        return tile
    mask = torch.from_numpy(np.array(scan.previous_stage[*extents], np.int32)).to(device)
    return torch.cat([tile, *((mask == int(label))[None] for label in model.labels.foreground_labels)])
