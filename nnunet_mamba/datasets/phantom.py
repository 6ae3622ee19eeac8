"""A synthetic dataset for trying the tools: drawn shapes, loosely like a heart in short-axis MRI."""

from functools import partial

import numpy as np
from scipy import ndimage

from nnunet_mamba.datasets.dataset import Case, Dataset, Scan


def phantom_dataset(cases: int = 20, shape: tuple[int, int, int] = (6, 64, 64)) -> Dataset:
    names = [f"phantom_{index:03d}" for index in range(cases)]
    return Dataset(
        name="SyntheticPhantom",
        channel="synthetic",
        organs=["crescent", "ring", "core"],
        cases=[Case(name, name, partial(draw_phantom, seed, shape)) for seed, name in enumerate(names)],
        description="Synthetic phantom: shapes and noise drawn by a program. It shows no patient and no anatomy.",
    )


def draw_phantom(seed: int, shape: tuple[int, int, int]) -> Scan:
    """A bright core in a dark ring, beside a crescent that is as bright: only its shape and place tell it apart."""
    random = np.random.default_rng(seed)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    y, x = y - random.uniform(-0.2, 0.2), x - random.uniform(-0.2, 0.2)
    radius, angle = random.uniform(0.3, 0.4) * (1 - 0.15 * z), random.uniform(0, 2 * np.pi)
    labels = np.zeros(shape, np.uint8)
    labels[np.hypot(y - radius * np.sin(angle), x - radius * np.cos(angle)) < 0.95 * radius] = 1
    labels[np.hypot(y, x) < radius] = 2
    labels[np.hypot(y, x) < random.uniform(0.5, 0.65) * radius] = 3
    tissue = ndimage.gaussian_filter(random.normal(size=shape), (0, 4, 4))
    image = np.where(labels, np.array([0, 200, 50, 200])[labels], 110 + 25 * tissue / tissue.std())
    image = ndimage.gaussian_filter(image, (0, 0.7, 0.7)) + random.normal(0, 15, shape)
    return Scan(image.astype(np.float32), labels, spacing=(1.5, 1.5, 8.0))
