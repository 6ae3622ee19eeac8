"""Our models under the rest of nnU-Net's commands."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from workspace import CSMUNET, EVIM, TRAINERS, edit_json, read_json


def mask(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def test_zips_prediction_ensembling_and_model_selection(workspace):
    workspace.configure(epochs=1, iterations_per_epoch=25, validation_iterations=1)
    cases, images = workspace.split()["val"], workspace.root / "images"
    images.mkdir()
    for case in cases:
        shutil.copy(workspace.raw / "imagesTr" / f"{case}_0000.nii.gz", images)
    elsewhere = {"nnUNet_results": workspace.root / "elsewhere", "nnUNet_raw": None, "nnUNet_preprocessed": None}

    for trainer in TRAINERS:
        workspace.train("--npz", trainer=trainer).succeeds()
        validation = workspace.model(trainer) / "fold_0" / "validation"
        assert read_json(validation / "summary.json")["foreground_mean"]["Dice"] > 0.3
        model, archive = ("-d", 999, "-c", "quick", "-f", 0, "-tr", trainer), workspace.root / "model.zip"
        workspace.run("nnUNetv2_export_model_to_zip", *model, "-o", archive).succeeds()
        workspace.run("nnUNetv2_install_pretrained_model_from_zip", archive, **elsewhere).succeeds()
        options = "-device", "cpu", "--save_probabilities", "-npp", 0, "-nps", 0
        output = workspace.root / trainer
        workspace.run("nnUNetv2_predict", "-i", images, "-o", output, *model, *options, **elsewhere).succeeds()
        for case in cases:
            assert (mask(output / f"{case}.nii.gz") == mask(validation / f"{case}.nii.gz")).mean() > 0.99

    folders, merged = [workspace.root / trainer for trainer in TRAINERS], workspace.root / "merged"
    workspace.run("nnUNetv2_ensemble", "-i", *folders, "-o", merged, "-np", 1).succeeds()
    probabilities = sum(np.load(folder / f"{cases[0]}.npz")["probabilities"] for folder in folders)
    assert np.array_equal(mask(merged / f"{cases[0]}.nii.gz"), probabilities.argmax(0))
    workspace.run("nnUNetv2_find_best_configuration", 999, "-c", "quick", "-f", 0, "-tr", EVIM, "-np", 1).succeeds()
    assert EVIM in (workspace.results / "inference_instructions.txt").read_text()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_pretrained_weights_carry_over_to_regions_with_an_ignore_label(workspace, trainer):
    workspace.configure(epochs=1)
    workspace.train(trainer=trainer).succeeds()
    source = workspace.checkpoint(trainer=trainer)["network_weights"]

    regions = {"labels": {"background": 0, "whole": [1, 2], "ring": 2, "ignore": 3}, "regions_class_order": [1, 2]}
    for folder in (workspace.raw, workspace.preprocessed):
        edit_json(folder / "dataset.json", lambda dataset: dataset.update(regions))
    workspace.configure("tuned", epochs=1, seed=2, learning_rate=1e-9)
    workspace.run("nnUNetv2_preprocess", "-d", 999, "-c", "2d", "-np", 1).succeeds()
    weights = workspace.model(trainer) / "fold_0" / "checkpoint_final.pth"
    workspace.train("-pretrained_weights", weights, trainer=trainer, configuration="tuned").succeeds()
    tuned = workspace.checkpoint(trainer=trainer, configuration="tuned")["network_weights"]
    assert [len(each["decoder.seg_layers.0.weight"]) for each in (source, tuned)] == [4, 2]
    for key in source:
        if key.endswith("weight") and "seg_layers" not in key:
            torch.testing.assert_close(tuned[key], source[key])


def test_a_length_suffix_sets_the_epochs(workspace):
    trainer = f"{CSMUNET}_3epochs"
    workspace.train(trainer=trainer).succeeds()
    checkpoint = workspace.checkpoint(trainer=trainer)
    assert (checkpoint["trainer_name"], checkpoint["current_epoch"]) == (trainer, 3)


def test_missing_encoder_weights_stop_a_new_run(workspace):
    workspace.configure(pretrained_encoder=str(workspace.root / "absent.safetensors"))
    assert "absent.safetensors" in workspace.train().is_refused()
    assert not list(workspace.model().rglob("*.pth"))
