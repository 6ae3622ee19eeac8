import shutil

import nibabel
import numpy as np
import pytest
from generated_downloads import write_word

from nnunet_mamba.datasets import convert_word

PARTS = {"Tr": [2, 3, 4], "Val": [1, 7], "Ts": [14, 16]}


def test_folders_give_the_split_and_geometry_is_kept(source, converted):
    dataset = converted(convert_word(write_word(source, PARTS)))
    assert dataset.folder.name == "Dataset602_WORD"
    assert dataset.names("labelsTs") == ["word_0014", "word_0016"]
    assert dataset.folds[5] == {"train": ["word_0002", "word_0003", "word_0004"], "val": ["word_0001", "word_0007"]}
    assert (len(dataset.json["labels"]), dataset.json["labels"]["right_femoral_head"]) == (17, 16)
    assert "Absent training or validation cases (115)" in dataset.notes
    for kind, name in (("images", "word_0001_0000"), ("labels", "word_0001")):
        original = nibabel.load(source / f"WORD-V0.1.0/{kind}Val/word_0001.nii.gz")
        written = nibabel.load(dataset.folder / f"{kind}Tr/{name}.nii.gz")
        np.testing.assert_array_equal(written.get_fdata(), original.get_fdata())
        np.testing.assert_allclose(written.affine, original.affine, atol=1e-5)


def test_test_labels_are_optional_and_may_lie_apart(source, converted):
    expected = converted(convert_word(write_word(source, PARTS))).content()
    (source / "WORD-V0.1.0/labelsTs").rename(source / "labelsTs")
    shutil.copy(source / "labelsTs/word_0014.nii.gz", source / "labelsTs/word_0017.nii.gz")
    assert converted(convert_word(source, overwrite=True)).content() == expected
    without = converted(convert_word(source / "WORD-V0.1.0", 603))
    assert (without.names("imagesTs"), without.names("labelsTs")) == (["word_0014", "word_0016"], [])
    assert "without labels" in without.notes


def test_reoriented_copy_gives_the_same_voxels_in_the_same_place(source, converted):
    expected = converted(convert_word(write_word(source, {"Tr": [2]})))
    for path in source.rglob("*.nii.gz"):
        nibabel.save(nibabel.load(path).as_reoriented([[2, -1], [0, 1], [1, -1]]), path)
    turned = converted(convert_word(source, 603))
    for name in ("word_0002", "word_0002_0000"):
        np.testing.assert_array_equal(turned.array(name), expected.array(name))
        np.testing.assert_allclose(turned.volume(name).GetOrigin(), expected.volume(name).GetOrigin(), atol=1e-3)


def test_published_test_case_never_trains(source, converted):
    dataset = converted(convert_word(write_word(source, {"Tr": [2, 3, 14]})))
    assert (dataset.names("imagesTr"), dataset.names("imagesTs")) == (["word_0002", "word_0003"], ["word_0014"])


@pytest.mark.parametrize("lost", ["labelsVal/word_0007", "labelsTs/word_0016"])
def test_missing_label_is_refused(source, refused, lost):
    (write_word(source, PARTS) / f"WORD-V0.1.0/{lost}.nii.gz").unlink()
    with refused(f"{lost[-9:]}.nii.gz has no label file"):
        convert_word(source)
