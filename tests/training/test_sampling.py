"""Where patches lie, read back from an image whose channels are its own coordinates."""

from types import SimpleNamespace

import numpy as np
import pytest
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mamba.settings import Settings
from nnunet_mamba.training.sampling import adapt_loader

SHAPE, ORGAN, ANNOTATED = (9, 40, 50), (4, 20, 30), (7, 10, 12)


def patches(patch, foreground_share, ignore=False):
    """(sample, axis, *grid): each voxel's place in the scan, or -1 outside it."""
    locations = {1: np.array([[0, *ORGAN]]), (-1, 0, 1): np.array([[0, *ANNOTATED]])}
    case = np.indices(SHAPE, np.float32) + 1, np.zeros((1, *SHAPE), np.int8), None, {"class_locations": locations}
    dataset = SimpleNamespace(identifiers=["only"], load_case=lambda _: case)
    labels = LabelManager({"background": 0, "organ": 1} | ({"ignore": 2} if ignore else {}), None)
    crop = ComposeTransforms([SpatialTransform(patch, 0, random_crop=False)])
    loaded = [size + 7 for size in patch]
    loader = nnUNetDataLoader(dataset, 300, loaded, patch, labels, foreground_share, transforms=crop)
    adapt_loader(loader, Settings(placement="tiles"))
    np.random.seed(0)
    return loader.generate_train_batch()["data"].flatten(2).numpy().astype(int) - 1


@pytest.mark.parametrize("patch", [(16, 15), (4, 15, 16)])
def test_patches_stay_inside_and_often_touch_each_edge(patch):
    places = patches(patch, 0)
    assert places.min() == 0
    for axis in (1, 2):
        assert (places[:, axis].min(1) == 0).mean() > 0.1
        assert (places[:, axis].max(1) == SHAPE[axis] - 1).mean() > 0.1


def test_a_scan_smaller_than_the_patch_lies_whole_in_its_middle():
    rows = patches((48, 16), 0.5)[:, 1].reshape(-1, 48, 16)[..., 0]
    assert (rows == [-1] * 4 + list(range(40)) + [-1] * 4).all()


def test_an_organ_is_up_to_a_quarter_patch_or_one_slice_off_centre():
    centres = patches((16, 16), 1)[:, :, 8 * 16 + 8] - ORGAN
    assert [set(column) for column in centres.T] == [{-1, 0, 1}, set(range(-4, 5)), set(range(-4, 5))]


def test_with_an_ignore_label_each_patch_holds_an_annotated_voxel():
    for share, voxel in ((0, ANNOTATED), (1, ORGAN)):
        assert (patches((16, 16), share, ignore=True) == np.array(voxel)[:, None]).all(1).any(1).all()
