import copy

import pytest
import torch
from torch import nn

from nnunet_mamba.training.guard import GuardedStep


def guarded(scaler=None, synchronised=False):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1))
    if synchronised:
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    optimizer = torch.optim.AdamW(network.parameters())
    return network, optimizer, GuardedStep(network, optimizer, scaler)


def state(network, optimizer):
    return copy.deepcopy([network.state_dict(), optimizer.state_dict()["state"]])


def nan_input(network):
    return network(torch.full((2, 1, 5, 5), torch.nan)).mean()


def infinite_loss(network):
    return network(torch.randn(2, 1, 5, 5)).mean() + torch.inf


def nan_gradient(network):
    return (network(torch.randn(2, 1, 5, 5)) * 0).sqrt().mean()


def overflowing_statistics(network):
    return network(1e25 * torch.randn(2, 1, 5, 5)).nan_to_num(0, 0, 0).mean()


def sound(network):
    return network(torch.randn(2, 1, 5, 5)).square().mean()


@pytest.mark.parametrize("synchronised", [False, True])
@pytest.mark.parametrize("fault", [nan_input, infinite_loss, nan_gradient, overflowing_statistics])
def test_a_bad_batch_changes_nothing(fault, synchronised):
    network, optimizer, step = guarded(synchronised=synchronised)
    assert step(lambda: sound(network)) > 0
    before = state(network, optimizer)
    assert step(lambda: fault(network)) is None
    torch.testing.assert_close(state(network, optimizer), before, rtol=0, atol=0)
    assert step(lambda: sound(network)) > 0


@pytest.mark.parametrize("gain", [1, 1e4])
def test_a_sound_batch_takes_nnunets_clipped_step(gain):
    (network, _, step), (twin, optimizer, _) = guarded(), guarded()
    for image in torch.randn(3, 2, 1, 5, 5):
        step(lambda image=image: gain * network(image).square().mean())
        optimizer.zero_grad()
        (gain * twin(image).square().mean()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 12)
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def half_precision_loss(network):
    with torch.autocast("cpu", torch.float16):
        return network(torch.randn(2, 1, 5, 5)).float().square().mean()


def test_the_scalers_overflows_are_no_faults():
    scaler = torch.GradScaler("cpu", init_scale=2.0**30)
    network, optimizer, step = guarded(scaler)
    losses = [step(lambda: half_precision_loss(network)) for _ in range(25)]
    assert None not in losses
    assert scaler.get_scale() < 2**20
    assert 0 < optimizer.state[network[0].weight]["step"] < 25


def test_a_bad_batch_leaves_the_scale_alone():
    scaler = torch.GradScaler("cpu", init_scale=64)
    network, _, step = guarded(scaler)
    assert step(lambda: nan_input(network)) is None
    assert scaler.get_scale() == 64
    assert step(lambda: half_precision_loss(network)) > 0


def test_gradients_that_no_scale_mends_become_faults():
    network, _, step = guarded(torch.GradScaler("cpu", init_scale=4))
    assert [step(lambda: nan_gradient(network)) for _ in range(4)] == [0, 0, None, None]
