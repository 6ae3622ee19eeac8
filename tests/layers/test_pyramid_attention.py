import itertools

import naive_layers as naive
import numpy as np
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor

from nnunet_mamba.layers.level import Level
from nnunet_mamba.layers.pyramid_attention import LocalPyramidAttention


def gated(x, w, level):
    def mlp(pooled):
        return naive.pointwise(naive.relu(naive.pointwise(pooled, w.channel_gate[0])), w.channel_gate[2])

    axes = naive.grid_axes(x)
    x = x * naive.sigmoid(mlp(x.mean(axes, keepdims=True)) + mlp(x.max(axes, keepdims=True)))
    summary = np.stack([x.mean(1), x.max(1)], axis=1)
    return x * naive.sigmoid(naive.convolve(summary, w.spatial_gate, naive.window(level, 3)))


def check(level, grid):
    layer, x = randomised(LocalPyramidAttention(level, 24)), features(24, grid)
    expected = gated(x, Weights(layer), level)
    for corner in itertools.product(*([slice((size + 1) // 2), slice((size + 1) // 2, size)] for size in grid)):
        if x[:, :, *corner].size:
            expected[:, :, *corner] += gated(x[:, :, *corner], Weights(layer), level)
    assert_matches(layer(tensor(x)), expected)


@each_geometry
def test_the_whole_map_and_each_quadrant_are_gated(level, grid):
    check(level, grid)


def test_an_axis_of_one_voxel_is_not_split():
    check(Level.isotropic(3), (1, 3, 2))
