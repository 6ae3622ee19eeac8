import os
import resource
import signal
import time

import psutil
import pytest
import torch
from workspace import same_weights

from nnunet_mamba.training import checkpoints


def saving_with(accident):
    """From the third epoch's checkpoint on, `accident(file)` comes before each save."""
    save = torch.save

    def faulty_save(checkpoint, file):
        if checkpoint["current_epoch"] >= 3:
            accident(file)
        save(checkpoint, file)

    torch.save = faulty_save
    checkpoints.SaveTimer.due = lambda *_: True


def killed_while_saving():
    def die(file):
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    saving_with(die)


def disk_fills_up():
    saving_with(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))


def test_resuming_after_a_kill_or_a_full_disk_ends_as_an_unbroken_run_does(workspace):
    workspace.configure(epochs=4)
    fold = workspace.model() / "fold_0"
    assert workspace.train(fault=killed_while_saving).status == -signal.SIGKILL
    assert list(fold.glob(".partial*"))
    assert "could not be written" in workspace.train("--c", fault=disk_fills_up).is_refused()
    assert workspace.checkpoint("latest")["current_epoch"] == 2
    workspace.train("--c").succeeds()
    assert not list(fold.glob(".partial*"))
    resumed = workspace.checkpoint()
    workspace.train().succeeds()
    assert same_weights(resumed, workspace.checkpoint())
    assert resumed["logging"]["train_losses"] == workspace.checkpoint()["logging"]["train_losses"]


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    while alive := [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("number", "to_group", "workers"),
    [(signal.SIGTERM, False, 0), (signal.SIGTERM, True, 1), (signal.SIGINT, True, 1), (signal.SIGKILL, False, 1)],
)
def test_a_signal_leaves_a_checkpoint_and_no_worker(workspace, number, to_group, workers):
    workspace.configure(epochs=1000, iterations_per_epoch=5)
    run = workspace.train(nnUNet_n_proc_DA=workers).wait_for("Epoch 1")
    helpers = psutil.Process(run.process.pid).children(recursive=True)
    assert bool(helpers) == bool(workers)
    (os.killpg if to_group else os.kill)(run.process.pid, number)
    assert run.status == (-number if number == signal.SIGKILL else 128 + number), run.output
    assert "Traceback" not in run.output
    assert_all_end(helpers)

    finished = workspace.checkpoint("latest")["current_epoch"]
    workspace.configure(epochs=finished + 1, iterations_per_epoch=5)
    assert f"Epoch {finished}" in workspace.train("--c").succeeds()
    assert len(workspace.checkpoint()["logging"]["train_losses"]) == finished + 1


def test_a_slow_save_is_put_off_but_never_past_ten_minutes(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: clock[0])
    timer, saves = checkpoints.SaveTimer(), []
    for _ in range(100):
        clock[0] += 70
        if timer.due(70):
            saves.append(clock[0])
            with timer:
                clock[0] += 30
    gaps = torch.tensor(saves).diff()
    assert gaps.min() > 400
    assert gaps.max() <= 600


def test_non_finite_weights_never_replace_a_checkpoint(tmp_path):
    path = tmp_path / "checkpoint_latest.pth"
    path.write_bytes(b"good")
    with pytest.raises(ValueError, match="no longer finite"):
        checkpoints.write_checkpoint(path, {"network_weights": {"weight": torch.tensor([1, torch.inf])}})
    assert path.read_bytes() == b"good"
