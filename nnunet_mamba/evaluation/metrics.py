"""The five metrics of one case, from arrays."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation.surfaces import MaskPair
from nnunet_mamba.resources import allowed_cpus

type Label = int | tuple[int, ...]  # one integer, or a region of several

DEFAULT_TOLERANCE = 2.0
MOST_LABELS = 1000
HIGHEST_LABEL = 2**16 - 1


class Metric(NamedTuple):
    title: str
    is_distance: bool
    definition: str


METRICS = {
    "dice": Metric("Dice", False, "twice the overlap, divided by the sum of the two sizes"),
    "iou": Metric("IoU", False, "the overlap, divided by the union"),
    "hd95": Metric("HD95", True, "the 95th percentile of the surface distances of both directions pooled, as in MedPy"),
    "assd": Metric("ASSD", True, "the mean of the pooled surface distances"),
    "nsd": Metric("NSD", False, "the share of the pooled surface distances that lie within the tolerance"),
}


class Score(NamedTuple):
    """One organ in one case. NaN is a metric that does not count; `Score()` is an organ absent from both masks."""

    dice: float = math.nan
    iou: float = math.nan
    hd95: float = math.nan
    assd: float = math.nan
    nsd: float = math.nan
    reference_voxels: int = 0
    predicted_voxels: int = 0


def score_masks(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    labels: Iterable[Label] | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    threads: int | None = None,
    check: Callable[[set[int], set[int]], None] | None = None,
) -> dict[Label, Score]:
    """Score two 2D or 3D label maps. `spacing` follows the arrays' axes; `labels` defaults to all that are present.

    `check` is shown the labels of the reference and of the prediction before any distance is measured.
    """
    reference, prediction = as_labels(reference, "The reference"), as_labels(prediction, "The prediction")
    if reference.shape != prediction.shape:
        raise UserError(f"The prediction has shape {prediction.shape}, the reference {reference.shape}.")
    if len(spacing) != reference.ndim or not all(0 < size < math.inf for size in spacing):
        raise UserError(f"The spacing must be {reference.ndim} positive numbers, not {tuple(spacing)}.")
    if not 0 <= tolerance < math.inf:
        raise UserError(f"The tolerance must be a distance from 0 up, not {tolerance}.")
    pair = MaskPair(reference, prediction, tuple(map(float, spacing)))
    counts = pair.counts()
    if check:
        check(set(counts[0]), set(counts[1]))
    labels = sorted(counts[0] | counts[1]) if labels is None else list(labels)
    if len(labels) > MOST_LABELS:
        raise UserError(f"The masks hold {len(labels):,} labels; the limit is {MOST_LABELS:,}. Is one of them a scan?")
    diagonal = float(np.linalg.norm(np.multiply(reference.shape, spacing)))

    def score(label: Label) -> Score:
        own = pair.region(label) if isinstance(label, tuple) else pair
        number, own_counts = (1, own.counts()) if isinstance(label, tuple) else (label, counts)
        expected, predicted, both = (count[number] for count in own_counts)
        if not expected and not predicted:
            return Score()
        if not expected or not predicted:
            return Score(0.0, 0.0, diagonal, diagonal, 0.0, expected, predicted)
        distances = own.distances(number)
        within = distances <= tolerance * (1 + 1e-6)  # headers hold spacings in single precision
        surface = float(np.percentile(distances, 95)), float(distances.mean()), float(within.mean())
        return Score(*overlap(expected, predicted, both), *surface, expected, predicted)

    with ThreadPoolExecutor(threads or allowed_cpus()) as pool:
        return dict(zip(labels, (map if threads == 1 else pool.map)(score, labels), strict=True))


def overlap(expected: int, predicted: int, both: int) -> tuple[float, float]:
    """Dice and IoU, from voxel counts."""
    return 2 * both / (expected + predicted), both / (expected + predicted - both)


def members(label: Label) -> tuple[int, ...]:
    return label if isinstance(label, tuple) else (label,)


def as_labels(array: np.ndarray, name: object) -> np.ndarray:
    """The array as uint8 or uint16, or `UserError` if it is no label map."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise UserError(f"{name} is not a 2D or 3D label map: it holds {array.dtype} in shape {array.shape}.")
    if array.dtype == np.uint8:
        return array
    lowest, highest = float(array.min()), float(array.max())
    if not 0 <= lowest <= highest <= HIGHEST_LABEL:
        raise UserError(f"{name} holds values from {lowest:g} to {highest:g}; labels run from 0 to {HIGHEST_LABEL}.")
    labels = array.astype(np.min_scalar_type(int(highest)))
    if array.dtype.kind == "f" and not np.array_equal(labels, array):
        raise UserError(f"{name} holds fractions, not labels. Is it a probability map, or was it interpolated?")
    return labels
