"""Batches that commonly turn a 16-bit training to NaN."""

import pytest
import torch
from small_networks import batch, build_disturbed, each_16_bit_type, each_network, loss_of, without_a_finite_gradient

from nnunet_mamba.networks import CSMUNet

PATCH = (24, 20)

HARD_BATCHES = {
    "zero-image": lambda image, labels: (0 * image, labels),
    "constant-image": lambda image, labels: (0 * image + 3, labels),
    "one-blank-sample": lambda image, labels: (torch.cat([image[:1], 0 * image[1:]]), labels),
    "empty-labels": lambda image, labels: (image, 0 * labels),
    "huge-intensities": lambda image, labels: (1e6 * image, labels),
    "batch-1": lambda image, labels: (image[:1], labels[:1]),
    "two-voxels": lambda image, labels: (image[:1, :, :1, :2], labels[:1, :, :1, :2]),
}
# Each BatchNorm over (nearly) equal values multiplies the gradient by up to 316, and Res2Net chains enough of them to
# leave fp16's range. That is an overflow, which a gradient scaler answers by skipping the step and lowering its scale.
OVERFLOWING = {(CSMUNet, torch.float16, "zero-image"), (CSMUNet, torch.float16, "two-voxels")}


def assert_finite_step(network, image, labels, dtype, scale=1):
    with torch.autocast("cpu", dtype):
        loss = loss_of(network, image, labels)
    (scale * loss).backward()
    assert loss.isfinite()
    assert without_a_finite_gradient(network) == []
    assert [name for name, statistics in network.named_buffers() if not statistics.isfinite().all()] == []


@each_network
@each_16_bit_type
@pytest.mark.parametrize("case", HARD_BATCHES)
def test_loss_gradients_and_statistics_stay_finite(kind, dtype, case):
    image, labels = HARD_BATCHES[case](*batch(PATCH))
    scale = 2**-20 if (kind, dtype, case) in OVERFLOWING else 1
    assert_finite_step(build_disturbed(kind, image.shape[2:]), image, labels, dtype, scale)


@each_network
@each_16_bit_type
def test_a_bottleneck_of_one_voxel(kind, dtype):
    """A network never plans one, but an image smaller than its patch can lead there."""
    network, seen = build_disturbed(kind, (128, 128)), []
    network.encoder.register_forward_hook(lambda *call: seen.append(call[-1][-1].shape[2:]))
    image, labels = batch((32, 32) if kind is CSMUNet else (16, 16))
    assert_finite_step(network, image, labels, dtype)
    with torch.no_grad(), torch.autocast("cpu", dtype):
        assert network.eval()(image[:1])[0].isfinite().all()
    assert seen == [(1, 1)] * 2
