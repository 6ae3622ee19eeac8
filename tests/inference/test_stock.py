"""What `guard_stock_prediction` does to nnU-Net's own predictor."""

import copy
import pickle
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.preprocessing.preprocessors import default_preprocessor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tiny_models import blobs, describe, stock_prediction, voxels, write_image, write_model

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.stock import guard_stock_prediction


class Negating(DefaultPreprocessor):
    def run_case_npy(self, data, *arguments):
        return super().run_case_npy(-data, *arguments)


@pytest.fixture(autouse=True)
def custom_preprocessor(monkeypatch):
    monkeypatch.setattr(default_preprocessor, "Negating", Negating, raising=False)


def stock_preprocessing(files, guarded, **description):
    """As in a worker of nnUNetv2_predict."""
    plans, dataset = describe(plans={"nnunet_mamba": {"orientation": "LPS"}}, **description)
    manager = PlansManager(copy.deepcopy(plans))
    configuration = manager.get_configuration("tiny")
    for _ in range(2 * guarded):  # once for each network that is built
        guard_stock_prediction(configuration)
    assert manager.plans == plans
    configuration = pickle.loads(pickle.dumps(configuration))
    preprocessor = configuration.preprocessor_class(verbose=False)
    return preprocessor.run_case([str(file) for file in files], None, manager, configuration, dataset)


@pytest.mark.parametrize("name", ["DefaultPreprocessor", "Negating"])
def test_sound_scans_pass_unchanged_and_others_are_refused(name, tmp_path):
    scan = blobs()
    path = write_image(tmp_path / "scan_0000.nii.gz", scan)
    guarded, plain = (stock_preprocessing([path], guarded, preprocessor_name=name) for guarded in (True, False))
    np.testing.assert_equal(guarded, plain)

    truncated = tmp_path / "cut_0000.nii.gz"
    truncated.write_bytes(path.read_bytes()[:9000])
    mirrored = write_image(tmp_path / "mirrored_0000.nii.gz", sitk.DICOMOrient(scan, "RPS"))
    scan[9, 9, 1] = np.nan
    for files, cause in [
        ([truncated], "cut_0000.nii.gz is truncated"),
        ([write_image(tmp_path / "nan_0000.nii.gz", scan)], "nan_0000.nii.gz has NaN"),
        ([mirrored], "mirrored_0000.nii.gz is stored as RPS"),
        ([path, path], "takes 1 input channel"),
        ([], "lacks _0000"),
    ]:
        with pytest.raises(UserError, match=cause):
            stock_preprocessing(files, guarded=True, preprocessor_name=name)


def test_without_the_hook_nothing_changes(monkeypatch):
    monkeypatch.setattr(
        sys, "path_hooks", [hook for hook in sys.path_hooks if "nnunet_mamba" not in str(hook.__module__)]
    )
    plans = describe()[0]
    configuration = PlansManager(plans).get_configuration("tiny")
    guard_stock_prediction(configuration)
    assert configuration.configuration == plans["configurations"]["tiny"]


def test_our_command_honours_a_custom_preprocessor(predict, tmp_path):
    model = write_model(tmp_path / "model", preprocessor_name="Negating")
    path = write_image(tmp_path / "in/scan_0000.nii.gz", blobs())
    assert predict(model) == 0
    assert (voxels(tmp_path / "out/scan.nii.gz") == stock_prediction(model, [path])[0]).mean() > 0.999
