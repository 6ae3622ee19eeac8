"""Float64 NumPy building blocks for restating a layer from its equations. Arrays are (batch, channels, *grid).

Nothing here calls torch's operators: only the values of a module's parameters are read from it.
"""

import numpy as np
import pytest
import torch
from scipy import ndimage, special

from nnunet_mamba.layers.level import Level

sigmoid, softmax = special.expit, special.softmax

GEOMETRIES = {
    "2d": ((3, 3), (5, 6)),
    "3d": ((3, 3, 3), (3, 4, 5)),
    "thick-slices": ((1, 3, 3), (2, 5, 4)),
}
each_geometry = pytest.mark.parametrize(
    ("level", "grid"),
    [pytest.param(Level(kernel, (1,) * len(kernel)), grid, id=name) for name, (kernel, grid) in GEOMETRIES.items()],
)


class Weights:
    """A module's parameters in float64: `w.project[0].weight` is the array, and `w.project` the part that holds it."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        part = getattr(self._module, name)
        if isinstance(part, torch.Tensor):
            return part.detach().double().numpy()
        return Weights(part) if isinstance(part, torch.nn.Module) else part

    def __getitem__(self, index):
        return Weights(self._module[index])


def randomised(module, spread=0.3):
    """Every parameter is moved, so that no zero gain or unit scale hides a term."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += spread * torch.randn(parameter.shape, generator=generator)
    return module


def features(channels, grid, seed=0):
    return np.random.default_rng(seed).normal(size=(2, channels, *grid))


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)


def assert_matches(actual, expected):
    actual = actual.detach().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), equal_nan=False)


def relu(x):
    return np.maximum(x, 0)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * special.ndtr(x)


def softplus(x):
    return np.logaddexp(0, x)


def grid_axes(x):
    return tuple(range(2, x.ndim))


def by_channel(vector, x):
    return np.reshape(vector, (-1,) + (1,) * (x.ndim - 2))


def window(level, size):
    return tuple(1 if planned == 1 else size for planned in level.kernel)


def _biased(y, w):
    return y if w.bias is None else y + by_channel(w.bias, y)


def pointwise(x, w):
    return _biased(np.einsum("oi,bi...->bo...", w.weight.reshape(len(w.weight), x.shape[1]), x), w)


def _correlate(image, kernel):
    return ndimage.correlate(image, kernel[None], mode="constant")


def depthwise(x, w, extent):
    assert w.weight.shape == (x.shape[1], 1, *extent)
    return _biased(np.stack([_correlate(x[:, index], kernel[0]) for index, kernel in enumerate(w.weight)], 1), w)


def convolve(x, w, extent):
    assert w.weight.shape[1:] == (x.shape[1], *extent)
    maps = [sum(_correlate(x[:, index], kernel) for index, kernel in enumerate(kernels)) for kernels in w.weight]
    return _biased(np.stack(maps, 1), w)


def _standardise(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _affine(x, w):
    return _biased(x * by_channel(w.weight, x), w)


def batch_norm(x, w):
    return _affine(_standardise(x, (0, *grid_axes(x))), w)


def layer_norm(x, w):
    return _affine(_standardise(x, 1), w)


def group_norm_4(x, w):
    return _affine(_standardise(x.reshape(len(x), 4, -1), 2).reshape(x.shape), w)


def pointwise_norm_relu(x, conv, norm):
    return relu(batch_norm(pointwise(x, conv), norm))
