import gzip
import struct

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.images import check_intact, read_image

VOXELS = np.random.default_rng(0).integers(1, 120, (6, 40, 50)).astype(np.uint8)
SIZES = struct.pack("3h", *VOXELS.shape[::-1])
AFFINE = np.array([[0, -2, 0, 5], [0.7, 0, 0, -3], [0, 0, 3, 11], [0, 0, 0, 1]])
both_checks = pytest.mark.parametrize("check", [check_intact, read_image])


def written(path, voxels=VOXELS):
    sitk.WriteImage(sitk.GetImageFromArray(voxels[0] if path.suffix in (".png", ".bmp") else voxels), path)
    return path


def assert_reads_as_simpleitk(path):
    check_intact(path)
    image, expected = read_image(path), sitk.ReadImage(path)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(expected), strict=True)
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(image, part)() == getattr(expected, part)()


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i2", "<u4", "<f4", "<f8", "<c8"])
@pytest.mark.parametrize("shape", [(30, 400), (6, 40, 50), (300, 40, 1), (6, 40, 50, 1), (6, 40, 25, 2)])
def test_nifti_reads_as_simpleitk_reads_it(tmp_path, ending, dtype, shape):
    header = nibabel.Nifti1Header(endianness=">" if ">" in dtype else "<")
    header.set_data_dtype(dtype)
    nibabel.save(nibabel.Nifti1Image(VOXELS.reshape(shape).astype(dtype), AFFINE, header), tmp_path / f"é a{ending}")
    assert_reads_as_simpleitk(tmp_path / f"é a{ending}")


@pytest.mark.parametrize("oddity", ["scaled", "extension", "not finite", "two gzip members", "unpacked by a browser"])
def test_unusual_nifti_reads_as_simpleitk_reads_it(tmp_path, oddity):
    voxels = VOXELS.astype(np.float32)
    if oddity == "not finite":
        voxels[:2, 0, 0] = np.nan, np.inf
    image = nibabel.Nifti1Image(voxels, AFFINE)
    if oddity == "scaled":
        image.header.set_slope_inter(2, -1024)
    if oddity == "extension":
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"x" * 999))
    content = image.to_bytes()
    cut = 1000 if oddity == "two gzip members" else None
    packed = gzip.compress(content[:cut]) + (gzip.compress(content[cut:]) if cut else b"")
    (path := tmp_path / "a.nii.gz").write_bytes(content if oddity == "unpacked by a browser" else packed)
    assert_reads_as_simpleitk(path)


@both_checks
@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha", ".gipl", ".png", ".bmp"])
@pytest.mark.parametrize("kept", [2, 100, -40])
def test_truncated_file_is_refused(tmp_path, check, ending, kept):
    path = written(tmp_path / f"scan{ending}")
    check(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"scan{ending} .*truncated"):
        check(path)


@both_checks
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda packed: b"", "is empty"),
        (lambda packed: b"<html>Not found</html>" * 50, "not a NIfTI image"),
        (lambda packed: packed[:4000] + bytes(9) + packed[4009:], "damaged"),
        (lambda packed: gzip.compress(gzip.decompress(packed)[:-1]), "truncated"),
        (lambda packed: gzip.compress(gzip.decompress(packed).replace(SIZES, b"zz" * 3, 1)), "truncated"),
    ],
)
def test_damage_is_named(tmp_path, check, damage, cause):
    path = written(tmp_path / "scan.nii.gz")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"scan.nii.gz .*{cause}"):
        check(path)


@both_checks
def test_missing_file_is_named(tmp_path, check):
    with pytest.raises(UserError, match=r"scan\.nii is missing"):
        check(tmp_path / "scan.nii")


def test_acdc_reads_with_its_true_spacing_and_no_warning(real_data, capfd):
    path = real_data / "acdc/database/training/patient001/patient001_frame01.nii.gz"
    assert read_image(path).GetSpacing() == (1.5625, 1.5625, 10)
    assert capfd.readouterr().err == ""
    assert_reads_as_simpleitk(path)
