"""Checking, renumbering and counting label values."""

from collections.abc import Sequence

import numpy as np

from nnunet_mamba.errors import UserError


def checked_labels(values: np.ndarray, highest: int, origin: object) -> np.ndarray:
    """As uint8, if all are whole numbers from 0 to `highest`."""
    if values.min() >= 0 and values.max() <= highest:
        labels = values.astype(np.uint8, copy=False)
        if values.dtype.kind != "f" or np.array_equal(labels, values):
            return labels
    unknown = np.setdiff1d(values, np.arange(highest + 1))
    raise UserError(f"{origin} has the unknown label value {unknown[0]:g}. Its labels should be 0 to {highest}.")


def renumbered(labels: np.ndarray, old_values: Sequence[int]) -> np.ndarray:
    """`old_values` become 1, 2, ...; any other becomes background."""
    table = np.zeros(256, np.uint8)
    table[list(old_values)] = range(1, len(old_values) + 1)
    return looked_up(labels, table)


def looked_up(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[labels]` for uint8, without numpy's detour through 64-bit indices."""
    translated = labels.tobytes().translate(table.astype(np.uint8).tobytes().ljust(256, b"\0"))
    return np.frombuffer(translated, np.uint8).reshape(labels.shape)


def counts_by_slice(labels: np.ndarray) -> np.ndarray:
    """(slices, 256) voxels of each value. Background is not counted, which makes this quick."""
    return np.array([np.bincount(plane[plane != 0], minlength=256) for plane in labels])
