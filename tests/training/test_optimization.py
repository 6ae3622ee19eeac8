import pytest
import torch
from torch.optim import lr_scheduler

from nnunet_mamba.networks import CSMUNet
from nnunet_mamba.settings import Settings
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
