"""Voxel counts and exact distances between the surfaces of two label maps.

A surface voxel has a face neighbour with another label or outside the image, as in MedPy. Most surface voxels of a
prediction lie within a few voxels of the reference's, so the nearest offsets are tried first, for all voxels at
once. Only the voxels that remain go to a KD-tree.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

_REACH = 9  # how far offsets are tried, in units of the finest spacing
_ROUNDS = (0, 1, 5, 13, 29, *range(64, 513, 64))  # which offsets are tried together; the first ones settle the most


class MaskPair:
    """Two label maps of one shape and unsigned type, cropped to the box that holds their labels."""

    def __init__(self, reference: np.ndarray, prediction: np.ndarray, spacing: tuple[float, ...]) -> None:
        self.spacing = spacing
        offsets, self._lengths = _nearest_offsets(spacing)
        # The margin keeps every neighbour and offset inside the arrays, so that flat indices serve.
        margins = [(margin, margin) for margin in offsets.max(axis=0, initial=1)]
        self.reference, self.prediction = (
            np.ascontiguousarray(np.pad(labels, margins)) for labels in crop_together(reference, prediction)
        )
        self._steps = offsets @ _strides(self.reference)
        self._surfaces = _Surface(self.reference), _Surface(self.prediction)

    def counts(self) -> tuple[Counter[int], Counter[int], Counter[int]]:
        """Voxels of each label but 0: in the reference, in the prediction, and in both."""
        counts: tuple[Counter[int], Counter[int], Counter[int]] = Counter(), Counter(), Counter()
        for part in _chunks(0, self.reference.size):
            reference, prediction = self.reference.ravel()[part], self.prediction.ravel()[part]
            labelled = reference != 0
            chosen = reference[labelled], prediction[prediction != 0], reference[labelled & (reference == prediction)]
            for counter, labels in zip(counts, chosen, strict=True):
                found = np.bincount(labels)
                counter.update({int(label): int(found[label]) for label in np.flatnonzero(found)})
        return counts

    def region(self, labels: tuple[int, ...]) -> "MaskPair":
        """The same pair with `labels` joined as label 1, and nothing else."""
        reference, prediction = (
            np.isin(whole, labels, kind="sort").view(np.uint8) for whole in (self.reference, self.prediction)
        )
        return MaskPair(reference, prediction, self.spacing)

    def distances(self, label: int) -> np.ndarray:
        """From each surface voxel of a label that both maps have to the other map's nearest, pooled, in no order."""
        first, second = self._surfaces
        return np.concatenate([*self._directed(first, second, label), *self._directed(second, first, label)])

    def _directed(self, source: "_Surface", target: "_Surface", label: int) -> Iterator[np.ndarray]:
        indices, tree = source.indices(label), None
        for part in _chunks(0, indices.size, size=2**13):
            waiting = indices[part].astype(np.intp)
            for first, last in pairwise(_ROUNDS):
                if not waiting.size or first >= self._steps.size:
                    break
                hits = target.labels.take(waiting + self._steps[first:last, None]) == label
                # The first hit, counted from the end: several times faster than argmax down the columns.
                back = (hits.view(np.uint8) * np.arange(len(hits), 0, -1, dtype=np.uint8)[:, None]).max(axis=0)
                yield self._lengths[first:last][::-1].take(back.compress(back != 0) - 1)
                waiting = waiting.compress(back == 0)
            if waiting.size:
                # Balanced and compacted trees take longer to build, and to search from far away.
                tree = tree or KDTree(self._points(target.indices(label)), 48, compact_nodes=False, balanced_tree=False)
                yield tree.query(self._points(waiting))[0]

    def _points(self, indices: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(indices, self.reference.shape)) * self.spacing


class _Surface:
    """The surface voxels of every label of a map with an empty margin."""

    def __init__(self, padded: np.ndarray) -> None:
        flat, strides = padded.ravel(), _strides(padded)
        self.labels = np.zeros(flat.size, flat.dtype)
        found = [np.empty(0, np.min_scalar_type(flat.size))]
        for part in _chunks(strides[0], flat.size - strides[0]):
            at_edge = np.zeros(part.stop - part.start, bool)
            for step in (*strides, *-strides):
                at_edge |= flat[part] != flat[part.start + step : part.stop + step]
            np.multiply(flat[part], at_edge.view(np.uint8), out=self.labels[part])
            found.append((np.flatnonzero(self.labels[part] != 0) + part.start).astype(found[0].dtype))
        self._indices = np.concatenate(found)
        self._owners = self.labels[self._indices]

    def indices(self, label: int) -> np.ndarray:
        return self._indices[self._owners == label]


def crop_together(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the smallest box that holds every label of both maps; one voxel if there is none."""
    projections = [first, second]
    box = []
    for _ in range(first.ndim):
        used = np.flatnonzero(sum(each.max(axis=tuple(range(1, each.ndim))) != 0 for each in projections))
        box.append(slice(used[0], used[-1] + 1) if used.size else slice(1))
        projections = [each[box[-1]].max(axis=0) for each in projections]
    return first[*box], second[*box]


def _nearest_offsets(spacing: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The offsets within reach and their lengths, the shortest first."""
    reach = _REACH * min(spacing)
    radii = (reach / np.array(spacing)).round().astype(int)
    offsets = np.indices(2 * radii + 1).reshape(len(spacing), -1).T - radii
    lengths = np.linalg.norm(offsets * spacing, axis=1)
    order = np.argsort(lengths)[: min(np.count_nonzero(lengths <= reach), _ROUNDS[-1])]
    return offsets[order], lengths[order]


def _strides(array: np.ndarray) -> np.ndarray:
    return np.array(array.strides) // array.itemsize


def _chunks(start: int, stop: int, size: int = 2**18) -> Iterator[slice]:
    """Working in pieces keeps temporary arrays in the cache, whatever the image's size."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
