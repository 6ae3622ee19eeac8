import math

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage

from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation import score_masks


def by_medpy(reference, prediction, spacing, tolerance=2):
    directed = getattr(binary, "__surface_distances")
    pooled = np.hstack([directed(reference, prediction, spacing), directed(prediction, reference, spacing)])
    overlaps = binary.dc(prediction, reference), binary.jc(prediction, reference)
    distances = binary.hd95(prediction, reference, spacing), binary.assd(prediction, reference, spacing)
    return pytest.approx((*overlaps, *distances, np.mean(pooled <= tolerance + 1e-9)), abs=1e-6, rel=0)


def blobs(rng, shape, smoothness, share):
    field = ndimage.gaussian_filter(rng.normal(size=shape), smoothness)
    return np.digitize(field, np.quantile(field, [1 - share, 1 - share / 2, 1 - share / 4]))


@given(
    axes=st.lists(
        st.tuples(st.integers(1, 30), st.sampled_from([0.3, 0.71, 1, 1.5625, 5, 10])), min_size=2, max_size=3
    ),
    smoothness=st.sampled_from([0, 1, 3]),
    share=st.sampled_from([0.01, 0.2, 0.9]),
    seed=st.integers(0, 1000),
)
def test_labels_and_regions_agree_with_medpy(axes, smoothness, share, seed):
    shape, spacing = zip(*axes, strict=True)
    rng = np.random.default_rng(seed)
    reference, prediction = (
        blobs(rng, shape, smoothness, share),
        np.asfortranarray(blobs(rng, shape, smoothness, share)),
    )
    for label, score in score_masks(reference, prediction, spacing, [1, 2, 3, (1, 3), (1, 2, 3)]).items():
        masks = np.isin(reference, label), np.isin(prediction, label)
        assert (score.reference_voxels, score.predicted_voxels) == (masks[0].sum(), masks[1].sum())
        if masks[0].any() and masks[1].any():
            assert score[:5] == by_medpy(*masks, spacing)


@pytest.mark.parametrize(
    ("file", "organs"),
    [
        ("btcv/RawData/Training/label/label0023.nii.gz", [1, 11]),
        ("word/WORD-V0.1.0/labelsTs/word_0017.nii.gz", [6, 8]),
        ("acdc/database/training/*/patient*_gt.nii.gz", [1, 2, 3]),
    ],
)
def test_real_anisotropic_labels_agree_with_medpy(real_data, file, organs):
    image = sitk.ReadImage(min(real_data.glob(file)))
    reference, spacing = sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]
    prediction = np.roll(reference, (1, 4, -11), (0, 1, 2))
    for label, score in score_masks(reference, prediction, spacing, organs).items():
        masks = reference == label, prediction == label
        (box,) = ndimage.find_objects((masks[0] | masks[1]).view(np.uint8))  # spares MedPy the empty space
        assert score[:5] == by_medpy(masks[0][box], masks[1][box], spacing)


def test_scattered_voxels_across_many_chunks_agree_with_medpy():
    rng = np.random.default_rng(0)
    reference = np.zeros((20, 130, 140), np.uint16)
    reference[5:12, 20:60, 30:70] = 300
    prediction = np.where(rng.random(reference.shape) < 0.05, 300, reference)
    score = score_masks(reference, prediction, (2.5, 0.8, 0.7), tolerance=7)[300]
    assert score[:5] == by_medpy(reference > 0, prediction > 0, (2.5, 0.8, 0.7), tolerance=7)


def test_missed_and_invented_organs_get_the_diagonal_and_absent_ones_nothing(study):
    scores = score_masks(study.organs(1), study.organs(2), study.spacing, [1, 2, 3])
    diagonal = math.hypot(6 * 3.0, 20 * 0.8, 32 * 0.5)
    assert scores[1] == pytest.approx((0, 0, diagonal, diagonal, 0, 144, 0))
    assert scores[2] == pytest.approx((0, 0, diagonal, diagonal, 0, 0, 144))
    assert np.isnan(scores[3][:5]).all()


def test_a_miss_is_worse_than_the_farthest_guess():
    reference, guess, nothing = np.zeros((3, 4, 9, 9), bool)
    reference[0, 0, 0] = guess[-1, -1, -1] = True
    far, missed = (score_masks(reference, each, (5, 1, 1))[1] for each in (guess, nothing))
    assert missed.hd95 > far.hd95 == pytest.approx(math.hypot(15, 8, 8))
    assert missed.assd > far.assd


def test_a_distance_at_the_tolerance_is_within_it_in_single_precision():
    reference, prediction = np.zeros((2, 3, 9), np.uint8)
    reference[1, 1] = prediction[1, 6] = 1
    assert score_masks(reference, prediction, np.float32([0.4, 0.4]), tolerance=2)[1].nsd == 1


@pytest.mark.parametrize(
    ("prediction", "spacing", "cause"),
    [
        (np.full((40, 40), 0.5), (1, 1), "fractions"),
        (np.full((40, 40), np.nan), (1, 1), "labels run from 0"),
        (np.full((40, 40), -1), (1, 1), "labels run from 0"),
        (np.arange(1600).reshape(40, 40), (1, 1), "limit is 1,000"),
        (np.zeros((40, 41)), (1, 1), "shape"),
        (np.zeros((2, 2, 40, 40)), (1, 1), "2D or 3D"),
        (np.zeros((40, 40)), (1, 0), "spacing"),
    ],
)
def test_bad_arrays_are_refused(prediction, spacing, cause):
    with pytest.raises(UserError, match=cause):
        score_masks(np.ones((40, 40)), prediction, spacing)
