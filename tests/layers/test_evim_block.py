"""The hybrid paper's Eq. 1 to 5, and the block around them."""

import naive_layers as naive
import numpy as np
import pytest
import torch
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor

from nnunet_mamba.layers.evim import HSMSSD, EViMBlock
from nnunet_mamba.layers.level import Level


def hsm_ssd(x, w, level, gate=naive.sigmoid):
    projected = naive.pointwise(x, w.coefficients[0])  # Eq. 1
    filtered = naive.depthwise(projected, w.coefficients[1], naive.window(level, 3))  # Eq. 2
    outputs = []
    for sample, coefficients in zip(x, filtered, strict=True):
        X = sample.reshape(len(sample), -1).T
        B, C, delta = np.split(coefficients.reshape(len(coefficients), -1).T, 3, axis=1)
        A = naive.softmax(np.exp(w.log_sharpness) * delta, axis=0)  # Eq. 2, over the tokens
        H = sum(np.outer(A[token] * B[token], X[token]) for token in range(len(X)))  # Eq. 3
        h, z = np.split(H @ w.to_gated.weight.T, 2, axis=1)
        h = (h * gate(z) + w.skip * h) @ w.from_gated.weight.T  # Eq. 4
        outputs.append((C @ h).T.reshape(sample.shape))  # Eq. 5
    return np.stack(outputs)


def evim_block(x, w, level):
    def local(x, w):
        return naive.batch_norm(naive.depthwise(x, w[0], naive.window(level, 3)), w[1])

    def mixing(x, w):
        return naive.batch_norm(hsm_ssd(naive.layer_norm(x, w[0]), w[1], level), w[2])

    def ffn(x, w):
        hidden = naive.pointwise_norm_relu(x, w[0], w[1])
        assert hidden.shape[1] == 4 * x.shape[1]
        return naive.batch_norm(naive.pointwise(hidden, w[3]), w[4])

    for index, branch in enumerate([local, mixing, local, ffn]):
        gate = naive.by_channel(naive.sigmoid(w.gate_logits[index]), x)
        x = (1 - gate) * x + gate * branch(x, w.branches[index])
    return x


@each_geometry
@pytest.mark.parametrize("gate", ["sigmoid", "silu"])
def test_hsm_ssd_follows_equations_1_to_5(level, grid, gate):
    layer, x = randomised(HSMSSD(level, 6, 4, gate)), features(6, grid)
    assert_matches(layer(tensor(x)), hsm_ssd(x, Weights(layer), level, getattr(naive, gate)))


@each_geometry
def test_block_blends_its_four_branches(level, grid):
    block, x = randomised(EViMBlock(level, 6, HSMSSD(level, 6, 4))), features(6, grid)
    assert_matches(block(tensor(x)), evim_block(x, Weights(block), level))


def test_a_hat_controls_the_dynamics():
    """Added inside the softmax, as in EfficientViM, it would cancel."""
    layer = randomised(HSMSSD(Level.isotropic(2), 6, 4))
    layer(tensor(features(6, (5, 6)))).square().mean().backward()
    assert layer.log_sharpness.grad.abs() > 1e-3


def test_a_gentle_start_keeps_the_input_and_still_lets_the_mixer_learn():
    level = Level.isotropic(2)
    block, x = EViMBlock(level, 16, mixer := HSMSSD(level, 16, 4)), tensor(features(16, (8, 8)))
    block.start_gently()
    y = block(x)
    assert (y - x).norm() < 0.25 * x.norm()
    (y * torch.randn_like(y)).sum().backward()
    assert mixer.from_gated.weight.grad.norm() > 0.1
