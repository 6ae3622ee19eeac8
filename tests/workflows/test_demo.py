"""The one test in which every nnU-Net command starts in a fresh interpreter, as a user's does."""

import re

from commands import Command

from nnunet_mamba.datasets.phantom import phantom_dataset
from nnunet_mamba.workflows import demo

UNSET = dict.fromkeys(["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])


def shortened():
    demo.phantom_dataset = lambda: phantom_dataset(10, (3, 32, 32))
    demo._PHANTOM = {"epochs": 1, "iterations_per_epoch": 70, "batch_size": 4}


def test_both_networks_learn_the_phantom(tmp_path):
    output = Command("nnunet-mamba", "demo", "-o", tmp_path / "my demo", fault=shortened, **UNSET).succeeds()
    assert "synthetic phantom" in output
    scores = re.findall(r"nnUNetTrainer\w+ +(0\.\d+) +report: (.+)", output)
    assert len(scores) == 2
    for dice, report in scores:
        assert float(dice) > 0.5
        assert "crescent" in (tmp_path / report).read_text()


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "is not empty" in Command("nnunet-mamba", "demo", "-o", tmp_path).is_refused()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
