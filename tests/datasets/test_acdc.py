import gzip
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from generated_downloads import phantom, save_arrays, save_nifti, write_acdc

from nnunet_mamba.datasets import convert_acdc

FIRST = "database/training/patient001/patient001_frame01"


def patients(names):
    return sorted({int(name[7:10]) for name in names})


@pytest.mark.parametrize(
    ("split", "test", "validation", "apart"),
    [("acdc_mtunet", [2, 3], [19, 21], [101]), ("acdc_ssl4mis", [1, 7], [2, 19], [101]), ("official", [101], [], [])],
)
def test_published_splits_do_not_leak(source, converted, split, test, validation, apart):
    everyone = [1, 2, 3, 4, 5, 7, 19, 21, 101]
    dataset = converted(convert_acdc(write_acdc(source, everyone), split=split))
    assert patients(dataset.names("imagesTs")) == patients(dataset.names("labelsTs")) == test
    assert patients(dataset.names("labelsTs_official")) == apart
    assert patients(dataset.json["patients"]) == everyone
    assert dataset.json["patients"]["patient019_frame12"] == "patient019"
    training = dataset.names("imagesTr")
    assert patients(training) == sorted({*everyone} - {*test, *apart})
    assert sorted(name for fold in dataset.folds[:5] for name in fold["val"]) == training
    for fold in dataset.folds:
        assert sorted(fold["train"] + fold["val"]) == training
        assert not {*patients(fold["train"])} & {*patients(fold["val"])}
    assert [patients(fold["val"]) for fold in dataset.folds[5:]] == ([validation] if validation else [])


def test_folds_balance_the_diagnoses(source, converted):
    dataset = converted(convert_acdc(write_acdc(source, range(1, 41), (4, 4, 2)), split="official"))
    for fold in dataset.folds:
        assert np.bincount([(patient - 1) // 20 for patient in patients(fold["val"])]).tolist() == [4, 4]


def test_older_download_has_no_test_labels(source, converted):
    for path in write_acdc(source, [1, 4, 101]).glob("*/testing/*/*_gt*"):
        path.unlink()
    dataset = converted(convert_acdc(source))
    assert (patients(dataset.names("imagesTs")), dataset.names("labelsTs")) == ([101], [])
    assert "Absent test patients (20): 2, 3, 8" in dataset.notes


def test_mirrors_give_the_same_dataset(source, converted):
    expected = converted(convert_acdc(write_acdc(source, [1, 4]))).content()
    nested, placeholder, beside, *plain = sorted(source.rglob("*.nii.gz"))
    for path in (nested, beside, *plain):
        target = path.with_suffix("") / "CMD03Gate1.nii" if path == nested else path.with_suffix("")
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(gzip.decompress(path.read_bytes()))
        if path != beside:
            path.unlink()
    placeholder.with_suffix("").touch()
    (nested.parent / "patient001_4d.nii").touch()
    (nested.parent / "Info.cfg").unlink()
    assert converted(convert_acdc(source, overwrite=True)).content() == expected


def test_lost_spacing_is_restored(source, converted):
    for suffix, array in zip(("", "_gt"), phantom((216, 256, 10), 3), strict=True):
        save_nifti(source / f"{FIRST}{suffix}.nii.gz", array, (1, 1, 1))
    dataset = converted(convert_acdc(source))
    assert dataset.volume("patient001_frame01").GetSpacing() == (1.5625, 1.5625, 10)
    assert "only one of their two frames" in dataset.notes
    assert "fold `all`" in dataset.notes
    assert not any(fold["val"] for fold in dataset.folds)


@pytest.mark.parametrize(
    ("form", "sources"),
    [
        ("acdc_ssl4mis", {"001_frame01": "01", "001_frame02": "12", "004_frame01": "01", "004_frame02": "15"}),
        ("acdc_wsl4mis/ACDC/ACDC_training_slices", {"090_frame04": "04", "090_frame11": "11"}),
        ("acdc_wsl4mis", {"090_frame04": "04", "090_frame11": "11"}),
        ("acdc/database/training/patient090", {"090_frame04": "04", "090_frame11": "11"}),
    ],
)
def test_real_forms_give_the_official_voxels(real_data, converted, form, sources):
    dataset = converted(convert_acdc(real_data / form))
    assert dataset.names("labelsTr") == [f"patient{name}" for name in sources]
    for name, frame in sources.items():
        stem = real_data / f"acdc/database/training/patient{name[:3]}/patient{name[:3]}_frame{frame}"
        image, labels = nibabel.load(f"{stem}.nii.gz"), nibabel.load(f"{stem}_gt.nii.gz")
        np.testing.assert_array_equal(dataset.array(f"patient{name}"), labels.get_fdata().T)
        intensities = dataset.array(f"patient{name}_0000")
        unclipped = intensities != 1  # WSL4MIS clips the brightest voxels
        assert np.corrcoef(intensities[unclipped], image.get_fdata().T[unclipped])[0, 1] > 0.9999
        written = nibabel.load(dataset.folder / f"labelsTr/patient{name}.nii.gz")
        np.testing.assert_allclose(nibabel.affines.voxel_sizes(written.affine), labels.header.get_zooms(), rtol=1e-6)


def write_h5_slices(source, first):
    """patient001 has ten slices of 256 × 216."""
    labels = phantom((216, 256, 10), 3)[1].T
    for index, plane in enumerate(labels):
        save_arrays(source / f"patient001_frame01_slice_{first + index}.h5", image=plane / 3, label=plane)
    return labels


@pytest.mark.parametrize("first", [0, 1])
def test_h5_slices_stack_in_numeric_order(source, converted, first):
    labels = write_h5_slices(source, first)
    dataset = converted(convert_acdc(source))
    np.testing.assert_array_equal(dataset.array("patient001_frame01"), labels)
    assert dataset.volume("patient001_frame01_0000").GetPixelID() == sitk.sitkFloat32


PLANE = np.zeros((256, 216))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has 10 slices. Missing: 9"),
        (lambda path: shutil.copy(path, path.with_stem("patient001_frame01_slice_12")), "slice_12.h5 lies beyond"),
        (lambda path: shutil.copy(path, path.with_stem("patient101_frame01")), "spacing of .* is unknown"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "slice_9.h5 is truncated"),
        (lambda path: save_arrays(path, image=PLANE), "slice_9.h5 has no `label`"),
        (lambda path: save_arrays(path, image=PLANE, label=PLANE.T), r"slice_9.h5: `label` has the shape \(216, 256"),
        (lambda path: save_arrays(path, image=PLANE, label=PLANE + 4), "slice_9.h5 has the unknown label value 4"),
        (lambda path: save_arrays(path, image=PLANE * np.nan, label=PLANE), "slice_9.h5 has intensities from nan"),
    ],
)
def test_bad_h5_is_refused(source, refused, damage, cause):
    write_h5_slices(source, 0)
    damage(source / "patient001_frame01_slice_9.h5")
    with refused(cause):
        convert_acdc(source)


def test_two_forms_of_a_patient_are_refused(source, refused):
    for frame in ("01", "02", "12"):
        save_arrays(source / f"patient001_frame{frame}.h5")
    with refused("over two frames of patient001"):
        convert_acdc(source)


def test_unknown_split_is_refused(source, refused):
    with refused("no split 'mine'"):
        convert_acdc(source, split="mine")
