"""Both networks at small size, with inputs, for the tests that hold them to one contract."""

import pytest
import torch
from naive_layers import randomised

from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.networks import CSMUNet, EViMNet

CLASSES = 3
OUTPUTS = {EViMNet: 4, CSMUNet: 5}

each_network = pytest.mark.parametrize("kind", [EViMNet, CSMUNet])
each_16_bit_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def build(kind, patch, channels=1, **options):
    """With every head in use, unless `options` say otherwise."""
    torch.manual_seed(0)
    return kind(
        channels, CLASSES, patch, "small", **{"deep_supervision": True, "supervised_outputs": OUTPUTS[kind]} | options
    )


def build_disturbed(kind, patch, **options):
    """As after training: no gain is zero, so every branch reaches the output."""
    return randomised(build(kind, patch, **options), spread=0.05)


def batch(patch, size=2, channels=1):
    return torch.randn(size, channels, *patch), torch.randint(CLASSES, (size, 1, *patch))


def loss_of(network, image, labels):
    outputs, foreground = network(image, with_foreground=True)
    return DeepSupervision(SegmentationLoss())(outputs, labels, foreground)


def without_a_finite_gradient(network):
    return [name for name, p in network.named_parameters() if p.grad is None or not p.grad.isfinite().all()]
