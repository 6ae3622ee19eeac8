import shutil
import zipfile

import pytest
from generated_downloads import uw_scan, write_acdc, write_btcv, write_uw_madison, write_word, zipped

from nnunet_mamba.datasets import convert_acdc, convert_synapse, convert_uw_madison, convert_word
from nnunet_mamba.datasets import source as source_module

DOWNLOADS = {
    convert_acdc: lambda root: write_acdc(root, [1, 2, 4]),
    convert_synapse: lambda root: write_btcv(root, [1, 5, 6]),
    convert_uw_madison: lambda root: write_uw_madison(root, {"case1_day1": uw_scan(), "case2_day1": uw_scan()}),
    convert_word: lambda root: write_word(root, {"Tr": [2], "Val": [1], "Ts": [14]}),
}


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("convert", DOWNLOADS)
def test_folder_parent_and_zip_give_one_dataset_despite_litter(source, tmp_path, converted, convert):
    expected = converted(convert(DOWNLOADS[convert](source))).content()
    for path in list(snapshot(source)):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    shutil.copytree(source, source / "__MACOSX")
    archive = zipped(source)
    (source / "loop").symlink_to(source)
    before = snapshot(source.parent)
    for location in (source, str(source.parent), archive, tmp_path):  # the last also holds the earlier output
        assert converted(convert(location, overwrite=True)).content() == expected
    assert snapshot(source.parent) == before


@pytest.mark.parametrize(
    ("convert", "name", "cause"),
    [
        (convert_synapse, "averaged-training-images/DET0000101_avg.nii.gz", "another challenge"),
        (convert_synapse, "Reg-Training-Testing/Training-Training/a.nii.gz", "registration task"),
        (convert_synapse, "CervixRawData/Training/img/a.nii.gz", "cervix task"),
        (convert_synapse, "RawData/Testing/img/img0061.nii.gz", "none of BTCV's labelled scans"),
        (convert_acdc, "train/case_001_sliceED_0.npz", "MT-UNet.*official download"),
        (convert_acdc, "imagesTr/word_0002.nii.gz", "`convert word`"),
        (convert_word, "labelsTs/word_0014.nii.gz", "only WORD's test labels"),
        (convert_word, "WORD-V0.1.0.zip", "a zip file"),
        (convert_uw_madison, "notes.txt", "no file of this dataset.*train.csv"),
    ],
)
def test_wrong_download_is_named(source, refused, convert, name, cause):
    (source / name).parent.mkdir(parents=True)
    (source / name).touch()
    with refused(f"my download holds .*{cause}"):
        convert(source)


def test_two_copies_are_refused(source, refused):
    shutil.copytree(write_btcv(source / "a", [5]), source / "b")
    with refused("a/RawData.* and .*b/RawData.* the same file"):
        convert_synapse(source)


def test_missing_source_is_refused(source, refused):
    with refused("my download does not exist"):
        convert_word(source)


@pytest.mark.parametrize("name", ["../outside.txt", "a/../../outside.txt", "/outside.txt", "..\\outside.txt", "C:/a"])
def test_zip_entry_that_leaves_its_folder_is_refused(source, refused, name):
    with zipfile.ZipFile(path := zipped(write_btcv(source, [5])), "a") as archive:
        archive.writestr(zipfile.ZipInfo(name), "text")
    with refused("download.zip has an entry that leaves its folder"):
        convert_synapse(path)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"flag_bits": 1}, "is encrypted"),
        ({"file_size": 5 * 2**30}, "unpacks past the limit of 4 GiB a file"),
        ({"CRC": 0}, "img0005.nii.gz cannot be unpacked"),
    ],
)
def test_bad_zip_entry_is_refused(source, refused, claims, cause):
    with zipfile.ZipFile(path := zipped(write_btcv(source, [5])), "a") as archive:
        archive.writestr("last.txt", "text")  # so that the directory is written again
        for field, value in claims.items():
            setattr(archive.getinfo("my download/RawData/Training/img/img0005.nii.gz"), field, value)
    with refused(f"download.zip.*{cause}"):
        convert_synapse(path)


@pytest.mark.parametrize(("limit", "cause"), [("MAX_ZIP_BYTES", "unpacks past"), ("MAX_FILES", "limit of 1 files")])
def test_zip_past_a_total_limit_is_refused(source, refused, monkeypatch, limit, cause):
    monkeypatch.setattr(source_module, limit, 1)
    with refused(cause):
        convert_synapse(zipped(write_btcv(source, [5])))


def test_truncated_zip_is_refused(source, refused):
    path = zipped(write_btcv(source, [5]))
    path.write_bytes(path.read_bytes()[:-100])
    with refused("download.zip is neither a folder nor a whole zip"):
        convert_synapse(path)
