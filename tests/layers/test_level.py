import itertools

import pytest
import torch

from nnunet_mamba.layers.cpu_kernels import channels_last
from nnunet_mamba.layers.level import Level
from nnunet_mamba.layers.resnet import StandardisedConv

LEVEL = Level((3, 3, 3), (2, 2, 2))
CONVOLUTIONS = {
    "stem": (2, lambda: LEVEL.conv(2, 16, 7, strided=True)),
    "dense": (16, lambda: LEVEL.conv(16, 16, 3, bias=True)),
    "depthwise": (16, lambda: LEVEL.depthwise(16, 7)),
    "standardised": (16, lambda: StandardisedConv(LEVEL, 16, 16, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])
def test_filters_get_the_right_gradient_on_a_thin_volume(name, bf16):
    """Left to pad such a volume itself, oneDNN returns a wrong gradient or writes out of bounds."""
    channels, build = CONVOLUTIONS[name]
    for depth, plane in itertools.product(range(1, 10), [(9, 8), (2, 3)]):
        conv, x = build(), channels_last(torch.randn(2, channels, depth, *plane))
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            y = conv(x)
        (actual,) = torch.autograd.grad(y, conv.weight, upstream := torch.randn_like(y))
        (expected,) = torch.autograd.grad(conv.double()(x.double()), conv.weight, upstream.double())
        assert (actual - expected).norm() < 0.02 * expected.norm(), (depth, plane)
