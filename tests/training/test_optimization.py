import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from nnunet_mamba.networks import CSMUNet
from nnunet_mamba.settings import Settings
from nnunet_mamba.training.muon import orthogonalised
from nnunet_mamba.training.optimization import Schedule, make_optimizer


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("polynomial", lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 40, 0.9)),
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40)),
    ],
)
def test_schedules_agree_with_torchs_after_the_warm_up(name, oracle):
    ours, theirs = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in range(2))
    schedule, reference = Schedule(ours, Settings(schedule=name, warmup_steps=3), 0.1, 4, 10), oracle(theirs)
    for step in range(40):
        schedule.step(*divmod(step, 10))
        assert ours.param_groups[0]["lr"] == pytest.approx(reference.get_last_lr()[0] * min(1, (step + 1) / 4))
        theirs.step()
        reference.step()


def test_scan_dynamics_and_scalars_do_not_decay():
    network = CSMUNet(1, 2, (32, 32), "small")
    decayed, exempt = make_optimizer(network, "adamw", 1e-3, 0.1).param_groups
    assert (decayed["weight_decay"], exempt["weight_decay"]) == (0.1, 0)
    scan, ids = network.basm[0].mamba.scan, set(map(id, exempt["params"]))
    assert {id(scan.log_decay), id(scan.skip), id(scan.modulation.log_retention)} <= ids
    assert id(scan.coefficients.weight) not in ids


@pytest.mark.parametrize("shape", [(16, 144), (144, 16), (64, 128)])
def test_orthogonalising_comes_near_the_polar_factor(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([[[1e-4]], [[1e3]]])
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalised(matrices) - left @ right, 2).max() < 0.3


def stepped(network, optimizers, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in network.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return network


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 48), nn.Linear(48, 16), nn.Linear(16, 48))


def test_muon_moves_as_torchs_does_and_leaves_vectors_to_adamw():
    start, ours, theirs = perceptron(), perceptron(), perceptron()
    matrices, vectors = ([p for p in theirs.parameters() if p.ndim == ndim] for ndim in (2, 1))
    muon = torch.optim.Muon(matrices, 1e-4, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    stepped(theirs, [muon, torch.optim.AdamW(vectors, 1e-4, weight_decay=0.5)], range(3))
    stepped(ours, [make_optimizer(ours, "muon", 1e-4, 0.5)], range(3))
    for before, found, expected in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (found - expected).norm() < (0.4 if before.ndim == 2 else 0.01) * (expected - before).norm()


def test_muon_resumes_exactly():
    network = perceptron()
    optimizer = make_optimizer(network, "muon", 0.01, 0.1)
    twin = copy.deepcopy(stepped(network, [optimizer], range(2)))
    resumed = make_optimizer(twin, "muon", 0.01, 0.1)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = stepped(network, [optimizer], range(2, 4)).state_dict()
    torch.testing.assert_close(stepped(twin, [resumed], range(2, 4)).state_dict(), expected, rtol=0, atol=0)
