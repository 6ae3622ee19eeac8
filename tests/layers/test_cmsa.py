"""CS-MUNet's Eq. 12 to 15."""

import naive_layers as naive
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor

from nnunet_mamba.layers.cmsa import CMSA, ChannelScan

LAMBDA = 0.95


def channel_scan(x, w, groups):
    y = np.zeros_like(x)
    cap, length = LAMBDA * naive.sigmoid(w.cap_logit), x.shape[1] // groups
    for sample, group in np.ndindex(len(x), groups):  # Eq. 12
        decays, writes = [], []
        for k in range(length):
            u = x[sample, group * length + k]
            descriptor = naive.silu(w.describe.weight @ [u.mean(), np.sqrt(u.var() + 1e-6)] + w.embedding[group, k])
            step, B, C = np.split(w.coefficients.weight @ descriptor + w.coefficients.bias, [1, 9])
            delta = naive.softplus(step)
            decays.append(np.clip(np.exp(-delta * np.exp(w.log_decay)), 0, LAMBDA))  # Eq. 13
            writes.append(np.outer(delta * B, u))
            h = writes[k].copy()
            for j in range(k):
                h += np.clip(np.prod(decays[j + 1 :], axis=0), 0, cap)[:, None] * writes[j]  # Eq. 14
            y[sample, group * length + k] = (C @ h).reshape(u.shape) + w.skip * u
    return y


@each_geometry
def test_cmsa_follows_equations_12_to_14(level, grid):
    block, x = randomised(CMSA(level, 5, 12, ChannelScan(12, 2))), features(5, grid)
    w = Weights(block)
    u = naive.silu(naive.batch_norm(naive.pointwise(x, w.project[0]), w.project[1]))
    restored = naive.batch_norm(naive.pointwise(channel_scan(u, w.mixer, 2), w.restore[0]), w.restore[1])
    assert_matches(block(tensor(x)), x + restored)


@pytest.mark.parametrize("slower", [0, 3, 12], ids=["free", "partly-clipped", "all-clipped"])
@pytest.mark.parametrize("groups", [1, 4])
def test_channel_scan_clips_decays_and_their_products(groups, slower):
    scan, x = randomised(ChannelScan(32, groups)), features(32, (2, 3))
    with torch.no_grad():
        scan.log_decay -= slower
        scan.skip *= 0.1
    assert_matches(scan(tensor(x)), channel_scan(x, Weights(scan), groups))


def state_of(scan, u):
    """h of one state, with Δ·B fixed at 1."""
    with torch.no_grad():
        scan.coefficients.weight.zero_()
        scan.coefficients.bias.zero_()
        scan.coefficients.bias[[0, 1, 9]] = tensor([np.log(np.expm1(1)), 1, 1])
        scan.skip.zero_()
        return scan(tensor(u)[None, :, None, None]).flatten().numpy()


def with_decay(log_decay, cap_logit):
    scan = ChannelScan(128, 1)
    torch.nn.init.constant_(scan.log_decay, log_decay)
    torch.nn.init.constant_(scan.cap_logit, cap_logit)
    gain = 1 + np.minimum(LAMBDA * naive.sigmoid(cap_logit), LAMBDA ** np.arange(1, 1000)).sum()
    return scan, gain


@given(st.floats(-20, 5), st.floats(-10, 20), st.floats(-3, 3))
def test_the_state_is_bounded_by_the_largest_input_so_far(log_decay, cap_logit, offset):
    scan, gain = with_decay(log_decay, cap_logit)
    u = offset + np.random.default_rng(0).normal(size=128)
    assert gain <= 1 / (1 - LAMBDA)
    assert (np.abs(state_of(scan, u)) <= 1.0001 * gain * np.maximum.accumulate(np.abs(u))).all()


def test_the_bound_is_reached():
    scan, gain = with_decay(-20, 1)
    assert state_of(scan, np.ones(128))[-1] == pytest.approx(gain, rel=0.01)


def test_equation_15_as_printed_fails_after_an_input_ends():
    scan, _ = with_decay(-20, 1)
    assert state_of(scan, np.eye(128)[0])[1] > 0.5  # u is 0 here, and so is the paper's bound


def test_groups_must_divide_the_width():
    with pytest.raises(ValueError, match="multiple of its 5 groups"):
        ChannelScan(32, 5)
