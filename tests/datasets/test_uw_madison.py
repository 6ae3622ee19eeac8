import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from generated_downloads import UW_CLASSES, uw_scan, write_uw_madison
from PIL import Image

from nnunet_mamba.datasets import convert_uw_madison

IMAGE, MASKS = SCAN = uw_scan()
LAST = "train/case1/case1_day1/scans/slice_0008_30_22_1.50_1.50.png"


def edit_table(source, edit):
    (source / "train.csv").write_text("".join(edit((source / "train.csv").read_text().splitlines(keepends=True))))


def test_slices_stack_and_overlaps_follow_the_priority(source, converted):
    dataset = converted(convert_uw_madison(write_uw_madison(source, {"case1_day1": SCAN})))
    large, small, stomach = MASKS
    np.testing.assert_array_equal(dataset.array("case1_day1_0000"), IMAGE, strict=True)
    np.testing.assert_array_equal(dataset.array("case1_day1"), np.select([stomach, small, large], [3, 2, 1]))
    volume = dataset.volume("case1_day1")
    assert (volume.GetSpacing(), volume.GetDirection()[::4]) == ((1.5, 1.5, 3), (1, 1, -1))
    assert dataset.findings["Voxels where large_bowel and stomach overlap"] == (large & stomach).sum() > 0
    assert dataset.findings["Slices with an overlap"] == 4
    assert not (dataset.folder / "imagesTs").exists()


def test_regions_keep_every_mask(source, converted):
    dataset = converted(convert_uw_madison(write_uw_madison(source, {"case1_day1": SCAN}), regions=True))
    labels = dataset.array("case1_day1")
    assert np.unique(labels).tolist() == list(range(8))
    for organ, mask, value in zip(UW_CLASSES, MASKS, dataset.json["regions_class_order"], strict=True):
        np.testing.assert_array_equal(np.isin(labels, dataset.json["labels"][organ]), mask)
        assert set(labels[mask & (sum(MASKS) == 1)]) == {value}


def test_a_patients_scans_share_a_fold_and_bad_scans_are_left_out(source, converted):
    names = ["case1_day1", "case1_day10", "case10_day1", "case7_day0", "case7_day13"]
    write_uw_madison(source, {name: uw_scan(seed=seed) for seed, name in enumerate([*names, "case8_day0"])})
    shutil.rmtree(source / "train/case8")
    dataset = converted(convert_uw_madison(source))
    assert [fold["val"] for fold in dataset.folds[:3]] == [[names[2]], names[:2], [names[4]]]
    np.testing.assert_array_equal(dataset.array("case1_day10_0000"), uw_scan(seed=1)[0])
    assert "lists them (1): case8_day0" in dataset.notes
    assert "(1): case7_day0" in dataset.notes
    assert converted(convert_uw_madison(source, 602, keep_bad_scans=True)).names("imagesTr") == sorted(names)


def test_annotated_slices_only(source, converted):
    masks = [mask & (np.arange(8) != 3)[:, None, None] for mask in MASKS]
    write_uw_madison(source, {"case1_day1": (IMAGE, masks), "case2_day1": (IMAGE, np.zeros_like(masks))})
    dataset = converted(convert_uw_madison(source, annotated_only=True))
    np.testing.assert_array_equal(dataset.array("case1_day1_0000"), IMAGE[[2, 4, 5]])
    assert dataset.array("case1_day1").any(axis=(1, 2)).all()
    assert dataset.json["source_slices"] == {"case1_day1": "3 5 6"}
    assert "no mask (1): case2_day1" in dataset.notes
    assert "middle (1): case1_day1" in dataset.notes


def test_table_of_masked_rows_only(source, converted):
    expected = converted(convert_uw_madison(write_uw_madison(source, {"case1_day1": SCAN})))
    edit_table(source, lambda rows: [row for row in rows if not row.endswith(",\n")])
    np.testing.assert_array_equal(
        converted(convert_uw_madison(source, 602)).array("case1_day1"), expected.array("case1_day1")
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "scans lacks slices. Missing: 8"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "slice_0008.* is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:90] + path.read_bytes()[99:]), "slice_0008.* is damaged"),
        (lambda path: Image.fromarray(IMAGE[0].T).save(path), "slice_0008.* 30 wide and 22 high"),
        (lambda path: Image.new("L", (30, 22)).save(path), "slice_0008.* not a 16-bit"),
        (lambda path: path.rename(path.with_name("slice_0008_22_30_1.50_1.50.png")), "disagree in size"),
        (lambda path: (path.parents[4] / "train.csv").unlink(), "has no train.csv"),
    ],
)
def test_bad_file_is_refused(source, refused, damage, cause):
    damage(write_uw_madison(source, {"case1_day1": SCAN}) / LAST)
    with refused(cause):
        convert_uw_madison(source)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda rows: rows[:-1], "no row for the stomach of case1_day1_slice_0008"),
        (lambda rows: rows[:1], "no row for case1_day1"),
        (lambda rows: [*rows[:-1], rows[-1].strip() + "660 2"], "line 25: the run 660 2 lies beyond"),
    ],
)
def test_bad_table_is_refused(source, refused, edit, cause):
    edit_table(write_uw_madison(source, {"case1_day1": SCAN}), edit)
    with refused(f"train.csv.*{cause}"):
        convert_uw_madison(source)


def test_only_bad_scans_is_refused(source, refused):
    with refused("No scan .* is left"):
        convert_uw_madison(write_uw_madison(source, {"case7_day0": SCAN}))


def test_real_non_square_slice(real_data, source, converted):
    real = real_data / "uwmadison/loose_slices/slice_0062_360_310_1.50_1.50.png"
    (folder := source / "case1_day1/scans").mkdir(parents=True)
    shutil.copyfile(real, folder / real.name.replace("0062", "0001"))
    (source / "train.csv").write_text("id,class,segmentation\ncase1_day1_slice_0001,stomach,362 1\n")
    dataset = converted(convert_uw_madison(source))
    np.testing.assert_array_equal(dataset.array("case1_day1_0000")[0], sitk.GetArrayFromImage(sitk.ReadImage(real)))
    assert np.argwhere(dataset.array("case1_day1")).tolist() == [[0, 1, 1]]
