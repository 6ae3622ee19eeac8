"""Adapts nnU-Net's data loaders to the settings."""

import math
from typing import Any

import numpy as np
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_mamba.settings import Settings

# Without these, the hybrid paper's augmentation is left: flips, rotation, noise and contrast.
_NOT_IN_PAPER = (
    GaussianBlurTransform,
    MultiplicativeBrightnessTransform,
    SimulateLowResolutionTransform,
    GammaTransform,
)
_PAPER_ROTATION = math.radians(20)  # as in TransUNet


def slice_counts(dataset: Any) -> np.ndarray:
    return np.array([dataset.load_case(case)[0].shape[1] for case in dataset.identifiers])


def adapt_loader(loader: nnUNetDataLoader, settings: Settings) -> None:
    if settings.sampling == "slices":
        counts = slice_counts(loader._data)
        loader.sampling_probabilities = counts / counts.sum()
    for step in list(loader.transforms.transforms):
        transform = getattr(step, "transform", step)  # what a RandomTransform applies
        if isinstance(transform, GaussianBlurTransform):
            transform.benchmark = False  # it would choose its algorithm by timing, which changes the bits
        if settings.augmentation == "paper" and isinstance(transform, _NOT_IN_PAPER):
            loader.transforms.transforms.remove(step)
        if settings.augmentation == "paper" and isinstance(transform, SpatialTransform):
            transform.p_scaling, transform.p_rotation = 0, 0.5
            transform.rotation = (-_PAPER_ROTATION, _PAPER_ROTATION)
