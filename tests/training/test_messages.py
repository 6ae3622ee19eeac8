import os
import shutil

import pytest
import torch
from workspace import EVIM, edit_json

from nnunet_mamba.training import base, batches, preflight, resolution
from nnunet_mamba.training.progress import Progress


def test_unset_results_folder(workspace):
    assert "export nnUNet_results=" in workspace.train(nnUNet_results=None).is_refused()


def test_data_not_preprocessed(workspace):
    shutil.rmtree(workspace.preprocessed / "nnUNetPlans_2d")
    assert "nnUNetv2_preprocess -d 999 -plans_name nnUNetPlans -c quick" in workspace.train().is_refused()


def test_mistyped_setting(workspace):
    workspace.configure(epocs=3)
    message = workspace.train().is_refused()
    assert "nnUNetPlans.json: Unknown setting epocs. Did you mean epochs?" in message


def test_no_cuda(workspace):
    run = workspace.run("nnUNetv2_train", 999, "quick", 0, "-tr", EVIM, CUDA_VISIBLE_DEVICES="")
    assert "Add `-device cpu`" in run.is_refused()


def newer_nnunet():
    preflight.version = lambda _: "2.9.2"


def test_another_nnunet_is_refused_before_anything_is_written(workspace):
    assert "2.9.2 is installed. Run `pip install nnunetv2~=2.8.1`" in workspace.train(fault=newer_nnunet).is_refused()
    assert not workspace.model().exists()


def little_free_memory():
    resolution.available_memory = lambda: 2**20


def card_runs_out_of_memory():
    def train_step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    base.MambaTrainer.train_step = train_step


def cpu_runs_out_of_memory():
    base.MambaTrainer.train_step = lambda *_: torch.empty(2**55)


@pytest.mark.parametrize("fault", [little_free_memory, card_runs_out_of_memory, cpu_runs_out_of_memory])
def test_too_little_memory(workspace, fault):
    assert "lower memory_gb" in workspace.train(fault=fault).is_refused()


@pytest.mark.parametrize(
    ("words", "variables", "remedy"),
    [
        ([999, "quick", 0], {"nnUNet_preprocessed": None}, "export nnUNet_preprocessed="),
        ([998, "quick", 0], {}, "nnUNetv2_plan_and_preprocess -d 998"),
        ([999, "quick", 0, "-p", "other"], {}, "other.json does not exist"),
        ([999, "3d", 0], {}, "has no configuration 3d"),
        ([999, "quick", 0, "--val"], {}, "Finish the training with --c"),
        ([999, "quick", 0, "--val", "--c"], {}, "cannot be combined"),
        ([999, "quick", 0, "-tr", "nnUNetTrainerEVIM"], {}, "Ours are nnUNetTrainerEViM"),
    ],
)
def test_our_command_explains_what_nnunet_raises_before_a_trainer_exists(workspace, words, variables, remedy):
    run = workspace.run("nnunet-mamba", "train", "-tr", EVIM, "-device", "cpu", *words, **variables)
    assert remedy in run.is_refused()


def test_a_newer_format_is_refused_by_training_and_both_predictors(workspace):
    output = workspace.train().succeeds()
    assert not {"\r", "\x1b"} & set(output)  # no terminal, so no bar
    edit_json(workspace.model() / "plans.json", lambda plans: plans["nnunet_mamba"].update(format=99))
    folders = "-i", workspace.raw / "imagesTr", "-o", workspace.root / "out", "-m", workspace.model(), "-device", "cpu"
    for run in [
        workspace.train("--c"),
        workspace.run("nnUNetv2_predict_from_modelfolder", *folders, "-f", 0),
        workspace.run("nnunet-mamba", "predict", *folders),
    ]:
        assert "has format 99" in run.is_refused()


def one_core_only():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_respect_the_affinity(workspace):
    assert "1 threads, 0 workers" in workspace.train(fault=one_core_only, OMP_NUM_THREADS=None).succeeds()


@pytest.mark.parametrize(
    ("device", "cores", "ranks", "expected"),
    [("cpu", 2, 1, (2, 0)), ("cpu", 24, 1, (20, 4)), ("cuda", 4, 1, (1, 4)), ("cuda", 16, 4, (1, 4))],
)
def test_threads_and_workers_share_the_allowed_cores(monkeypatch, device, cores, ranks, expected):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(batches, "allowed_cpus", lambda: cores)
    monkeypatch.setattr(batches, "get_allowed_n_proc_DA", lambda: 12)
    assert batches.share_cores(torch.device(device), ranks) == expected


def test_a_terminal_shows_the_step_and_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)  # so that it redraws at every step
    assert list(Progress(2, 10, 3, shown=True).steps(2, "training", 3)) == [0, 1, 2]
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("epoch 3/10 training", "2/3", "left in all"))
