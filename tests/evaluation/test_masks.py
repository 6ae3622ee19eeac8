import json

import numpy as np
import pytest
import tifffile
from medpy.metric import binary
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from PIL import Image


def pair(study):
    for folder in (study.reference, study.predictions):
        folder.mkdir(parents=True, exist_ok=True)
    return {study.reference: study.organs(1, 2), study.predictions: study.organs(1, 2, shift=2)}


def assert_scores(study, part, spacing, unit):
    study.evaluate()
    masks = [array[part] == 2 for array in pair(study).values()]
    assert float(study.rows[1]["assd"]) == pytest.approx(binary.assd(*masks, spacing))
    assert study.summary["units"]["distance"] == unit


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha", ".gipl"])
def test_volumes_in_each_format_and_as_floats(study, ending):
    study.add("a", prediction=study.organs(1, 2, shift=2).astype(np.float32), ending=ending)
    assert_scores(study, ..., study.spacing, "mm")


@pytest.mark.parametrize("ending", [".png", ".bmp", ".tif"])
def test_pictures_as_nnunet_writes_them(study, ending):
    for folder, array in pair(study).items():
        NaturalImage2DIO().write_seg(array[2:3], str(folder / f"a{ending}"), {})
    assert_scores(study, 2, None, "pixels")


def test_tiff_volumes_as_nnunet_writes_them(study):
    for folder, array in pair(study).items():
        Tiff3DIO().write_seg(array, str(folder / "a.tif"), {"spacing": study.spacing})
    assert_scores(study, ..., study.spacing, "mm")
    (study.predictions / "a.json").write_text(json.dumps({"spacing": [1, 1, 1]}))
    assert "spacing" in study.evaluate(status=1)


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_palette_and_grey_colour_pictures_hold_labels(study, mode):
    for folder, array in pair(study).items():
        picture = Image.fromarray(array[2]).convert(mode)
        if mode == "P":
            picture.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
        picture.save(folder / "a.png", dpi=(300, 300))
    assert_scores(study, 2, None, "pixels")


def test_a_volume_of_one_slice_is_scored_as_its_2d_image(study):
    study.add("a", study.organs(1, 2)[2:3], study.organs(1, 2, shift=2)[2])
    assert_scores(study, 2, study.spacing[1:], "mm")


def test_coloured_masks_and_255_against_1_are_refused(study):
    mask = pair(study)[study.reference][2] == 1
    Image.fromarray(mask).save(study.reference / "a.png")
    Image.fromarray(mask * np.uint8(255)).save(study.predictions / "a.png")
    assert "with 255" in study.refusal()
    Image.fromarray(mask[..., None] * np.uint8([255, 0, 0])).save(study.predictions / "a.png")
    assert "colours" in study.refusal()


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ({"Spacing": (0.5, 0.8, 2.9)}, "spacing"),
        ({"Direction": (1, 0, 0, 0, -1, 0, 0, 0, 1)}, "orientation"),
        ({"Origin": (0, 0, 3)}, "origin"),
    ],
)
def test_another_grid_is_refused_unless_headers_are_ignored(study, geometry, cause):
    study.add("odd", **geometry)
    message = study.refusal()
    assert "Case odd" in message
    assert f"has {cause}" in message
    assert "not checked" in study.evaluate("--ignore-headers")


def test_rounding_in_a_header_is_no_other_grid(study):
    study.add("a", Spacing=(0.50001, 0.8, 3), Origin=(0.001, 0, 0))
    assert_scores(study, ..., study.spacing, "mm")


def test_another_shape_is_always_refused(study):
    study.add("odd", prediction=study.organs(1)[:5])
    assert "odd.nii.gz has shape (32, 20, 5), its reference (32, 20, 6)" in study.refusal("--ignore-headers")


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha", ".png", ".bmp", ".tif"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_file_is_refused(study, ending, share):
    mask = np.random.default_rng(0).integers(3, size=(60, 60), dtype=np.uint8)
    path = study.add("cut", mask, mask, ending=ending)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"Case cut: {path}" in study.refusal()


def test_a_tiff_volume_that_lost_its_last_slices_is_refused(study):
    for folder, array in pair(study).items():
        tifffile.imwrite(folder / "cut.tif", array, compression="zlib")
    path = study.predictions / "cut.tif"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert "Case cut" in study.refusal()
