"""What both networks promise."""

import io

import pytest
import torch
from small_networks import (
    CLASSES,
    OUTPUTS,
    batch,
    build,
    build_disturbed,
    each_network,
    loss_of,
    without_a_finite_gradient,
)
from torch import nn

from nnunet_mamba.networks import CSMUNet, EViMNet

PATCH = (32, 48)
THICK_SLICES = {  # as nnU-Net plans ACDC's 3d_fullres
    "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2], [2, 2, 2], [1, 2, 2], [1, 2, 2]],
    "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3]],
}


def grids(outputs):
    return [tuple(logits.shape[2:]) for logits in outputs]


def assert_trains(network, patch, size=2, channels=1):
    loss = loss_of(network, *batch(patch, size, channels))
    loss.backward()
    assert loss.isfinite()
    assert without_a_finite_gradient(network) == []


@each_network
@pytest.mark.parametrize(("patch", "channels"), [((37, 21), 1), ((16, 48), 4), ((5, 18, 11), 2)], ids=str)
def test_any_grid_and_channel_count(kind, patch, channels):
    network = build(kind, patch, channels)
    assert_trains(network, patch, channels=channels)
    assert network(batch(patch, 2, channels)[0])[0].shape == (2, CLASSES, *patch)


@each_network
@pytest.mark.parametrize("grid", [(7, 3), (80, 33)], ids=str)
def test_an_image_may_differ_from_the_patch(kind, grid):
    network = build(kind, PATCH, deep_supervision=False).eval()
    assert network(batch(grid, 1)[0]).shape == (1, CLASSES, *grid)


@each_network
@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("patch", [(2, 2), (1, 9), (3, 4, 4)], ids=str)
def test_a_tiny_patch_trains_at_batch_1(kind, patch, norm):
    assert_trains(build(kind, patch, norm=norm), patch, size=1)


@each_network
@pytest.mark.parametrize(
    ("patch", "plan", "expected"),
    [
        ((64, 32), {}, [(64, 32), (32, 16), (16, 8), (8, 4), (4, 2)]),
        ((16, 32), {"strides": [[1, 1], [2, 2], [1, 2]]}, [(16, 32), (8, 16), (8, 8), (8, 8), (8, 8)]),
        ((8, 32, 16), THICK_SLICES, [(8, 32, 16), (8, 16, 8), (4, 8, 4), (2, 4, 2), (2, 2, 2)]),
    ],
    ids=["no-plan", "short-plan", "thick-slices"],
)
def test_outputs_follow_the_plans_strides(kind, patch, plan, expected):
    with torch.no_grad():
        assert grids(build(kind, patch, **plan)(batch(patch, 1)[0])) == expected[: OUTPUTS[kind]]


@each_network
def test_no_convolution_spans_an_axis_that_the_plan_leaves_alone(kind):
    network = build(kind, (3, 16, 16), strides=[[1, 1, 1]] + [[1, 2, 2]] * 5, kernel_sizes=[[1, 3, 3]] * 6)
    filters = {name: p for name, p in network.named_parameters() if name.endswith("weight") and p.ndim == 5}
    # MEWB's weight generator works on a spectrum, not on the image.
    assert {p.shape[2] for name, p in filters.items() if ".generate." not in name} == {1}
    assert_trains(network, (3, 16, 16))


@each_network
def test_deep_supervision_is_a_switch_on_the_decoder(kind):
    network, (image, _) = build(kind, PATCH).eval(), batch(PATCH)
    outputs = network(image)
    network.decoder.deep_supervision = False
    assert len(outputs) == OUTPUTS[kind]
    torch.testing.assert_close(network(image), outputs[0])


@each_network
def test_every_parameter_moves(kind):
    network, data = build(kind, (48, 48)), batch((48, 48))
    before = {name: p.detach().clone() for name, p in network.named_parameters()}
    optimiser = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0)
    losses = []
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(loss_of(network, *data))
        losses[-1].backward()
        optimiser.step()
    assert [name for name, p in network.named_parameters() if torch.equal(p, before[name])] == []
    assert losses[-1] < losses[0]


@each_network
def test_saved_weights_load_at_another_patch_size(kind):
    network, (image, _) = build_disturbed(kind, (64, 64)), batch(PATCH)
    network(image)  # moves the running statistics
    torch.save(network.state_dict(), file := io.BytesIO())
    file.seek(0)
    restored = build(kind, (96, 128), deep_supervision=False)
    restored.load_state_dict(torch.load(file, weights_only=True))
    torch.testing.assert_close(restored.eval()(image), network.eval()(image)[0])


@each_network
@torch.no_grad()
def test_freezing_changes_no_output(kind):
    network = build_disturbed(kind, PATCH).eval()
    images = [batch(grid)[0] for grid in (PATCH, (17, 20), PATCH)]
    expected = [network(image) for image in images]
    for module in network.modules():
        if hasattr(module, "freeze"):
            module.freeze()
    torch.testing.assert_close([network(image) for image in images], expected)


@each_network
@torch.no_grad()
def test_with_group_norm_a_sample_does_not_depend_on_its_batch(kind):
    network, (image, _) = build_disturbed(kind, PATCH, norm="group", deep_supervision=False), batch(PATCH)
    for module in network.modules():
        module.training = not isinstance(module, nn.Dropout | nn.Dropout2d)
    torch.testing.assert_close(network(image[:1]), network(image)[:1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((EViMNet, {"slot": slot}) for slot in ("da", "da+", "lpa", "none")),
        (EViMNet, {"mewb": False, "skip_attention": "none", "detail_width": 0}),
        (EViMNet, {"encoder": "plain", "skip_attention": "da", "gate": "silu"}),
        (EViMNet, {"state_space": False, "deep_supervision": False, "supervised_outputs": 1}),
        *((CSMUNet, {part: False}) for part in ("basm", "cmsa", "state_space", "modulation", "allocation")),
        (CSMUNet, {"finest_scan": False, "retained": "boundary", "encoder_depths": (2, 1, 1, 1), "detail_width": 0}),
    ],
    ids=lambda value: "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None,
)
@pytest.mark.parametrize("patch", [(19, 24), (3, 9, 8)], ids=["2d", "3d"])
def test_no_option_leaves_a_parameter_without_a_gradient(kind, options, patch):
    assert_trains(build(kind, patch, **options), patch)


@each_network
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patch_size": (64,)}, "two or three positive sizes"),
        ({"patch_size": (0, 64)}, "two or three positive sizes"),
        ({"size": "large"}, '"paper" or "small"'),
        ({"supervised_outputs": 6}, "from 1 to"),
    ],
)
def test_a_wrong_argument_is_named(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(1, 2, **{"patch_size": PATCH, "size": "small"} | arguments)
