"""Each loss against the hybrid paper's Eq. 6 to 11, restated in NumPy, in float64 and class by class."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import special
from small_networks import batch, build, each_16_bit_type
from torch._subclasses import FakeTensorMode

from nnunet_mamba.losses import OVERLAPS, DeepSupervision, SegmentationLoss
from nnunet_mamba.networks import CSMUNet

CLASSES = IGNORED = 3
SMOOTHING = 1e-5
TARGETS = [{"regions": regions, "ignore_label": label} for regions in (False, True) for label in (None, IGNORED)]

each_target = pytest.mark.parametrize("kind", TARGETS, ids=["labels", "labels-ignore", "regions", "regions-ignore"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_labels(kind, size, grid):
    return torch.randint(CLASSES + (kind["ignore_label"] is not None), (size, 1, *grid))


def as_target(labels, kind):
    """As nnU-Net's loader gives it. The regions are {1, 2}, {2} and {1}."""
    if not kind["regions"]:
        return labels.short()
    masks = [(labels == 1) | (labels == 2), labels == 2, labels == 1, labels == IGNORED]
    return torch.cat(masks[: CLASSES + (kind["ignore_label"] is not None)], dim=1)


def naive_score(overlap, t, y):
    hits = (t * y).sum()
    if overlap == "dice":
        return 2 * (hits + SMOOTHING) / ((t + y).sum() + 2 * SMOOTHING)
    if overlap == "jaccard":
        return (hits + SMOOTHING) / ((t + y - t * y).sum() + SMOOTHING)
    return (hits + SMOOTHING) / ((t * y + 0.4 * t * (1 - y) + 0.6 * y * (1 - t)).sum() + SMOOTHING)


def naive_binary_entropy(t, y):
    return -np.mean(np.where(t, np.log(y), np.log(1 - y)))


def naive_loss(logits, labels, regions, overlap="jaccard", weight=0.6):
    labels = labels.numpy()[:, 0]
    counted = labels != IGNORED
    labels, logits = labels[counted], np.moveaxis(logits.detach().double().numpy(), 1, 0)[:, counted]
    if regions:
        t, y = np.array([np.isin(labels, region) for region in ([1, 2], [2], [1])], float), special.expit(logits)
        entropy = naive_binary_entropy(t, y)
    else:
        t, y = np.eye(CLASSES)[labels].T, special.softmax(logits, axis=0)
        entropy = -np.log(y[labels, np.arange(len(labels))]).mean()
    return (1 - weight) * entropy + weight * (
        1 - np.mean([naive_score(overlap, *pair) for pair in zip(t, y, strict=True)])
    )


def naive_foreground_loss(logits, labels):
    counted = labels != IGNORED
    edges = torch.zeros_like(counted)
    for here in np.ndindex(labels.shape):
        for axis, step in itertools.product(range(2, labels.ndim), (-1, 1)):
            there = (*here[:axis], min(max(here[axis] + step, 0), labels.shape[axis] - 1), *here[axis + 1 :])
            edges[here] |= counted[there] & (labels[there] != labels[here])

    def entropy(channel, truth, mask):
        chosen = logits[:, channel : channel + 1][mask & counted].double().numpy()
        return naive_binary_entropy(truth[mask & counted].numpy(), special.expit(chosen)) if len(chosen) else 0

    parts = [edges, (labels > 0) & ~edges, (labels == 0) & ~edges] if logits.shape[1] > 1 else []
    return entropy(0, labels > 0, counted) + sum(entropy(1, edges, part) for part in parts) / 3


@each_target
@pytest.mark.parametrize(("overlap", "weight"), [("jaccard", 0.6), ("dice", 0.5), ("tversky", 0.3)])
@pytest.mark.parametrize("grid", [(5, 7), (2, 3, 4)], ids=["2d", "3d"])
def test_value_and_gradient_are_the_papers(kind, overlap, weight, grid):
    logits, labels = (2 * torch.randn(2, CLASSES, *grid)).requires_grad_(), random_labels(kind, 2, grid)
    loss = SegmentationLoss(overlap, weight, **kind)(logits, as_target(labels, kind))
    loss.backward()
    direction = torch.randn(logits.shape, dtype=torch.float64)
    below, at, above = (
        naive_loss(logits + step * direction, labels, kind["regions"], overlap, weight) for step in (-1e-6, 0, 1e-6)
    )
    assert loss.item() == pytest.approx(at, rel=1e-5)
    assert (logits.grad * direction).sum().item() == pytest.approx((above - below) / 2e-6, rel=1e-3)
    assert not (logits.grad * (labels == IGNORED)).any()


