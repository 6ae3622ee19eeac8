"""Both networks under the predictor. `test_agreement.py` compares their masks with nnU-Net's."""

import copy
import json

import pytest
import torch
from small_networks import batch, build_disturbed, each_network
from tiny_models import blobs, ours, write_image, write_model
from torch import nn

from nnunet_mamba.inference.ensemble import Ensemble
from nnunet_mamba.inference.frozen_network import autocast, freeze_network


@each_network
@pytest.mark.parametrize("patch", [(32, 24), (4, 16, 12)], ids=["2d", "3d"])
@torch.no_grad()
def test_a_frozen_network_gives_the_same_logits_with_its_batch_norms_folded(kind, patch):
    network, (tiles, _) = build_disturbed(kind, patch, deep_supervision=False), batch(patch)
    network(2 * tiles + 1)  # moves the running statistics
    expected = network.eval()(tiles)
    for dtype, tolerance in ((None, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.1)):
        frozen = freeze_network(copy.deepcopy(network), tiles[:1], dtype)
        with autocast(tiles.device, dtype):
            assert (frozen(tiles) - expected).norm() < tolerance * expected.norm()
    left = [name for name, module in frozen.named_modules() if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)]
    assert left in ([], ["slot.branches.1.2"])  # the one after HSM-SSD follows no convolution


@each_network
def test_batches_side_by_side_give_what_one_after_another_does(kind):
    network, tiles = build_disturbed(kind, (32, 24), deep_supervision=False), torch.randn(8, 1, 32, 24)
    ensemble = Ensemble([network], tiles.shape[1:], (), tiles.device, None)
    ensemble.batch_size = ensemble.workers = ensemble.cores = 1
    expected = list(ensemble.predict(tiles))
    ensemble.workers = ensemble.cores = 3
    torch.testing.assert_close(list(ensemble.predict(tiles)), expected)


def test_a_model_of_a_newer_format_is_refused(predict, tmp_path, capsys):
    plans = write_model(tmp_path / "model", **ours("nnUNetTrainerEViM")) / "plans.json"
    plans.write_text(json.dumps(json.loads(plans.read_text()) | {"nnunet_mamba": {"format": 99}}))
    write_image(tmp_path / "in/scan.nii.gz", blobs())
    assert predict(plans.parent) == 1
    assert "has format 99" in capsys.readouterr().err
