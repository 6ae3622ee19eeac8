import shutil

import nibabel
import numpy as np
import pytest
from generated_downloads import TRANSUNET_IDS, phantom, save_arrays, save_nifti, write_btcv, write_synapse_arrays

from nnunet_mamba.datasets import convert_synapse, synapse
from nnunet_mamba.datasets.published import Grid, grids

IMAGE, LABELS = phantom((32, 28, 12), seed=5)


def save_case(source, image, labels, scales):
    save_nifti(source / "imagesTr/img0005.nii", image, scales)
    save_nifti(source / "labelsTr/label0005.nii", labels, scales)
    return source


def assert_las(dataset, name, labels, spacing):
    written = nibabel.load(next(dataset.folder.glob(f"labels*/{name}.nii.gz")))
    assert nibabel.aff2axcodes(written.affine) == tuple("LAS")
    np.testing.assert_allclose(written.header.get_zooms(), spacing, rtol=1e-6)
    np.testing.assert_array_equal(np.asarray(written.dataobj), labels)


@pytest.fixture
def small_grids(monkeypatch):
    """Arrays must have their published shape, which is slow to generate."""
    monkeypatch.setattr(synapse, "grids", lambda _: dict.fromkeys(grids("synapse"), Grid((12, 32, 32), (0.7, 0.7, 3))))


def test_raw_download_is_split_18_to_12(source, converted):
    write_btcv(source, [*range(1, 11), *range(21, 41)])
    save_nifti(source / "RawData/Testing/img/img0061.nii.gz", IMAGE)
    dataset = converted(convert_synapse(source))
    assert [int(name[3:]) for name in dataset.names("labelsTs")] == [1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38]
    assert (dataset.json["numTraining"], len(dataset.folds)) == (18, 5)
    assert list(dataset.json["labels"].items())[1:4] == [("aorta", 1), ("gallbladder", 2), ("left_kidney", 3)]
    assert dataset.notes == "Left out, not among the 30 labelled scans (1): 61"
    assert_las(dataset, "img0005", TRANSUNET_IDS[LABELS], (0.8, 0.8, 3))
    np.testing.assert_array_equal(dataset.array("img0005_0000"), IMAGE.T, strict=True)


def test_thirteen_organs_keep_btcv_ids_and_drop_the_duodenum(source, converted):
    save_case(source, IMAGE, np.where(IMAGE < -1020, np.uint8(14), LABELS), (-1, 1, 3))
    dataset = converted(convert_synapse(source, organs=13))
    assert_las(dataset, "img0005", LABELS, (1, 1, 3))
    assert (dataset.json["labels"]["liver"], dataset.json["labels"]["left_adrenal_gland"]) == (6, 13)


@pytest.mark.parametrize(
    ("stored", "scales", "finding"),
    [
        (np.s_[:, ::-1], (-1, -1, 3), "turned"),
        (np.s_[::-1], (1, 1, 3), "turned"),
        (np.s_[:, :, ::-1], (-1, 1, -3), "turned"),
        (np.s_[:], (-1, -1, 3), "corrected"),
    ],
)
def test_any_orientation_becomes_las(source, converted, stored, scales, finding):
    dataset = converted(convert_synapse(save_case(source, IMAGE[stored], LABELS[stored], scales)))
    assert_las(dataset, "img0005", TRANSUNET_IDS[LABELS], (1, 1, 3))
    np.testing.assert_array_equal(dataset.array("img0005_0000"), IMAGE.T)
    assert finding in next(iter(dataset.findings))


def test_raw_names_with_transunet_ids_are_refused(source, refused):
    with refused("label0005.nii has TransUNet's ids"):
        convert_synapse(save_case(source, IMAGE, TRANSUNET_IDS[LABELS], (-1, 1, 3)))


