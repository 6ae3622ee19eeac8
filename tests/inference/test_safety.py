"""Bad input never becomes a mask, and never harms anything else."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from tiny_models import blobs, voxels, write_image, write_model

from nnunet_mamba.cli import main


def masks(tmp_path):
    return sorted(path.name for path in (tmp_path / "out").glob("*") if path.suffix != ".json")


def with_voxel(value):
    image = blobs()
    image[10, 10, 2] = value
    return image


def cut(path, keep=0.6):
    content = write_image(path, blobs()).read_bytes()
    path.write_bytes(content[: int(len(content) * keep)])


def cut_then_packed(path):
    path.write_bytes(gzip.compress(gzip.decompress(write_image(path, blobs()).read_bytes())[:-100]))


BAD_FILES = {
    "junk": ("bad_0000.nii.gz", lambda path: path.write_text("<html>Not found</html>"), "not a NIfTI"),
    "empty": ("bad_0000.nii.gz", Path.touch, "empty"),
    "folder": ("bad_0000.nii.gz", Path.mkdir, "is a folder"),
    "dead link": ("bad_0000.nii.gz", lambda path: path.symlink_to("gone"), "missing"),
    "truncated gz": ("bad_0000.nii.gz", cut, "truncated"),
    "truncated, then packed": ("bad_0000.nii.gz", cut_then_packed, "truncated"),
    "truncated nii": ("bad_0000.nii", cut, "truncated"),
    "truncated nrrd": ("bad_0000.nrrd", cut, "truncated"),
    "NaN, which ITK would hide": ("bad_0000.nii.gz", lambda path: write_image(path, with_voxel(np.nan)), "NaN"),
    "infinity": ("bad_0000.mha", lambda path: write_image(path, with_voxel(np.inf)), "infinite"),
    "4D": ("bad_0000.nii.gz", lambda path: write_image(path, sitk.JoinSeries([blobs()] * 2)), "four dimensions"),
    "metres": ("bad_0000.nii.gz", lambda path: write_image(path, blobs(spacing=(0.006, 0.001, 0.001))), "same unit"),
    "microns": ("bad_0000.nii.gz", lambda path: write_image(path, blobs(spacing=(6e3, 1e3, 1e3))), "same unit"),
}


@pytest.mark.parametrize(("name", "make", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_fails_alone_by_name_and_cause(name, make, cause, model, predict, tmp_path, capsys):
    for good in ("a", "z"):
        write_image(tmp_path / f"in/{good}_0000.nii.gz", blobs())
    make(tmp_path / "in" / name)
    assert predict(model) == 1
    (message,) = [line for line in capsys.readouterr().err.splitlines() if name in line]
    assert cause in message.partition(name)[2]
    assert masks(tmp_path) == ["a.nii.gz", "z.nii.gz"]


def test_a_one_channel_model_takes_files_as_people_name_them(model, predict, tmp_path):
    for name in ("a_0000.nii.gz", "scan.nii.gz", "word_0014.nii.gz", "word_0016.nii.gz", "plain 1.5T.nii", "b.nrrd"):
        write_image(tmp_path / "in" / name, blobs())
    shutil.copy(tmp_path / "in/scan.nii.gz", tmp_path / "in/LOUD.NII.GZ")
    for other in ("._scan.nii.gz", "notes.txt"):
        (tmp_path / "in" / other).write_text("not a scan")
    assert predict(model) == 0
    assert masks(tmp_path) == [
        f"{n}.nii.gz" for n in ("LOUD", "a", "b", "plain 1.5T", "scan", "word_0014", "word_0016")
    ]
    for name in masks(tmp_path):
        np.testing.assert_array_equal(voxels(tmp_path / "out" / name), voxels(tmp_path / "out/a.nii.gz"))


@pytest.mark.parametrize(
    ("channels", "names"),
    [(1, ["s_0000", "s_0001"]), (1, ["s", "s_0000"]), (2, ["s_0000"]), (2, ["s"]), (2, ["s_0000", "s_0002"])],
)
def test_a_wrong_channel_count_is_named(channels, names, predict, tmp_path, capsys):
    for name in names:
        write_image(tmp_path / f"in/{name}.nii.gz", blobs())
    assert predict(write_model(tmp_path / "model", channels=channels)) == 1
    assert f"{names[-1]}.nii.gz: the model takes {channels} input channel" in capsys.readouterr().err
    assert masks(tmp_path) == []


@pytest.mark.parametrize("second", [sitk.DICOMOrient(blobs(), "RPS"), blobs((5, 40, 40)), blobs(spacing=(3, 1, 1))])
def test_channels_must_share_a_grid(second, predict, tmp_path, capsys):
    write_image(tmp_path / "in/s_0000.nii.gz", blobs())
    write_image(tmp_path / "in/s_0001.nii.gz", second)
    assert predict(write_model(tmp_path / "model", channels=2)) == 1
    assert "does not lie on the grid of" in capsys.readouterr().err


def test_an_empty_or_missing_folder_is_an_error(model, predict, tmp_path, capsys):
    assert predict(model) == 1
    assert "in does not exist" in capsys.readouterr().err
    (tmp_path / "in").mkdir()
    assert predict(model) == 1
    assert "in has no image" in capsys.readouterr().err


def test_a_failed_write_leaves_nothing_and_continuing_redoes_only_what_is_missing(
    model, predict, tmp_path, monkeypatch
):
    for name in "abcd":
        write_image(tmp_path / f"in/{name}_0000.nii.gz", blobs())
    write = SimpleITKIO.write_seg

    def fill_the_disk_at_b(self, labels, path, properties):
        write(self, labels, path, properties)
        assert not (tmp_path / "out/b.nii.gz").exists()  # a kill at this moment leaves no mask either
        if path.endswith("b.nii.gz"):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(SimpleITKIO, "write_seg", fill_the_disk_at_b)
        assert predict(model) == 1
    assert masks(tmp_path) == ["a.nii.gz", "c.nii.gz", "d.nii.gz"]
    whole = (tmp_path / "out/a.nii.gz").read_bytes()
    (tmp_path / "out/.partial-0badf00d-b.nii.gz").write_bytes(whole[:200])  # as our kill leaves it
    (tmp_path / "out/c.nii.gz").write_bytes(whole[:200])  # as nnU-Net's does
    os.utime(tmp_path / "out/a.nii.gz", (0, 0))
    assert predict(model, "--continue_prediction") == 0
    assert [(tmp_path / "out" / name).read_bytes() for name in masks(tmp_path)] == [whole] * 4
    assert (tmp_path / "out/a.nii.gz").stat().st_mtime == 0
    assert predict(model, "--continue_prediction", "--save_probabilities") == 0
    assert len(masks(tmp_path)) == 12


@pytest.mark.parametrize("link", ["folder", "file"])
def test_inputs_are_never_overwritten(link, model, predict, tmp_path, capsys):
    scan = write_image(tmp_path / "out/scan.nii.gz", blobs())
    before = scan.read_bytes()
    if link == "folder":
        (tmp_path / "in").symlink_to(scan.parent)
    else:
        (tmp_path / "in").mkdir()
        (tmp_path / "in/scan_0000.nii.gz").symlink_to(scan)
    assert predict(model) == 1
    assert "holds the input" in capsys.readouterr().err
    assert scan.read_bytes() == before


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def flip_a_bit(path, checkpoint):
    content = bytearray(path.read_bytes())
    content[content.index(next(iter(checkpoint["network_weights"].values())).numpy().tobytes())] ^= 1
    path.write_bytes(content)


def resave(**changes):
    return lambda path, checkpoint: torch.save(checkpoint | changes, path)


def poison(path, checkpoint):
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"][0] = np.nan
    torch.save(checkpoint, path)


BAD_CHECKPOINTS = {
    "code": (lambda path, checkpoint: torch.save(checkpoint | {"x": Touch(path.with_name("ran"))}, path), "run code"),
    "truncated": (lambda path, _: path.write_bytes(path.read_bytes()[:-500]), "damaged"),
    "flipped bit": (flip_a_bit, "damaged"),
    "bare weights": (lambda path, checkpoint: torch.save(checkpoint["network_weights"], path), "not a checkpoint"),
    "another network": (resave(network_weights={}), "does not fit"),
    "another configuration": (resave(init_args={"configuration": "3d"}), "lacks the configuration 3d"),
    "unknown trainer": (resave(trainer_name="Mine"), "Mine, is not installed"),
    "NaN weights": (poison, "not finite"),
    "unfinished": (lambda path, _: path.rename(path.with_name("checkpoint_best.pth")), "fold_0/checkpoint_best.pth"),
}


@pytest.mark.parametrize(("spoil", "cause"), BAD_CHECKPOINTS.values(), ids=BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_refused_and_its_code_never_runs(spoil, cause, predict, tmp_path, capsys):
    path = write_model(tmp_path / "model") / "fold_0/checkpoint_final.pth"
    spoil(path, torch.load(path, weights_only=False))
    write_image(tmp_path / "in/scan.nii.gz", blobs())
    assert predict(tmp_path / "model") == 1
    assert cause in capsys.readouterr().err
    assert masks(tmp_path) == []
    assert not path.with_name("ran").exists()


def test_finding_a_model_by_nnunets_flags_and_sharing_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    model = write_model(tmp_path / "Dataset001_Tiny/nnUNetTrainer__nnUNetPlans__tiny", folds=(0, 5, "all", "0_old"))
    for name in "abc":
        write_image(tmp_path / f"in/{name}_0000.nii.gz", blobs())
    command = ["predict", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "-d", "1", "-npp", "2", "-nps", "2"]
    assert main([*command, "-c", "2d"]) == 1
    assert "-tr nnUNetTrainer -p nnUNetPlans -c tiny" in capsys.readouterr().err
    assert main([*command, "-c", "tiny", "-f", "0", "1"]) == 1
    assert "for fold 1" in capsys.readouterr().err
    assert main([*command, "-c", "tiny", "-num_parts", "2", "-part_id", "0"]) == 0
    printed = capsys.readouterr()
    assert "2 fold(s)" in printed.out
    assert "2.0/2 scans" in printed.err
    assert masks(tmp_path) == ["a.nii.gz", "c.nii.gz"]
    for name in ("plans.json", "dataset.json"):
        assert json.loads((tmp_path / "out" / name).read_text()) == json.loads((model / name).read_text())
