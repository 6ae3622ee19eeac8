import naive_layers as naive
import numpy as np
import pytest
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor
from scipy.interpolate import interp1d

from nnunet_mamba.layers.level import Level
from nnunet_mamba.layers.mewb import MEWB


def inverted_residual(x, w, extent):
    w = w.layers
    y = naive.gelu(naive.group_norm_4(naive.pointwise(x, w[0]), w[1]))
    assert y.shape[1] == 2 * x.shape[1]
    y = naive.gelu(naive.group_norm_4(naive.depthwise(y, w[3], extent), w[4]))
    y = naive.group_norm_4(naive.pointwise(y, w[6]), w[7])
    return x + y if y.shape == x.shape else y


def spectral_filter(x, w, axes):
    spectrum = np.fft.rfftn(x, axes=axes, norm="ortho")
    spatial = [axis for axis in axes if axis != 1]
    table = w.table
    for table_axis, axis in enumerate(spatial, 2):
        table = interp1d(np.linspace(0, 1, 16), table, axis=table_axis)(np.linspace(0, 1, spectrum.shape[axis]))
    for index in range(3):
        table = inverted_residual(table, w.generate[index], (3,) * len(spatial))
    untouched = [axis for axis in range(x.ndim) if axis != 1 and axis not in spatial]
    weight = np.expand_dims(table[0] + 1j * table[1], untouched)
    return np.fft.irfftn(spectrum * weight, [x.shape[axis] for axis in axes], axes, norm="ortho")


def mewb(x, w, level):
    height, width = x.ndim - 2, x.ndim - 1
    first, second, third, fourth = np.split(naive.group_norm_4(x, w.norm), 4, axis=1)
    quarters = [
        spectral_filter(first, w.quarters[0], (1, width)),
        spectral_filter(second, w.quarters[1], (1, height)),
        spectral_filter(third, w.quarters[2], naive.grid_axes(x)),
        inverted_residual(fourth, w.quarters[3], naive.window(level, 3)),
    ]
    x = x + naive.by_channel(w.scales[0], x) * np.concatenate(quarters, axis=1)
    hidden = naive.gelu(naive.pointwise(naive.group_norm_4(x, w.ffn[0]), w.ffn[1]))
    return x + naive.by_channel(w.scales[1], x) * naive.pointwise(hidden, w.ffn[3])


@each_geometry
def test_mewb_filters_each_quarter_over_its_own_axes(level, grid):
    block, x = randomised(MEWB(level, 32)), features(32, grid)
    assert_matches(block(tensor(x)), mewb(x, Weights(block), level))


def test_an_unfit_width_is_refused_with_one_that_fits():
    with pytest.raises(ValueError, match="such as 48"):
        MEWB(Level.isotropic(2), 40)
