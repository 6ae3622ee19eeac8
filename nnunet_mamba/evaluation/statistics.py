"""Means, intervals and tests in which the patient, not the scan, is the independent unit."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

INTERVALS = "95% Student's t intervals, with the scans of a patient taken as one cluster"


class Estimate(NamedTuple):
    """NaN where there are too few patients."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


def estimate(values: np.ndarray, patients: Iterable[str], weights: np.ndarray) -> Estimate:
    """The mean over organs (columns) of the weighted mean over cases (rows), leaving out NaN.

    Its variance is the cluster-robust one. With a scan a patient and no NaN, the interval is the textbook t interval.
    """
    sums, counts = _by_patient(values, patients, weights)
    sums, counts = (each[counts.any(axis=1)][:, counts.any(axis=0)] for each in (sums, counts))
    if not counts.size:
        return Estimate()
    means = sums.sum(axis=0) / counts.sum(axis=0)
    mean, size = float(means.mean()), len(counts)
    if size < 2:
        return Estimate(mean)
    influence = ((sums - means * counts) / counts.sum(axis=0)).mean(axis=1)
    margin = float(stdtrit(size - 1, 0.975)) * math.sqrt(size / (size - 1) * (influence**2).sum())
    return Estimate(mean, mean - margin, mean + margin)


def signed_rank(differences: np.ndarray, patients: Iterable[str], weights: np.ndarray) -> tuple[int, float]:
    """The number of patients, and the two-sided p of Wilcoxon's test on their mean differences."""
    from scipy.stats import wilcoxon  # slow to import, and only comparisons need it

    sums, counts = (each.sum(axis=1) for each in _by_patient(differences, patients, weights))
    means = (sums[counts > 0] / counts[counts > 0]).round(12)  # rounding errors must not break ties
    changed = means[means != 0]
    return means.size, float(wilcoxon(changed).pvalue) if changed.size > 1 else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    """The p values, corrected for their number by Holm's method."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[order.argsort()].tolist()


def _by_patient(values: np.ndarray, patients: Iterable[str], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's weighted sums, and the weights within them."""
    names, rows = np.unique(list(patients), return_inverse=True)
    sums, counts = np.zeros((2, len(names), values.shape[1]))
    np.add.at(sums, rows, np.nan_to_num(values) * weights[:, None])
    np.add.at(counts, rows, ~np.isnan(values) * weights[:, None])
    return sums, counts
