"""The Python interface, and the machinery under it."""

import copy
import functools
import itertools
import weakref

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from tiny_models import THREE_D, blobs, describe, random_network, voxels, write_image, write_model
from torch import nn

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference import Predictor
from nnunet_mamba.inference.ensemble import Ensemble
from nnunet_mamba.inference.export import _SlicewiseResampler
from nnunet_mamba.inference.frozen_network import freeze_network
from nnunet_mamba.inference.model import load_model
from nnunet_mamba.inference.preprocessing import Preprocessed
from nnunet_mamba.inference.sliding_window import predict_slices

CPU = torch.device("cpu")
SPACING = (6.0, 1.0, 1.1)


@pytest.fixture
def predictor(model):
    return Predictor.from_folder(str(model), device="cpu", float32=True)


def test_a_path_an_image_and_an_array_give_the_commands_mask(predictor, model, predict, tmp_path):
    path = write_image(tmp_path / "in/scan.nii.gz", blobs())
    assert predict(model, "--save_probabilities") == 0
    image, expected = sitk.ReadImage(path), voxels(tmp_path / "out/scan.nii.gz")
    array = voxels(image)
    for source in (path, str(path), [path], image):
        mask = predictor.segment(source)
        assert mask.IsSameImageGeometryAs(image)
        np.testing.assert_array_equal(voxels(mask), expected)
    for source in (array, array[None], [array]):
        np.testing.assert_array_equal(predictor.segment(source, image.GetSpacing()[::-1]), expected)
    np.testing.assert_array_equal(array, voxels(image))
    np.testing.assert_array_equal(predictor.probabilities(image), np.load(tmp_path / "out/scan.npz")["probabilities"])


def test_a_single_slice(predictor):
    image = blobs()[:, :, 2]
    expected = predictor.segment(voxels(image)[None], SPACING)[0]
    np.testing.assert_array_equal(predictor.segment(voxels(image), SPACING[1:]), expected)
    np.testing.assert_array_equal(voxels(predictor.segment(image)), expected)


@pytest.mark.parametrize(
    ("scan", "spacing", "cause"),
    [
        (np.ones((2, 9, 9)), None, "with its spacing"),
        (blobs(), SPACING, "without one"),
        (np.ones((9, 9)), SPACING, "does not fit the spacing"),
        (np.ones((2, 9, 9)), (1, 0, 1), "must be positive"),
        (np.ones((0, 9, 9)), SPACING, "no real-valued voxels"),
        (np.full((2, 9, 9), np.nan), SPACING, "NaN"),
        (np.ones((3, 2, 9, 9)), SPACING, "takes 1 input channel"),
        ("absent.nii.gz", None, "absent.nii.gz is missing"),
    ],
)
def test_bad_arguments_are_named(scan, spacing, cause, predictor):
    with pytest.raises(UserError, match=cause):
        predictor.segment(scan, spacing)


@pytest.mark.parametrize(
    ("shape", "step", "threads"), [((21, 27, 13), 0.5, 1), ((17, 16, 30), 0.3, 2), ((5, 20, 16), 1, 2)]
)
def test_the_sliding_window_is_the_gaussian_mean_of_tiles_and_mirrorings(shape, step, threads, tmp_path):
    predictor = Predictor.from_folder(write_model(tmp_path, mirror_axes=(0, 2), **THREE_D), device="cpu", float32=True)
    predictor.ensemble.batch_size, predictor.ensemble.workers, predictor.ensemble.cores = 3, threads, threads
    network, patch = random_network(*describe(**THREE_D)).requires_grad_(False), THREE_D["patch_size"]
    data = torch.randn(1, *shape)
    padded, inside = pad_nd_image(data, patch, return_slicer=True)
    gaussian = compute_gaussian(tuple(patch), dtype=torch.float64, device=CPU)
    sums, weights = torch.zeros(4, *padded.shape[1:]).double(), torch.zeros(padded.shape).double()
    for starts in itertools.product(*compute_steps_for_sliding_window(padded.shape[1:], patch, step)):
        window = (..., *(slice(start, start + size) for start, size in zip(starts, patch, strict=True)))
        for axes in ((), (1,), (3,), (1, 3)):
            sums[window] += gaussian * network(padded[window].flip(axes)[None])[0].flip(axes)
            weights[window] += gaussian
    slices = predict_slices(Preprocessed("", data.numpy(), None, {}), predictor.model, predictor.ensemble, step, CPU)
    torch.testing.assert_close(torch.stack(list(slices), 1), (sums / weights)[:, *inside[1:]].float())


