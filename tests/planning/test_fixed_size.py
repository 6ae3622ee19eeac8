import numpy as np
import pytest
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tiny_models import describe

from nnunet_mamba.errors import UserError
from nnunet_mamba.planning.fixed_size import FixedSizePreprocessor


def preprocess(data, labels, spacing=(5, 1, 1), **keys):
    plans, dataset = describe(**keys)
    manager = PlansManager(plans)
    properties = {"spacing": spacing}
    return FixedSizePreprocessor(False).run_case_npy(
        data, labels, properties, manager, manager.get_configuration("tiny"), dataset
    )


@pytest.mark.parametrize("spacing", [(5, 1, 1), (0.5, 3, 0.7)])
def test_every_slice_is_resized_whole_and_windowed(spacing):
    labels = np.zeros((1, 3, 40, 60), np.int8)
    labels[0, 1, 10:30, 15:45] = 2
    data = np.where(labels, 75, np.array([0, -1000, 3000])[:, None, None])
    data, labels, properties = preprocess(data, labels, spacing, slice_size=[20, 20], intensity_window=[-125, 275])
    expected = np.zeros((1, 3, 20, 20))
    expected[0, 1, 5:15, 5:15] = 2
    assert np.array_equal(labels, expected)
    assert data[0, :, 10, 10] == pytest.approx([125 / 400, 0.5, 1], abs=1e-3)
    assert data[0, 1, 0, 0] == pytest.approx(0, abs=1e-3)
    assert len(properties["class_locations"][2]) == 100


def test_a_missing_slice_size_is_refused():
    with pytest.raises(UserError, match="slice_size"):
        preprocess(np.zeros((1, 2, 4, 4)), None)