@pytest.mark.usefixtures("small_grids")
class TestArrays:
    image, labels = phantom((32, 32, 12))

    def write(self, source, cascade):
        for patient in (1, 5):
            write_synapse_arrays(source, patient, self.image, self.labels, as_volume=patient == 1, cascade=cascade)
        return source

    @pytest.mark.parametrize("cascade", [False, True])
    def test_raw_geometry_and_hounsfield_units_return(self, source, converted, cascade):
        dataset = converted(convert_synapse(self.write(source, cascade)))
        assert (dataset.names("labelsTr"), dataset.names("labelsTs")) == (["case0005"], ["case0001"])
        assert "clipped to [-125, 275]" in dataset.json["intensities"]
        for name in ("case0001", "case0005"):
            assert_las(dataset, name, TRANSUNET_IDS[self.labels], (0.7, 0.7, 3))
            error = dataset.array(f"{name}_0000") - np.clip(self.image.T, -125, 275)
            assert abs(error).max() <= (0 if cascade else 1)

    def test_thirteen_organs_need_cascade(self, source, converted, refused):
        with refused("case0001.npy.h5 is TransUNet's, which has only 8 organs"):
            convert_synapse(self.write(source, cascade=False), organs=13)
        dataset = converted(convert_synapse(self.write(source, cascade=True), organs=13))
        assert_las(dataset, "case0005", self.labels, (0.7, 0.7, 3))

    def test_mixed_forms_are_refused(self, source, refused):
        write_synapse_arrays(self.write(source, False), 6, self.image, self.labels, as_volume=False, cascade=True)
        shutil.copytree(source / "train_npz_new", source / "train_npz", dirs_exist_ok=True)
        with refused("case0006_slice000.npz and .*case0001.npy.h5 number their organs differently"):
            convert_synapse(source)

    @pytest.mark.parametrize(
        ("damage", "cause"),
        [
            (lambda path: path.unlink(), "case0005.* has 12 slices. Missing: 11"),
            (lambda path: path.write_bytes(path.read_bytes()[:-30]), "slice011.npz is truncated"),
            (lambda path: save_arrays(path, image=np.eye(32), label=np.eye(32) * 9), "case0005.* label value 9"),
            (lambda path: save_arrays(path, image=np.eye(32) * 255, label=np.eye(32)), "slice011.npz has intensities"),
            (lambda path: save_arrays(path, image=np.eye(16), label=np.eye(16)), "slice011.npz.* resized"),
            (lambda path: shutil.copy(path, path.with_stem("case0099_slice000")), "case0099.* not one of the 30"),
        ],
    )
    def test_bad_slice_is_refused(self, source, refused, damage, cause):
        damage(self.write(source, cascade=False) / "train_npz/case0005_slice011.npz")
        with refused(cause):
            convert_synapse(source)


def test_real_transunet_slices_land_on_the_real_label(real_data, source, converted):
    raw = nibabel.load(real_data / "btcv/RawData/Training/label/label0024.nii.gz")
    shutil.copytree(real_data / "synapse_transunet/Synapse/train_npz", source, copy_function=shutil.copyfile)
    source.chmod(0o755)
    save_arrays(blank := source / "blank.npz", image=np.zeros((512, 512), "f4"), label=np.zeros((512, 512), "f4"))
    for index in {*range(124)} - {*range(74, 78)}:
        (source / f"case0024_slice{index:03d}.npz").hardlink_to(blank)
    expected = np.zeros(raw.shape, np.uint8)
    expected[..., 74:78] = TRANSUNET_IDS[raw.dataobj[..., 74:78]]
    dataset = converted(convert_synapse(source))
    assert_las(dataset, "case0024", expected, raw.header.get_zooms())
    assert 50 < np.median(dataset.array("case0024_0000")[expected.T == 5]) < 150  # enhanced liver, in HU


def test_real_mirror_header_is_corrected(real_data, source, converted):
    label = real_data / "btcv/RawData/Training/label/label0035.nii.gz"
    source.mkdir(parents=True)
    for name in ("img0035", "label0035"):
        shutil.copyfile(label, source / f"{name}.nii.gz")
    raw = nibabel.load(label)
    dataset = converted(convert_synapse(source))
    assert_las(dataset, "img0035", TRANSUNET_IDS[np.asarray(raw.dataobj)], raw.header.get_zooms())
    assert dataset.json["conversion"]["organs"]["gallbladder"]["cases"] == 0