def test_a_containers_one_core_gets_one_thread(model, monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr("nnunet_mamba.inference.ensemble.allowed_cpus", lambda: 1)
    predictor, seen = Predictor.from_folder(model, device="cpu"), set()
    predictor.ensemble.networks[0].register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    predictor.segment(blobs())
    assert (seen, torch.get_num_threads()) == ({1}, 2)


def test_only_the_unfinished_slices_are_held(predictor):
    predictor.ensemble.batch_size = 2
    tiles_seen = []
    predictor.ensemble.networks[0].register_forward_pre_hook(lambda _, inputs: tiles_seen.extend(inputs[0]))
    scan = Preprocessed("", np.ones((1, 40, 24, 32), np.float32), None, {})
    given = []
    for index, logits in enumerate(predict_slices(scan, predictor.model, predictor.ensemble, 0.5, CPU)):
        assert len(tiles_seen) <= index + 4
        assert all(storage() is None for storage in given)
        given.append(weakref.ref(logits.untyped_storage()))
    assert len(given) == 40


def test_no_tensor_strays_from_the_device(tmp_path):
    """The meta device stands in for a GPU: it too refuses to mix with the CPU."""
    model, networks = load_model(
        write_model(tmp_path, previous_stage="coarse"), [tmp_path / "fold_0/checkpoint_final.pth"]
    )
    device = torch.device("meta")
    ensemble = Ensemble(networks, (4, 24, 32), (0, 1), device, None)
    scan = Preprocessed("", np.ones((1, 2, 30, 30), np.float32), np.ones((2, 30, 30), np.int8), {})
    resampler = _SlicewiseResampler(model, (2, 30, 30), (3, 40, 50), [(1, 1, 1)] * 2)
    slices = enumerate(predict_slices(scan, model, ensemble, 0.5, device))
    planes = [plane for index, logits in slices for _, plane in resampler.add(index, logits)]
    assert [(plane.device, plane.shape) for plane in planes] == [(device, (4, 40, 50))] * 3


def limit_memory(predictor, tiles):
    sizes = []

    def run_out(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > tiles:
            raise torch.OutOfMemoryError

    predictor.ensemble.networks[0].register_forward_pre_hook(run_out)
    return sizes


def test_running_out_of_memory_lowers_the_batch_and_goes_on(predictor):
    expected = predictor.probabilities(blobs())
    predictor.ensemble.batch_size = 16
    sizes = limit_memory(predictor, tiles=5)
    np.testing.assert_allclose(predictor.probabilities(blobs()), expected, atol=1e-5)
    assert sizes[:4] == [16, 8, 4, 4]


def test_sums_that_fill_the_device_move_to_main_memory(predictor, monkeypatch):
    expected = predictor.probabilities(blobs())

    def run_out_midway(scan, model, ensemble, step, store):
        for index, logits in enumerate(predict_slices(scan, model, ensemble, step, CPU)):
            if store != CPU and index == 3:
                raise torch.OutOfMemoryError
            yield logits if store == CPU else -logits

    monkeypatch.setattr("nnunet_mamba.inference.predictor.predict_slices", run_out_midway)
    predictor.store = torch.device("cuda")
    np.testing.assert_array_equal(predictor.probabilities(blobs()), expected)


def test_no_room_for_one_tile_is_a_clear_error(predictor):
    limit_memory(predictor, tiles=0)
    with pytest.raises(UserError, match="no room for a single tile"):
        predictor.segment(blobs())


class Precise(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.frozen_after = nn.Conv2d(4, 4, 1), None

    def freeze(self):
        self.frozen_after = self.seen

    def forward(self, x):
        self.seen = x.shape[2:]
        with torch.autocast("cpu", enabled=False):
            return self.mix(x.float())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_freezing_folds_batch_norms_and_spares_float32_regions(dtype):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), Precise())
    tiles = torch.randn(3, 2, 9, 9) + 1
    network(3 * tiles)
    frozen = freeze_network(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network)), tiles[:1], dtype)
    assert [type(layer) for layer in frozen] == [nn.Conv2d, nn.Identity, nn.ReLU, nn.SyncBatchNorm, Precise]
    assert (frozen[0].weight.dtype, frozen[4].mix.weight.dtype) == (dtype or torch.float32, torch.float32)
    assert frozen[4].frozen_after == (7, 7)
    with torch.autocast("cpu", enabled=bool(dtype)):
        torch.testing.assert_close(frozen(tiles), network.eval()(tiles), rtol=0, atol=0.02 if dtype else 1e-5)
