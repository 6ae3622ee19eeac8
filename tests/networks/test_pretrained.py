"""With timm's weights, our encoders give timm's features. The weights are random: no test downloads anything."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nnunet_mamba.errors import UserError
from nnunet_mamba.networks import CSMUNet, EViMNet
from nnunet_mamba.networks.pretrained import MATCHING_MODEL, load_pretrained_encoder

RES2NET, DOWNLOAD = MATCHING_MODEL[CSMUNet], "timm.models._hub.hf_hub_download"
# The encoders are at the papers' size. The hybrid's twelve Transformer layers are alike, so two stand for them.
BARE = {
    CSMUNet: {"basm": False, "cmsa": False, "decoder_widths": (4,) * 5},
    EViMNet: {"mewb": False, "slot": "none", "transformer_depth": 2, "bottleneck_width": 4, "decoder_widths": (4,) * 4},
}

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def timm_model(name, **options):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, **options).eval()
    for values in model.state_dict().values():  # or equal starts would hide a swap of two normalisations
        if values.ndim == 1:
            values += 0.2 * torch.rand_like(values)
    return model


@pytest.fixture(scope="module")
def res2net(tmp_path_factory):
    model, file = timm_model(RES2NET), tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(model.state_dict(), file)
    yield model, str(file)
    file.unlink()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = timm_model(MATCHING_MODEL[EViMNet], class_token=False, global_pool="avg", fc_norm=False, depth=2)
    file = tmp_path_factory.mktemp("weights") / "pytorch_model.bin"
    with_class_token = torch.cat([torch.ones(1, 1, 768), model.pos_embed.detach()], dim=1)  # as the published file
    torch.save(model.state_dict() | {"pos_embed": with_class_token}, file)
    yield model, str(file)
    file.unlink()


def loaded(kind, source, channels=3, patch=(224, 224), **options):
    network = kind(channels, 2, patch, **BARE[kind] | options).eval()
    load_pretrained_encoder(network, source)
    return network


def with_channels(model, stem, channels):
    """As timm itself adapts a model to another number of input channels."""
    from timm.models import adapt_input_conv

    model = copy.deepcopy(model)
    if channels != 3:
        conv = model.get_submodule(stem)
        conv.weight = nn.Parameter(adapt_input_conv(channels, conv.weight))
    return model


def assert_near(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_res2net_gives_timms_features(res2net, channels):
    model, image = with_channels(res2net[0], "conv1", channels), torch.randn(1, channels, 64, 75)
    expected = model.forward_intermediates(image, intermediates_only=True)
    assert_near(loaded(CSMUNet, res2net[1], channels).encoder(image), expected)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_the_hybrid_gives_timms_tokens(hybrid, channels):
    model = with_channels(hybrid[0], "patch_embed.backbone.stem.conv", channels)
    network, image = loaded(EViMNet, hybrid[1], channels), torch.randn(1, channels, 224, 224)
    tokens = network.transformer(network.embedding(network.encoder(image)[-1])).flatten(2).mT
    assert_near([tokens], [model.forward_features(image)])


def test_in_3d_thick_slices_each_get_the_2d_features(res2net):
    plan = {"strides": [[1, 1, 1]] + [[1, 2, 2]] * 5, "kernel_sizes": [[1, 3, 3]] * 6}
    slices = torch.randn(2, 3, 64, 64)
    features = loaded(CSMUNet, res2net[1], patch=(2, 224, 224), **plan).encoder(slices.transpose(0, 1)[None])
    expected = res2net[0].forward_intermediates(slices, intermediates_only=True)
    assert_near([volume[0].transpose(0, 1) for volume in features], expected)


def test_in_3d_equal_slices_give_the_stem_its_2d_response_and_added_modules_start_gently(hybrid):
    network = loaded(EViMNet, hybrid[1], patch=(32, 32, 32), mewb=True, slot="evim", encoder_depths=(1, 1, 1))
    image = torch.randn(1, 3, 32, 32)
    response = network.encoder.stem[0](torch.stack([image] * 16, dim=2))[:, :, 4]
    # Standardised filters that are seven slices deep add up seven responses, which the GroupNorm then scales back.
    assert_near([response / 7], [hybrid[0].patch_embed.backbone.stem.conv(image)], tolerance=1e-3)
    assert network.slot.gate_logits.sigmoid().max() < 0.05
    assert all(block.scales.max() < 0.11 for block in network.encoder.after_stage)


def test_positions_for_another_image_size_are_resized_whole(hybrid):
    rows = torch.arange(28.0).repeat_interleave(28)[None, :, None].expand(1, -1, 768)
    weights = hybrid[0].state_dict() | {"pos_embed": torch.cat([rows[:, :1], rows], dim=1)}
    with mock.patch("timm.models.load_state_dict", return_value=weights):
        positions = loaded(EViMNet, hybrid[1], encoder_depths=(1, 1, 1)).transformer.positions
    torch.testing.assert_close(positions[0, 0, :, 0], torch.arange(0.5, 28, 2))


def test_a_name_is_fetched_from_the_hub(res2net):
    with mock.patch(DOWNLOAD, return_value=res2net[1]) as download:
        network = loaded(CSMUNet, RES2NET)
    assert download.call_args.kwargs["repo_id"] == f"timm/{RES2NET}"
    torch.testing.assert_close(network.encoder.stages[3][2].expand[0].weight, res2net[0].layer4[2].conv3.weight)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_weights_that_cannot_be_had_stop_the_run_and_change_nothing(res2net, hybrid, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(Path(res2net[1]).read_bytes()[:100_000])
    torch.save({"conv1.weight": Touch(tmp_path / "ran")}, tmp_path / "code.pth")
    network = CSMUNet(1, 2, (64, 64), "small")
    before = copy.deepcopy(network.state_dict())
    for source, message in [
        (RES2NET, f"could not be loaded: no route to host\n.*hf download timm/{RES2NET}"),
        (tmp_path / "absent.safetensors", "absent.safetensors is neither a file nor a timm model"),
        (tmp_path / "cut.safetensors", "cut.safetensors could not be loaded"),
        (tmp_path / "code.pth", "code.pth could not be loaded"),
        (hybrid[1], "does not fit this network"),
        (res2net[1], 'does not fit this network.*size "paper"'),
    ]:
        with mock.patch(DOWNLOAD, side_effect=OSError("no route to host")), pytest.raises(UserError, match=message):
            load_pretrained_encoder(network, str(source))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()
