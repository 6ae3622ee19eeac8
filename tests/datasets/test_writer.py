import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from generated_downloads import uw_scan, write_acdc, write_btcv, write_uw_madison, write_word
from PIL import Image

from nnunet_mamba.cli import main
from nnunet_mamba.datasets import Case, Dataset, Scan, convert_synapse, write_dataset
from nnunet_mamba.datasets.dataset import LAS
from nnunet_mamba.io.overlay import label_colour

LABELS = np.zeros((3, 192, 192), np.uint8)
LABELS[1, 150:, :40] = 1


def dataset_of(load):
    return Dataset("Toy", "MRI", ["lesion"], [Case("a", "a", load)], "A block in a corner.")


def test_writes_into_a_given_folder_with_no_variable(tmp_path, monkeypatch, converted):
    monkeypatch.delenv("nnUNet_raw")
    scan = Scan(LABELS.astype(np.float32), LABELS, (1, 1, 2), direction=LAS)
    dataset = converted(write_dataset(dataset_of(lambda: scan), 5, raw_folder=tmp_path / "elsewhere"))
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["Dataset005_Toy"]
    assert dataset.json["conversion"]["organs"] == {"lesion": {"cases": 1, "mean_ml": 3.4}}
    tile = np.array(Image.open(dataset.folder / "contact_sheet.png"))[-192:, :192]
    rows, columns = np.nonzero((tile == label_colour(1)).all(axis=-1))
    assert (rows.max(), columns.max()) == (41, 39)  # the patient's front is at the top


@pytest.mark.parametrize(
    ("existing", "overwrite", "cause"),
    [
        ("nnUNet_raw/Dataset017_Synapse", False, "Dataset017_Synapse exists"),
        ("nnUNet_results/Dataset017_Synapse", False, "Dataset017_Synapse exists"),
        ("nnUNet_raw/Dataset017_Mine", True, "id 17 belongs to .*Dataset017_Mine"),
        ("nnUNet_preprocessed/Dataset017_Mine", True, "id 17 belongs to .*Dataset017_Mine"),
    ],
)
def test_taken_id_is_refused(source, tmp_path, refused, existing, overwrite, cause):
    (tmp_path / existing).mkdir(parents=True)
    with refused(cause):
        convert_synapse(write_btcv(source, [5]), overwrite=overwrite)


def test_overwriting_leaves_no_old_case_and_names_stale_folders(source, tmp_path, converted):
    convert_synapse(write_btcv(source / "a", [5]))
    (tmp_path / "nnUNet_preprocessed/Dataset017_Synapse").mkdir(parents=True)
    dataset = converted(convert_synapse(write_btcv(source / "b", [6]), overwrite=True))
    assert dataset.names("imagesTr") == ["img0006"]
    assert "nnUNet_preprocessed/Dataset017_Synapse was made from an earlier conversion" in dataset.notes


def test_interrupted_overwrite_keeps_the_earlier_dataset(raw, converted):
    def interrupt():
        raise KeyboardInterrupt

    earlier = converted(write_dataset(dataset_of(lambda: Scan(LABELS, LABELS, (1, 1, 1))), 5))
    content = earlier.content()
    with pytest.raises(KeyboardInterrupt):
        write_dataset(dataset_of(interrupt), 5, overwrite=True)
    assert (list(raw.iterdir()), earlier.content()) == ([earlier.folder], content)


def test_source_is_never_overwritten(raw, refused):
    source = write_btcv(raw / "Dataset017_Synapse", [5])
    with refused("replacing that would delete it"):
        convert_synapse(source, overwrite=True)


@pytest.mark.parametrize(("options", "cause"), [({"dataset_id": 1000}, "1 to 999"), ({"workers": 0}, "at least 1")])
def test_bad_option_is_refused(source, refused, options, cause):
    with refused(cause):
        convert_synapse(write_btcv(source, [5]), **options)


@pytest.mark.parametrize(
    ("name", "write", "options", "line"),
    [
        ("synapse", lambda root: write_btcv(root, [1, 5, 6]), ["--organs", "13"], "left_adrenal_gland"),
        ("acdc", lambda root: write_acdc(root, [1, 2, 4]), ["--split", "acdc_ssl4mis"], "published split: 2/2"),
        ("uw-madison", lambda root: write_uw_madison(root, {"case1_day1": uw_scan()}), ["--regions"], "as regions"),
        ("word", lambda root: write_word(root, {"Tr": [2, 3]}), ["--workers", "1"], "Absent test cases (30)"),
    ],
)
def test_command_and_script(source, raw, capsys, name, write, options, line):
    arguments = [str(write(source)), "-d", "44", *options]
    assert main(["convert", name, *arguments]) == 0
    summary = capsys.readouterr().out
    assert line in summary
    assert re.search(r"Next: nnUNetv2_plan_and_preprocess -d 44 -c 2d -np [1-8] -npfp [1-8] --verify\w+\n$", summary)
    assert main(["convert", name, *arguments]) == 1
    assert "--overwrite" in capsys.readouterr().err
    shutil.rmtree(raw)
    script = Path(__file__).parents[2] / f"dataset_conversion/convert_{name.replace('-', '_')}.py"
    assert subprocess.check_output([sys.executable, script, *arguments], text=True) == summary


def test_nnunet_verifies_regions_and_mixed_sizes(source, raw):
    write_uw_madison(source, {"case1_day1": uw_scan(), "case2_day1": uw_scan((24, 24, 8))})
    assert main(["convert", "uw-madison", str(source), "--regions"]) == 0
    check = "from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity as verify"
    command = [sys.executable, "-c", f"{check}; verify({str(raw / 'Dataset601_UWMadison')!r}, 1)"]
    report = subprocess.check_output(command, text=True)
    assert "most likely OK" in report
    assert "mismatch" not in report
