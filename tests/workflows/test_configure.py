import json
import re
import shlex

import pytest
import SimpleITK as sitk
from workspace import EVIM, QUICK, edit_json, read_json


def configure(workspace, configurations, *flags):
    file = workspace.root / "my experiments.json"
    file.write_text(json.dumps({"configurations": configurations}), encoding="utf-8-sig")  # as Notepad may save it
    return workspace.run("nnunet-mamba", "configure", "-d", 999, file, *flags)


def test_the_listed_commands_run_a_fixed_size_protocol_and_give_masks_on_the_original_grid(workspace):
    protocol = {
        "inherits_from": "2d",
        "preprocessor_name": "FixedSizePreprocessor",
        "slice_size": [32, 32],
        "nnunet_mamba": QUICK | {"network": "evim", "sampling": "slices", "augmentation": "paper", "passes": 0.3},
    }
    output = configure(workspace, {"whole": protocol}).succeeds()
    assert re.search(r"# 1\.\d\d M parameters, 0\.\d\d GFLOPs", output)
    preprocess, train = (shlex.split(line, comments=True) for line in output.splitlines()[1:])
    workspace.run(*preprocess, "-np", 1).succeeds()
    workspace.run(*train, "-device", "cpu").succeeds()
    assert len(list((workspace.preprocessed / "nnUNetPlans_2d").glob("*.pkl"))) == 10
    assert workspace.checkpoint(configuration="whole")["current_epoch"] == 3  # 0.3 of 32 slices, 4 an epoch

    words = "-i", workspace.raw / "imagesTr", "-o", workspace.root / "out", "-d", 999, "-c", "whole", "-f", 0
    workspace.run("nnUNetv2_predict", *words, "-tr", EVIM, "-device", "cpu", "-npp", 0, "-nps", 0).succeeds()
    for case in workspace.split()["val"]:
        folders = workspace.root / "out", workspace.model(configuration="whole") / "fold_0" / "validation"
        reference, *masks = (sitk.ReadImage(each / f"{case}.nii.gz") for each in (workspace.raw / "labelsTr", *folders))
        assert all(mask.IsSameImageGeometryAs(reference) for mask in masks)
        assert (sitk.GetArrayFromImage(masks[0]) == sitk.GetArrayFromImage(masks[1])).mean() > 0.99


def test_it_runs_twice_but_replaces_a_different_configuration_only_when_asked(workspace):
    def own(epochs):
        return {"mine": {"inherits_from": "quick", "nnunet_mamba": {"epochs": epochs, "network": "evim"}}}

    plans = workspace.preprocessed / "nnUNetPlans.json"
    assert configure(workspace, own(5)).succeeds() == configure(workspace, own(5)).succeeds()
    assert "has a different mine already" in configure(workspace, own(6)).is_refused()
    assert read_json(plans)["configurations"].items() >= own(5).items()
    configure(workspace, own(6), "--overwrite").succeeds()
    assert read_json(plans)["configurations"].items() >= own(6).items()


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("a", {"inherits_from": "2d", "nnunet_mamba": {"sead": 1}}, "configuration a: Unknown setting sead"),
        ("a", {"inherits_from": "4d"}, "has no configuration 4d"),
        ("a", {}, "needs a configuration to build on"),
        ("../a", {"inherits_from": "2d"}, "cannot name a folder"),
        ("a", {"inherits_from": "2d", "spacing": [9, 9], "data_identifier": "nnUNetPlans_2d"}, "is in use"),
    ],
)
def test_a_bad_file_leaves_the_plans_alone(workspace, name, own, message):
    plans = workspace.preprocessed / "nnUNetPlans.json"
    before = plans.read_bytes()
    assert message in configure(workspace, {name: own}).is_refused()
    assert plans.read_bytes() == before


def test_a_shipped_file_is_found_by_name(workspace):
    def plan_for_large_slices(plans):
        plans["configurations"]["2d"]["architecture"]["arch_kwargs"]["strides"] = [[1, 1]] + [[2, 2]] * 6

    edit_json(workspace.preprocessed / "nnUNetPlans.json", plan_for_large_slices)
    output = workspace.run("nnunet-mamba", "configure", "-d", 999, "csmunet_word").succeeds()
    assert "nnUNetv2_preprocess -d 999" in output
    cost = re.search(r"(\S+) M parameters, (\S+) GFLOPs", output).groups()
    assert list(map(float, cost)) == pytest.approx([52.22, 38.8], rel=0.02)  # the paper's figures
    assert "evim_table3" in workspace.run("nnunet-mamba", "configure", "-d", 999, "table9").is_refused()