@each_target
def test_deep_supervision_halves_each_weight_and_adds_the_foreground_heads(kind):
    labels = random_labels(kind, 2, (32, 48))
    coarse = [labels[..., step // 2 :: step, step // 2 :: step] for step in (1, 2, 4, 8, 16)]  # the central voxels
    outputs = [torch.randn(2, CLASSES, *part.shape[2:]) for part in coarse]
    foreground = [torch.randn(2, 1 + index % 2, *part.shape[2:]) for index, part in enumerate(coarse[1:])]
    losses = [naive_loss(*pair, kind["regions"]) for pair in zip(outputs, coarse, strict=True)]
    organs = [naive_foreground_loss(*pair) for pair in zip(foreground, coarse[1:], strict=True)]
    loss, target = DeepSupervision(SegmentationLoss(**kind), foreground_weight=0.2), as_target(labels, kind)
    expected = np.dot(losses, [16, 8, 4, 2, 1]) / 31 + 0.2 * np.mean(organs)
    assert loss(outputs, [target], foreground).item() == pytest.approx(expected, rel=1e-5)
    assert loss(outputs[0], target).item() == pytest.approx(losses[0], rel=1e-5)


def test_all_five_outputs_and_every_foreground_head_are_live():
    network, (image, labels) = build(CSMUNet, (64, 64)), batch((64, 64))
    outputs, foreground = network(image, with_foreground=True)
    loss = DeepSupervision(SegmentationLoss("dice", 0.5))(outputs, labels, foreground)
    heads = [head.weight for head in network.decoder.seg_layers]
    assert [bool(gradient.any()) for gradient in torch.autograd.grad(loss, [*heads, *foreground])] == [True] * 9


@each_target
@each_16_bit_type
def test_empty_slices_stay_finite_in_16_bits(kind, dtype):
    """More voxels than fp16 can count, with logits from indifferent to the largest that it holds."""
    fills = [0, *[IGNORED] * (kind["ignore_label"] is not None)]
    for overlap, fill, size in zip(
        itertools.cycle(OVERLAPS), fills * 3, np.repeat([0, 3e4, -3e4], len(fills)), strict=False
    ):
        logits = (
            (size * torch.tensor([2.0, -2, -1]).view(1, -1, 1, 1)).repeat(1, 1, 260, 260).to(dtype).requires_grad_()
        )
        target = as_target(torch.full((1, 1, 260, 260), fill), kind)
        with torch.autocast("cpu", dtype):
            loss = DeepSupervision(SegmentationLoss(overlap, **kind))(logits, target, [logits[:, :1]])
        loss.backward()
        assert loss.dtype == torch.float32
        assert loss.isfinite()
        assert logits.grad.isfinite().all()
        if fill == IGNORED:
            assert loss == 0


@each_target
@each_16_bit_type
def test_autocast_changes_no_digit(kind, dtype):
    logits, target = torch.randn(2, CLASSES, 9, 9).to(dtype), as_target(random_labels(kind, 2, (9, 9)), kind)
    loss = DeepSupervision(SegmentationLoss(**kind))
    with torch.autocast("cpu", dtype):
        actual = loss(logits, target, [logits[:, :1]])
    assert actual == loss(logits.float(), target, [logits[:, :1].float()])


@each_target
def test_no_tensor_strays_from_a_card(kind):
    with mock.patch("torch.cuda.is_available", return_value=True):  # or autocast turns itself off
        autocast = torch.autocast("cuda", torch.float16)
    with FakeTensorMode():
        with torch.device("cuda"):
            outputs = [torch.randn(2, CLASSES, size, size, dtype=torch.float16) for size in (8, 4)]
            foreground = torch.randn(2, 2, 4, 4, dtype=torch.float16)
            target = as_target(random_labels(kind, 2, (8, 8)), kind)
        with autocast:
            loss = DeepSupervision(SegmentationLoss(**kind))(outputs, target, [foreground])
    assert (loss.device.type, loss.dtype) == ("cuda", torch.float32)


@each_target
def test_each_kind_of_target_compiles_to_one_graph(kind):
    loss, logits = DeepSupervision(SegmentationLoss(**kind)), torch.randn(2, CLASSES, 4, 4)
    arguments = logits, as_target(random_labels(kind, 2, (8, 8)), kind), [logits[:, :2]]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(loss, backend="aot_eager", fullgraph=True)(*arguments), loss(*arguments))


def test_two_ranks_get_the_loss_and_gradient_of_their_joint_batch(tmp_path):
    network, cases = torch.nn.Conv2d(2, CLASSES, 1), []
    for kind, overlap in zip(TARGETS, itertools.cycle(OVERLAPS), strict=False):
        labels = random_labels(kind, 3, (6, 6))
        labels[2] = kind["ignore_label"] or 0  # the second rank has a smaller batch, with nothing in it
        cases.append((kind | {"overlap": overlap}, torch.randn(3, 2, 6, 6), as_target(labels, kind)))
    torch.save((network.state_dict(), cases), tmp_path / "cases.pt")
    script = Path(__file__).with_name("one_rank.py")
    with subprocess.Popen([sys.executable, script, tmp_path]) as second:
        runpy.run_path(str(script))["take_steps"](tmp_path, rank=0)
    assert second.returncode == 0
    expected = []
    for options, image, target in cases:
        logits = network(image)
        loss = DeepSupervision(SegmentationLoss(**options))(logits, target, [logits[:, :1]])
        expected.append((loss, *torch.autograd.grad(loss, network.weight)))
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
