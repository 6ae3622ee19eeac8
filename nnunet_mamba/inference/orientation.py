"""Turns a scan's array so that it lies as the training scans did. Voxels are only reordered, never interpolated.

An orientation is a DICOM code such as "LPS": where the stored x, y and z axes point. Arrays are indexed (z, y, x).
"""

import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_POINTING = dict(zip("LPSRAI", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
_THICK = 3  # nnU-Net's own threshold for a slice thickness, relative to the finest spacing
_OBLIQUE = np.cos(np.radians(25))


@dataclass(frozen=True)
class Reorientation:
    """Axis `i` of the turned array is stored axis `axes[i]`, reversed if `flips[i]`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def view(self, array: np.ndarray) -> np.ndarray:
        """Turn (channels, z, y, x). Writing to the result fills `array` in its stored order."""
        turned = array.transpose(0, *(axis + 1 for axis in self.axes))
        return np.flip(turned, tuple(axis + 1 for axis in range(3) if self.flips[axis]))

    def reorder(self, per_axis: Sequence[float]) -> list[float]:
        return [per_axis[axis] for axis in self.axes]


def axis_directions(properties: dict) -> np.ndarray | None:
    """Rows: where each array axis points, in LPS space. None unless nnU-Net's reader gave a 3D geometry."""
    if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        columns = np.reshape(direction, (3, 3))
    elif affines := properties.get("nibabel_stuff"):
        columns = np.diag([-1, -1, 1]) @ affines.get("reoriented_affine", affines["original_affine"])[:3, :3]
    else:
        return None
    return (columns / np.linalg.norm(columns, axis=0)).T[::-1]


def orientation_code(properties: dict) -> str | None:
    if (directions := axis_directions(properties)) is None:
        return None
    match = _closest(directions)
    return "".join(("RAI" if flip else "LPS")[axis] for axis, flip in zip(match.axes, match.flips, strict=True))[::-1]


def shared_orientation(preprocessed_folder: Path, cases: list[str]) -> str | None:
    """The orientation of these cases, if they all have the same. The folder holds each case's `.pkl` file."""
    codes = {orientation_code(pickle.loads((preprocessed_folder / f"{case}.pkl").read_bytes())) for case in cases}
    return codes.pop() if len(codes) == 1 else None


def reorientation(properties: dict, plans: dict) -> Reorientation:
    """From a scan, as its reader describes it, to the orientation that the plans record."""
    reader_reorients = plans["image_reader_writer"].endswith("WithReorient")  # then only images in memory need it
    code = "RAS" if reader_reorients else plans.get("nnunet_mamba", {}).get("orientation")
    if code is None or (directions := axis_directions(properties)) is None or code == orientation_code(properties):
        return Reorientation()
    cosines = np.array([_POINTING[letter] for letter in code[::-1]]) @ directions.T
    trained = _thick_axis(np.take(plans["original_median_spacing_after_transp"], plans["transpose_backward"]))
    stored = _thick_axis(properties["spacing"])
    # The nearest patient axis says little about oblique thick slices, such as cardiac ones: they stay slices.
    if (
        not reader_reorients
        and trained is not None
        and stored is not None
        and np.abs(directions[stored]).max() < _OBLIQUE
    ):
        return _closest(cosines, pinned=(trained, stored))
    return _closest(cosines)


def _thick_axis(spacing: Sequence[float] | np.ndarray) -> int | None:
    return int(np.argmax(spacing)) if max(spacing) > _THICK * np.median(spacing) else None


def _closest(cosines: np.ndarray, pinned: tuple[int, int] | None = None) -> Reorientation:
    """Give each row the column most nearly parallel to it, without mirroring the anatomy."""
    orders = [axes for axes in itertools.permutations(range(3)) if pinned is None or axes[pinned[0]] == pinned[1]]
    axes = max(orders, key=lambda order: np.abs(cosines[range(3), order]).sum())
    matched = cosines[:, axes]
    flips = matched.diagonal() < 0
    if np.linalg.det(matched * np.where(flips, -1, 1)) < 0:
        flips[np.abs(matched.diagonal()).argmin()] ^= True
    return Reorientation(axes, tuple(flips.tolist()))
