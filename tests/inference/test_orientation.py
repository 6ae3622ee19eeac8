"""However a scan is stored, the same anatomy gets the same labels. SimpleITK's reorientation is the oracle."""

import itertools
import pickle

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation
from tiny_models import blobs, voxels, write_image, write_model

from nnunet_mamba.inference import Predictor
from nnunet_mamba.inference.orientation import orientation_code, shared_orientation

CODES = ["".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)]


def properties(image):
    return {"sitk_stuff": {"direction": image.GetDirection()}}


def tilted(image, degrees):
    image = sitk.Image(image)
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    image.SetDirection((rotation @ np.reshape(image.GetDirection(), (3, 3))).ravel())
    return image


@pytest.mark.parametrize("trained", ["LPS", "ASR"])
def test_all_48_orientations(trained, tmp_path):
    plans = {"nnunet_mamba": {"orientation": trained}}
    predictor = Predictor.from_folder(write_model(tmp_path, mirror_axes=None, plans=plans), device="cpu")
    scan = blobs((3, 24, 30))
    scan.SetDirection(sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(trained))
    scan = tilted(scan, (10, -5, 8))
    expected = predictor.segment(voxels(scan), scan.GetSpacing()[::-1])
    assert (expected != expected[..., ::-1]).mean() > 0.1
    for code in CODES:
        stored = sitk.DICOMOrient(scan, code)
        assert orientation_code(properties(stored)) == code
        mask = predictor.segment(stored)
        assert mask.IsSameImageGeometryAs(stored)
        np.testing.assert_array_equal(voxels(sitk.DICOMOrient(mask, trained)), expected)


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"])
def test_the_command_writes_each_mask_on_its_scans_grid(reader, predict, tmp_path):
    recorded = {} if "Reorient" in reader else {"nnunet_mamba": {"orientation": "LPS"}}
    model = write_model(tmp_path / "model", mirror_axes=None, plans={"image_reader_writer": reader} | recorded)
    scans = {code: sitk.DICOMOrient(blobs(), code) for code in ("LPS", "RPS", "SAR")}
    for code, scan in scans.items():
        write_image(tmp_path / f"in/{code}.nii.gz", scan)
    assert predict(model) == 0
    for code, scan in scans.items():
        mask = sitk.ReadImage(tmp_path / f"out/{code}.nii.gz")
        assert mask.IsSameImageGeometryAs(scan)
        np.testing.assert_array_equal(voxels(sitk.DICOMOrient(mask, "LPS")), voxels(tmp_path / "out/LPS.nii.gz"))
    in_memory = Predictor.from_folder(model, device="cpu", float32=True).segment(scans["SAR"])
    np.testing.assert_array_equal(voxels(in_memory), voxels(tmp_path / "out/SAR.nii.gz"))


def test_oblique_thick_slices_stay_slices_and_are_not_mirrored(model):
    predictor = Predictor.from_folder(model, device="cpu")
    scan = tilted(blobs(), (65, 20, 30))  # as a cardiac short axis: its slices are nearer coronal than axial
    assert orientation_code(properties(scan))[2] not in "SI"
    spacing = np.array(scan.GetSpacing()[::-1])
    rigid_turns = []  # of the stack: about its normal, and upside down
    for quarters, step in itertools.product(range(4), (1, -1)):
        turned = np.rot90(voxels(scan)[::step, ::step], quarters, (1, 2))
        labels = predictor.segment(turned, spacing[[0, 2, 1] if quarters % 2 else [0, 1, 2]])
        rigid_turns.append(np.rot90(labels, -quarters, (1, 2))[::step, ::step])
    mask = voxels(predictor.segment(scan))
    assert any(np.array_equal(mask, labels) for labels in rigid_turns)


def test_a_model_without_a_recorded_orientation_takes_scans_as_stored(tmp_path):
    predictor = Predictor.from_folder(write_model(tmp_path, mirror_axes=None), device="cpu")
    scan = sitk.DICOMOrient(blobs(), "RAS")
    expected = predictor.segment(voxels(scan), scan.GetSpacing()[::-1])
    np.testing.assert_array_equal(voxels(predictor.segment(scan)), expected)


def test_cases_share_an_orientation_only_if_all_have_the_same(tmp_path):
    cases = {
        "itk": properties(sitk.DICOMOrient(blobs(), "RAS")),
        "nibabel": {"nibabel_stuff": {"original_affine": np.diag([2, 2, 5, 1])}},
        "other": properties(blobs()),
        "flat": properties(sitk.Image(3, 3, sitk.sitkUInt8)),
        "png": {"spacing": (999, 1, 1)},
    }
    for name, content in cases.items():
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(content))
    assert shared_orientation(tmp_path, ["itk", "nibabel"]) == "RAS"
    assert shared_orientation(tmp_path, ["itk", "other"]) is None
    assert shared_orientation(tmp_path, ["flat", "png"]) is None
