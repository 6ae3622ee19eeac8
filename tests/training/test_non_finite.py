import blosc2
import numpy as np
import pytest
from workspace import TRAINERS, same_weights


def poison(workspace, cases):
    for case in cases:
        path = str(workspace.preprocessed / "nnUNetPlans_2d" / f"{case}.b2nd")
        blosc2.asarray(np.full_like(blosc2.open(path, mode="r")[:], np.nan), urlpath=path, mode="w")


def test_a_bad_case_is_named_and_skipped(workspace):
    bad = workspace.split()["train"][0]
    poison(workspace, [bad])
    workspace.configure(iterations_per_epoch=10, validation_iterations=1)
    skipped = [line for line in workspace.train().succeeds().splitlines() if "Skipped a batch" in line]
    assert skipped
    assert all(bad in line for line in skipped)
    checkpoint = workspace.checkpoint()
    assert all(tensor.isfinite().all() for tensor in checkpoint["network_weights"].values())
    assert checkpoint["optimizer_state"]["state"][0]["step"] == 20 - len(skipped)


@pytest.mark.parametrize("iterations", [2, 50])
def test_lasting_faults_stop_the_run_and_keep_the_checkpoint(workspace, iterations):
    workspace.configure(epochs=1, iterations_per_epoch=iterations, validation_iterations=1, patch_size=[16, 16])
    workspace.train().succeeds()
    good = workspace.checkpoint()
    poison(workspace, workspace.split()["train"])
    workspace.configure(epochs=3, iterations_per_epoch=iterations, validation_iterations=1, patch_size=[16, 16])
    run = workspace.train("--c")
    assert "non-finite values, so training stops" in run.is_refused()
    assert run.output.count("Skipped a batch") == min(iterations, 20)
    assert same_weights(workspace.checkpoint("latest"), good)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_fp16_with_a_scaler_trains_and_resumes_in_another_precision(workspace, trainer):
    workspace.configure(epochs=1, precision="fp16", patch_size=[16, 16])
    assert "Skipped" not in workspace.train(trainer=trainer).succeeds()
    assert workspace.checkpoint(trainer=trainer)["grad_scaler_state"]["scale"] > 1
    workspace.configure(epochs=2, precision="bf16", patch_size=[16, 16])
    workspace.train("--c", trainer=trainer).succeeds()
    assert np.isfinite(workspace.checkpoint(trainer=trainer)["logging"]["train_losses"]).tolist() == [True, True]
