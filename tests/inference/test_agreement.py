"""The command gives what nnU-Net's own predictor gives."""

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from PIL import Image
from tiny_models import (
    LABELS,
    REGIONS,
    THREE_D,
    blobs,
    ours,
    resampler,
    stock_prediction,
    voxels,
    write_image,
    write_model,
)

TORCH = resampler("probabilities", "resample_torch_fornnunet")
FIXED_SIZE = {"preprocessor_name": "FixedSizePreprocessor", "slice_size": [24, 32]}
THIN = {"shape": (19, 30, 26), "spacing": (1.5, 1.0, 1.1)}
FEW = {"shape": (2, 30, 26)}

# The model, and the scan.
SETUPS = {
    "2d": ({}, {}),
    "2d, thin slices": ({"norm": "InstanceNorm"}, {"spacing": (1.5, 1.4, 0.9)}),
    "2d, smaller than the patch": ({}, {"shape": (2, 20, 21)}),
    "2d, no resampling": ({}, {"spacing": (6, 1.2, 1.2)}),
    "2d, two channels": ({"channels": 2, "use_mask_for_norm": [True, False]}, {}),
    "regions": ({"dataset": REGIONS}, {}),
    "three folds": ({"folds": (0, 1, 4)}, {}),
    "transposed": ({"plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}}, THIN),
    "nibabel": ({"plans": {"image_reader_writer": "NibabelIO"}}, {}),
    "3d": ({**THREE_D, "mirror_axes": (0, 1, 2), "norm": "InstanceNorm"}, THIN),
    "3d, thick slices": (THREE_D, {}),
    "3d, torch resampler": ({**THREE_D, **TORCH}, {"shape": (6, 20, 20), "spacing": (4.0, 1.0, 1.1)}),
    "3d, few slices": (THREE_D, {"shape": (3, 20, 20), "spacing": (2.5, 1.0, 1.1)}),
    "the user's resamplers": ({**resampler("probabilities", order=3), **resampler("data", order=1)}, {}),
    "fixed size": ({**FIXED_SIZE, **TORCH}, {}),
    "fixed size, windowed, thin slices": ({**FIXED_SIZE, "intensity_window": [190, 210]}, THIN),
    "EViM": (ours("nnUNetTrainerEViM", **TORCH), FEW),
    "EViM, 3d": (ours("nnUNetTrainerEViM_5epochs", mirror_axes=None, **THREE_D, **TORCH), FEW),
    "CS-MUNet, fixed size": (ours("nnUNetTrainerCSMUNet", **FIXED_SIZE, **TORCH), FEW),
    "CS-MUNet, 3d": (ours("nnUNetTrainerCSMUNet", mirror_axes=None, **THREE_D, **TORCH), FEW),
}


def assert_agrees(output, expected):
    labels, probabilities = expected
    difference = np.abs(np.load(output / "scan.npz")["probabilities"] - probabilities)
    # nnU-Net sums in float16, where the weights at a tile's corners have few digits left.
    assert np.quantile(difference, 0.97) < 1e-3
    assert len(np.unique(labels)) > 1
    assert (voxels(next(output.glob("scan.*g*"))) == labels).mean() > 0.997


@pytest.mark.parametrize(("description", "scan"), SETUPS.values(), ids=SETUPS)
def test_masks_and_probabilities_are_nnunets(description, scan, tmp_path, predict):
    model = write_model(tmp_path / "model", **description)
    channels = range(description.get("channels", 1))
    files = [write_image(tmp_path / "in" / f"scan_{c:04d}.nii.gz", blobs(**scan, seed=c)) for c in channels]
    assert predict(model, "--save_probabilities") == 0
    assert_agrees(tmp_path / "out", stock_prediction(model, files, description.get("folds", (0,))))
    assert sitk.ReadImage(tmp_path / "out/scan.nii.gz").IsSameImageGeometryAs(sitk.ReadImage(files[0]))


def test_fold_step_and_mirroring_flags(tmp_path, predict):
    model = write_model(tmp_path / "model", folds=(0, 1))
    file = write_image(tmp_path / "in/scan_0000.nii.gz", blobs())
    assert predict(model, "--save_probabilities", "-f", 1, "-step_size", 0.25, "--disable_tta") == 0
    assert_agrees(tmp_path / "out", stock_prediction(model, [file], (1,), tile_step_size=0.25, use_mirroring=False))


@pytest.mark.parametrize(
    ("description", "scan"),
    [(THREE_D, THIN), (ours("nnUNetTrainerEViM", mirror_axes=None, **THREE_D), FEW)],
    ids=["stock", "EViM"],
)
def test_cascade(description, scan, tmp_path, predict, capsys):
    model = write_model(tmp_path / "model", previous_stage="coarse", **description)
    file = write_image(tmp_path / "in/scan_0000.nii.gz", blobs(**scan))
    coarse = write_image(tmp_path / "coarse/scan.nii.gz", sitk.Cast(blobs(**scan, seed=1) / 6, sitk.sitkUInt8) % 4)
    assert predict(model) == 1
    assert "-prev_stage_predictions" in capsys.readouterr().err
    assert predict(model, "--save_probabilities", "-prev_stage_predictions", coarse.parent) == 0
    assert_agrees(tmp_path / "out", stock_prediction(model, [file], previous_stage=coarse))


def test_colour_png(tmp_path, predict):
    plans, dataset = {"image_reader_writer": "NaturalImage2DIO"}, {"file_ending": ".png"}
    model = write_model(tmp_path / "model", channels=3, plans=plans, dataset=dataset, spacing=[1, 1])
    (tmp_path / "in").mkdir()
    Image.fromarray(np.dstack(voxels(blobs((3, 40, 50)))).astype(np.uint8)).save(tmp_path / "in/scan_0000.png")
    assert predict(model, "--save_probabilities") == 0
    assert_agrees(tmp_path / "out", stock_prediction(model, [tmp_path / "in/scan_0000.png"]))


def test_3d_tiff_keeps_its_spacing_file(tmp_path, predict):
    plans, dataset = {"image_reader_writer": "Tiff3DIO"}, {"file_ending": ".tif"}
    model = write_model(tmp_path / "model", plans=plans, dataset=dataset)
    file = write_image(tmp_path / "in/scan_0000.tif", blobs())
    (tmp_path / "in/scan.json").write_text('{"spacing": [6, 1, 1]}')
    assert predict(model) == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "scan.tif",
        "scan.json",
        "plans.json",
        "dataset.json",
    }
    assert (voxels(tmp_path / "out/scan.tif") == stock_prediction(model, [file])[0]).mean() > 0.997


def test_nnunet_ensembles_the_probabilities_of_a_reoriented_scan(model, tmp_path, predict, monkeypatch):
    monkeypatch.setattr("nnunet_mamba.inference.prediction._MAX_BYTES_IN_MEMORY", 0)  # through the scratch file
    write_image(tmp_path / "in/scan.nii.gz", sitk.DICOMOrient(blobs(), "SRA"))
    assert predict(model, "--save_probabilities") == 0
    stored = [str(tmp_path / "out/scan.npz")] * 2
    merge_files(stored, str(tmp_path / "merged"), ".nii.gz", SimpleITKIO(), LabelManager(LABELS, None))
    assert (tmp_path / "merged.nii.gz").read_bytes() == (tmp_path / "out/scan.nii.gz").read_bytes()
