import numpy as np
import pytest
from scipy import stats

from nnunet_mamba.evaluation.statistics import estimate, holm, signed_rank


def test_the_interval_is_students_over_patients():
    values = np.random.default_rng(0).normal(size=(12, 3))
    by_patient = values.reshape(6, 6).mean(axis=1)
    expected = by_patient.mean(), *stats.ttest_1samp(by_patient, 0).confidence_interval()
    assert estimate(values, "aabbccddeeff", np.ones(12)) == pytest.approx(expected)


def test_repeating_every_scan_changes_neither_interval_nor_p():
    values = np.random.default_rng(1).normal(0.5, size=(8, 2))
    values[0, 1] = np.nan
    once, thrice = (values, "abcdefgh", np.ones(8)), (np.tile(values, (3, 1)), "abcdefgh" * 3, np.ones(24))
    assert estimate(*thrice) == pytest.approx(estimate(*once))
    assert signed_rank(*thrice) == signed_rank(*once) == (8, stats.wilcoxon(np.nanmean(values, axis=1)).pvalue)


def test_intervals_cover_the_truth_when_patients_have_several_scans():
    rng, covered = np.random.default_rng(2), 0
    for _ in range(1000):
        patients = np.repeat(np.arange(20), rng.integers(1, 6, 20))
        values = rng.normal(size=20)[patients, None] + rng.normal(0, 0.3, (len(patients), 3))
        values[rng.random(values.shape) < 0.1] = np.nan
        found = estimate(values, patients, np.ones(len(patients)))
        covered += found.low < 0 < found.high
    assert 920 < covered < 975


def test_one_patient_has_a_mean_and_no_interval():
    found = estimate(np.array([[0.2], [0.4]]), "aa", np.ones(2))
    assert found == pytest.approx((0.3, np.nan, np.nan), nan_ok=True)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert holm([0.7, 0.8]) == [1, 1]
