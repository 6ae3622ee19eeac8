import math

import naive_layers as naive
import numpy as np
import pytest
import torch
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor

from nnunet_mamba.layers.dual_attention import ChannelAttention, DualAttention, PositionAttention


def average_pool(x, most):
    for axis in naive.grid_axes(x):
        size, bins = x.shape[axis], min(x.shape[axis], most)
        spans = [range(index * size // bins, math.ceil((index + 1) * size / bins)) for index in range(bins)]
        x = np.stack([x.take(span, axis).mean(axis) for span in spans], axis)
    return x


def position_attention(f, w, keys):
    pooled = average_pool(f, keys)
    Q = naive.pointwise(f, w.query)
    K, V = (naive.pointwise(pooled, part).reshape(len(f), len(part.weight), -1) for part in (w.key, w.value))
    output = f.copy()
    for sample, *position in np.ndindex(len(f), *f.shape[2:]):
        output[sample, :, *position] += w.gain * V[sample] @ naive.softmax(Q[sample, :, *position] @ K[sample])
    return output


def channel_attention(f, w):
    output = f.copy()
    for sample, channel in np.ndindex(f.shape[:2]):
        likeness = np.array([np.sum(f[sample, channel] * other) for other in f[sample]])
        if w.log_sharpness is not None:
            lengths = np.array([np.sqrt(np.sum(other**2) + 1) for other in f[sample]])
            likeness *= np.exp(w.log_sharpness) / (lengths[channel] * lengths)
        attention = naive.softmax(-likeness)
        output[sample, channel] += w.gain * np.tensordot(attention, f[sample], 1)
    return output


def dual_attention(x, w, level, keys, separable):
    def filtering(x, w):
        if separable:
            return naive.pointwise_norm_relu(naive.depthwise(x, w[0], naive.window(level, 3)), w[1], w[2])
        return naive.relu(naive.batch_norm(naive.convolve(x, w[0], naive.window(level, 3)), w[1]))

    position = filtering(position_attention(filtering(x, w.position[0]), w.position[1], keys), w.position[2])
    channel = filtering(channel_attention(filtering(x, w.channel[0]), w.channel[1]), w.channel[2])
    return naive.relu(naive.pointwise(position + channel, w.output[1]))


@each_geometry
@pytest.mark.parametrize("keys", [32, 3], ids=["dense", "pooled"])
def test_position_attention(level, grid, keys):
    layer, f = randomised(PositionAttention(16, keys)), features(16, grid)
    assert_matches(layer(tensor(f)) - tensor(f), position_attention(f, Weights(layer), keys) - f)


@each_geometry
@pytest.mark.parametrize("cosine", [True, False])
def test_channel_attention(level, grid, cosine):
    layer, f = (
        randomised(ChannelAttention(cosine=cosine)),
        0.2 * features(6, grid),
    )  # small, or the attention is one-hot
    assert_matches(layer(tensor(f)) - tensor(f), channel_attention(f, Weights(layer)) - f)


@pytest.mark.parametrize("positions", [64, 16384])
def test_cosines_keep_channel_attention_from_saturating(positions):
    tokens = 3 * tensor(features(16, (positions,))).relu().mT
    assert ChannelAttention(cosine=False).attention(tokens).amax(-1).mean() > 0.8
    assert ChannelAttention(cosine=True).attention(tokens).amax(-1).mean() < 0.5


@each_geometry
@pytest.mark.parametrize("separable", [False, True], ids=["da", "da+"])
def test_dual_attention(level, grid, separable):
    block, x = randomised(DualAttention(level, 8, 3, separable=separable)), features(8, grid)
    block.output[0].eval()  # dropout
    assert_matches(block(tensor(x)), dual_attention(x, Weights(block), level, 3, separable))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "build", [lambda: PositionAttention(16, 32), lambda: ChannelAttention(cosine=False)], ids=["pam", "cam"]
)
def test_unscaled_attention_survives_large_activations(build, dtype):
    layer, f = randomised(build()), (500 * tensor(features(16, (12, 12)))).to(dtype)
    with torch.autocast("cpu", dtype):
        actual = layer(f)
    expected = layer(f.float())
    assert (actual - expected).norm() < 0.01 * expected.norm()
