"""Pictures of label slices, for contact sheets and reports."""

import colorsys

import numpy as np

SOFT_TISSUE_HU = (-160, 240)

# Neighbouring labels are often neighbouring organs, so consecutive colours differ in hue and in lightness.
_PALETTE = bytes.fromhex(
    "e5383b 2f7ff0 f5d020 2db84b b455f0 ff8a1f 25d9e0 ff6fc0 b6ee4a "
    "9c6436 b9b0ff 0f8f86 ffcfa8 a8155f a6f5cf 7f8a14 4a3fc0 a5d8ff"
)
_GOLDEN_RATIO = 0.618034


def label_colour(label: int) -> tuple[int, int, int]:
    """Red, green and blue (0 to 255) of a label from 1 up. It depends on the label alone, so pictures agree."""
    if 3 * label <= len(_PALETTE):
        red, green, blue = _PALETTE[3 * label - 3 : 3 * label]
    else:
        shade = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.45 + 0.25 * (label % 3), 1 - 0.25 * (label % 2))
        red, green, blue = (round(255 * channel) for channel in shade)
    return red, green, blue


def overlay(labels: np.ndarray, image: np.ndarray | None = None, opacity: float = 0.4) -> np.ndarray:
    """A (rows, columns, 3) uint8 picture of a 2D label slice: tinted and outlined on `image`, or solid on black."""
    grey = np.zeros(labels.shape) if image is None else _grey(image)
    picture = np.stack([grey.round().astype(np.uint8)] * 3, axis=-1)
    padded = np.pad(labels, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    outline = np.any([labels != neighbour for neighbour in neighbours], axis=0)
    inside = np.nonzero(labels > 0)
    present = np.unique(labels[inside])
    colours = np.reshape([label_colour(int(label)) for label in present], (-1, 3))[present.searchsorted(labels[inside])]
    weight = np.where(outline[inside] | (image is None), 1, opacity)[:, None]
    picture[inside] = (weight * colours + (1 - weight) * grey[inside][:, None]).round()
    return picture


def _grey(image: np.ndarray) -> np.ndarray:
    """Grey levels from 0 to 255. Percentiles keep a few very bright voxels from darkening the rest."""
    image = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(image, [0.5, 99.5])
    return 255 * np.clip((image - low) / (high - low or 1), 0, 1)
