import signal

import pytest
import torch
from workspace import contents, edit_json, read_json, same_weights


def test_a_new_training_sets_the_earlier_run_aside_and_validation_moves_nothing(workspace):
    fold = workspace.model() / "fold_0"
    workspace.train().succeeds()
    (log,) = fold.glob("training_log*")
    workspace.train("--val").succeeds()
    assert not (fold / "previous").exists()
    earlier = contents(fold)

    workspace.configure(learning_rate=0.001)
    output = workspace.train().succeeds()
    (moved,) = (fold / "previous").iterdir()
    assert str(moved) in output
    assert earlier.items() <= contents(moved).items()
    assert (moved / log.name).exists()
    assert read_json(moved / "plans.json")["configurations"]["quick"]["nnunet_mamba"]["learning_rate"] == 0.005


def test_contradicting_settings_are_refused_before_anything_is_touched(workspace):
    workspace.train().succeeds()
    before = contents(workspace.model())
    workspace.configure(overlap_loss="jaccard", evim={"slot": "lpa"})
    for run in (workspace.train("--c"), workspace.train(fold=1)):
        message = run.is_refused()
        assert "overlap_loss was dice and is now jaccard" in message
        assert "evim.slot was evim and is now lpa" in message
    assert "evim.slot was evim and is now lpa" in workspace.train("--val").is_refused()

    workspace.configure()
    edit_json(workspace.preprocessed / "nnUNetPlans.json", lambda p: p["configurations"]["2d"].update(spacing=[2, 2]))
    assert "spacing differs" in workspace.train(fold=1).is_refused()
    assert contents(workspace.model()) == before


def test_fitted_sizes_are_logged_and_hold_for_resuming_and_later_folds(workspace):
    def stored_batch():
        return read_json(workspace.model() / "plans.json")["configurations"]["quick"]["batch_size"]

    edit_json(workspace.preprocessed / "nnUNetPlans.json", lambda p: p["configurations"]["2d"].update(batch_size=64))
    workspace.configure(batch_size=None, patch_size=None, memory_gb=0.1, epochs=1)
    output = workspace.train().succeeds()
    fitted = stored_batch()
    assert 2 <= fitted < 64
    assert f"patch_size [40, 48], batch_size {fitted}" in output
    workspace.configure(batch_size=None, patch_size=None, memory_gb=8, epochs=2)
    for flags, fold in [(["--c"], 0), ([], 1)]:
        assert f"patch_size [40, 48], batch_size {fitted}" in workspace.train(*flags, fold=fold).succeeds()
    assert stored_batch() == fitted


def test_one_fold_has_one_owner_until_that_is_killed(workspace):
    workspace.configure(epochs=1000)
    first = workspace.train().wait_for("Epoch 1")
    assert "Another process is using" in workspace.train().is_refused()
    assert not (workspace.model() / "fold_0" / "previous").exists()
    first.signal_group(signal.SIGKILL)
    assert first.status == -signal.SIGKILL
    workspace.configure(epochs=workspace.checkpoint("latest")["current_epoch"] + 1)
    workspace.train("--c").succeeds()


def test_five_folds_start_at_once_even_without_a_splits_file(workspace):
    (workspace.preprocessed / "splits_final.json").unlink()
    workspace.configure(epochs=1, iterations_per_epoch=1)
    for run in [workspace.train(fold=fold) for fold in range(5)]:
        run.succeeds()
    validated = sorted(path.name for path in workspace.model().glob("fold_*/validation/*.nii.gz"))
    assert validated == sorted(path.name for path in (workspace.raw / "labelsTr").iterdir())


@pytest.mark.parametrize("fold", [5, 17])
def test_a_fold_that_the_splits_lack_is_refused(workspace, fold):
    assert f"splits_final.json has no fold {fold}" in workspace.train(fold=fold).is_refused()
    assert not workspace.results.exists()


def test_fold_all_calls_its_dice_a_training_score(workspace):
    output = workspace.train(fold="all").succeeds()
    assert "Mean Dice on the training cases (a training score)" in output
    assert "Mean Validation Dice" not in output


def test_a_seed_repeats_a_run_whatever_the_workers_and_no_seed_does_not(workspace):
    def trained(workers, seed):
        workspace.configure(seed=seed, iterations_per_epoch=6)
        workspace.train(nnUNet_n_proc_DA=workers).succeeds()
        return workspace.checkpoint()

    assert same_weights(trained(0, seed=3), trained(2, seed=3))
    assert not same_weights(trained(0, seed=None), trained(0, seed=None))


def test_a_model_of_format_1_resumes_with_the_layers_that_it_had(workspace):
    options = {"filter_generator": True, "cosine_attention": False}

    def to_format_1(plans):
        block, chosen = plans["configurations"]["quick"]["nnunet_mamba"], plans["nnunet_mamba"]["request"]["chosen"]
        plans["nnunet_mamba"]["format"] = 1
        del block["placement"]
        for name in options:
            del block["evim"][name], chosen[f"evim.{name}"]

    workspace.configure(epochs=1, evim=options)
    workspace.train().succeeds()
    edit_json(workspace.model() / "plans.json", to_format_1)
    to_format_1((checkpoint := workspace.checkpoint())["init_args"]["plans"])
    torch.save(checkpoint, workspace.model() / "fold_0" / "checkpoint_final.pth")
    workspace.configure(epochs=2)
    workspace.train("--c").succeeds()
    resumed = workspace.checkpoint()
    block = resumed["init_args"]["plans"]["configurations"]["quick"]["nnunet_mamba"]
    assert (resumed["current_epoch"], block["placement"]) == (2, "nnunet")
    assert block["evim"].items() >= options.items()
