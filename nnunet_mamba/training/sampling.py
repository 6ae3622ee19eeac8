"""Adapts nnU-Net's data loaders to the settings."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_mamba.settings import Settings


class _Augmentation(NamedTuple):
    """How it differs from nnU-Net's."""

    dropped: tuple[type, ...]
    degrees: float
    rotated_share: float
    scaled_share: float


_SMOOTHING = (GaussianBlurTransform, SimulateLowResolutionTransform)
_AUGMENTATIONS = {
    "moderate": _Augmentation(_SMOOTHING, 35, 0.6, 0.6),
    # Flips, rotation (as in TransUNet), noise and contrast are left.
    "paper": _Augmentation((*_SMOOTHING, MultiplicativeBrightnessTransform, GammaTransform), 20, 0.5, 0),
}


def slice_counts(dataset: Any) -> np.ndarray:
    return np.array([dataset.load_case(case)[0].shape[1] for case in dataset.identifiers])


def adapt_loader(loader: nnUNetDataLoader, settings: Settings) -> None:
    if settings.sampling == "slices":
        counts = slice_counts(loader._data)
        loader.sampling_probabilities = counts / counts.sum()
    if settings.placement == "tiles":
        loader.get_bbox = partial(_place_like_a_tile, loader)
    own = _AUGMENTATIONS.get(settings.augmentation)
    for step in list(loader.transforms.transforms):
        transform = getattr(step, "transform", step)  # what a RandomTransform applies
        if isinstance(transform, GaussianBlurTransform):
            transform.benchmark = False  # it would choose its algorithm by timing, which changes the bits
        if own and isinstance(transform, own.dropped):
            loader.transforms.transforms.remove(step)
        if own and isinstance(transform, SpatialTransform):
            transform.rotation = (-math.radians(own.degrees), math.radians(own.degrees))
            transform.p_rotation, transform.p_scaling = own.rotated_share, own.scaled_share
            transform.scaling = (0.8, 1.25)


def _place_like_a_tile(
    loader: nnUNetDataLoader, shape: tuple[int, ...], force_fg: bool, locations: dict
) -> tuple[list[int], list[int]]:
    """nnU-Net's patches seldom reach a scan's edge, and have organs in their very middle. A sliding window's do not.

    Returns the corners of the box to load, which has a margin for rotating. A 2D patch is one slice thick.
    """
    size, patch, loaded = np.array(shape), np.array(loader.final_patch_size), np.array(loader.patch_size)
    if force_fg or loader.has_ignore:
        centre = nnUNetDataLoader.get_bbox(loader, shape, force_fg, locations)[0] + loaded // 2
        reach = np.maximum(patch // 4, not loader.has_ignore)  # the next slice may have no annotation
        centre += np.random.randint(-reach, reach + 1)
    else:
        centre = np.random.randint(size)
    start = np.where(size < patch, (size - patch) // 2, np.clip(centre - patch // 2, 0, size - patch))
    start -= loaded // 2 - patch // 2
    return start.tolist(), (start + loaded).tolist()
