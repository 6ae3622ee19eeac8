"""nnU-Net's cubic resampling of images, one axis at a time: the same values, without a float64 copy of the volume.

A cubic spline is separable, so 4 taps on each axis replace 16 (or 64) taps on all axes at once.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import ndimage, sparse
from scipy.interpolate import BSpline

_MARGIN = 12  # SciPy's `zoom` repeats the edge this often before it fits the spline


def resample_cubic(data: np.ndarray, shape: Sequence[int], thick_axis: int | None) -> np.ndarray:
    """Resample (channels, z, y, x). Along `thick_axis`, if any, the nearest slice is taken."""
    result = np.empty((len(data), *shape), np.float32)
    for channel, resampled in zip(data, result, strict=True):
        if thick_axis is None:
            _resample_volume(channel, resampled)
        else:
            _resample_slices(np.moveaxis(channel, thick_axis, 0), np.moveaxis(resampled, thick_axis, 0))
    return result


def _resample_slices(volume: np.ndarray, result: np.ndarray) -> None:
    nearest = np.floor(_positions(len(volume), len(result)) + 0.5).astype(int)
    for index in np.unique(nearest):
        plane = volume[index]
        result[nearest == index] = _resample_plane(plane, result.shape[1:]).clip(plane.min(), plane.max())


def _resample_volume(volume: np.ndarray, result: np.ndarray) -> None:
    planes = result if len(volume) == len(result) else np.empty((len(volume), *result.shape[1:]), np.float32)
    for index, plane in enumerate(volume):
        planes[index] = _resample_plane(plane, result.shape[1:])
    if planes is not result:
        for row in range(result.shape[1]):
            result[:, row] = _resample_rows(planes[:, row], len(result))
    result.clip(volume.min(), volume.max(), out=result)


def _resample_plane(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return _resample_rows(_resample_rows(plane.T, shape[1]).T, shape[0])


def _resample_rows(plane: np.ndarray, rows: int) -> np.ndarray:
    if len(plane) == rows:
        return plane
    padded = np.pad(plane, [(_MARGIN, _MARGIN), (0, 0)], "edge")
    return _taps(len(plane), rows) @ ndimage.spline_filter1d(padded, axis=0, output=np.float32, mode="nearest")


@lru_cache(maxsize=16)
def _taps(size: int, new_size: int) -> sparse.csr_array:
    knots = np.arange(-_MARGIN - 2, size + _MARGIN + 2, dtype=float)
    return BSpline.design_matrix(_positions(size, new_size), knots, 3).astype(np.float32)


def _positions(size: int, new_size: int) -> np.ndarray:
    """The centres of the new voxels, in old voxels."""
    return size / new_size * (np.arange(new_size) + 0.5) - 0.5
