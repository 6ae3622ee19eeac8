"""Look inside a trained 2D model: what its modules compute, and what is lost when each is switched off.

It scores one patch of every slice, centred on the organs, in the fold's preprocessed validation cases. A range
runs from the 5th to the 95th percentile.
"""

import argparse
import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from scipy.stats import mannwhitneyu
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.io.folders import dataset_folder
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.layers.basm import BASM, SASF, BranchAllocation
from nnunet_mamba.layers.boundary import BoundaryPosterior
from nnunet_mamba.layers.boundary_scan import DirectionalScan
from nnunet_mamba.layers.cmsa import MAX_DECAY, ChannelScan
from nnunet_mamba.layers.dual_attention import ChannelAttention, PositionAttention
from nnunet_mamba.layers.mewb import MEWB
from nnunet_mamba.losses.segmentation import boundaries
from nnunet_mamba.planning.shared_data import resolved
from nnunet_mamba.settings import KEY, build_network, stored_settings


def each(kind: type, change: Callable[[nn.Module], object]) -> Callable[[nn.Module], object]:
    return lambda network: [change(module) for module in list(network.modules()) if isinstance(module, kind)]


def without_state(scan: DirectionalScan) -> None:
    """C is zero, so only the D term is left."""
    scan.coefficients.weight.unflatten(0, (scan.directions, -1))[:, -scan.log_decay.shape[-1] :] = 0


SWITCHES: dict[str, dict[str, Callable[[nn.Module], object]]] = {
    "evim": {
        "the EViM block": lambda network: network.slot.gate_logits.fill_(-torch.inf),
        "HSM-SSD alone": lambda network: network.slot.gate_logits[1].fill_(-torch.inf),
        "the Transformer's layers": lambda network: setattr(network.transformer, "blocks", nn.Identity()),
        "MEWB": each(MEWB, lambda block: block.scales.zero_()),
        "position attention": each(PositionAttention, lambda layer: layer.gain.zero_()),
        "channel attention": each(ChannelAttention, lambda layer: layer.gain.zero_()),
    },
    "csmunet": {
        "the scans' state": each(DirectionalScan, without_state),
        "the boundary modulation": each(DirectionalScan, lambda scan: setattr(scan, "modulation", None)),
        "the likelihood ℓ": each(BoundaryPosterior, lambda layer: layer.log_temperature.fill_(torch.inf)),
        "the fusion weights": each(BASM, lambda block: setattr(block, "allocation", None)),
        "SASF": each(SASF, lambda layer: [parameter.zero_() for parameter in layer.merge.parameters()]),
        "CMSA": lambda network: setattr(network, "cmsa", nn.Identity()),
        "CMSA's state": each(ChannelScan, lambda scan: [p[1:].zero_() for p in scan.coefficients.parameters()]),
    },
}


def watched(network: nn.Module, images: list[Tensor], kind: type, method: str = "forward") -> list[list[tuple]]:
    """For each module of that kind, the first argument and the result of its `method`, for each image."""
    network, seen = copy.deepcopy(network), []

    def record(original: Callable, calls: list, *arguments: Tensor) -> Tensor:
        calls.append((arguments[0], original(*arguments)))
        return calls[-1][1]

    for module in network.modules():
        if isinstance(module, kind):
            seen.append([])
            setattr(module, method, partial(record, getattr(module, method), seen[-1]))
    for image in images:
        network(image)
    return seen


def spread(values: Iterable[Tensor]) -> str:
    return "{:.2f} to {:.2f}".format(*np.percentile(torch.cat([part.flatten() for part in values]).cpu(), [5, 95]))


def boundary_auc(posteriors: list[Tensor], labels: list[Tensor]) -> float:
    """On the posterior's grid: how often a boundary pixel outscores a pixel inside an organ."""
    on, inside = [], []
    for posterior, truth in zip(posteriors, labels, strict=True):
        truth = nn.functional.interpolate(truth[:, None].float(), posterior.shape[2:], mode="nearest-exact")
        edges = boundaries(truth, torch.ones_like(truth, dtype=torch.bool))
        on += posterior[edges].tolist()
        inside += posterior[(truth > 0) & ~edges].tolist()
    return mannwhitneyu(on, inside).statistic / (len(on) * len(inside)) if inside else math.nan


def describe_hybrid(network: nn.Module, images: list[Tensor]) -> None:
    print("EViM gates:", ", ".join(spread([gate]) for gate in network.slot.gate_logits.sigmoid()))
    for index, calls in enumerate(watched(network, images, ChannelAttention, "attention")):
        print(f"Skip {index}: a channel's largest attention {spread(weights.amax(-1) for _, weights in calls)}")


def describe_csmunet(network: nn.Module, images: list[Tensor], labels: list[Tensor]) -> None:
    SWITCHES["csmunet"]["the likelihood ℓ"](prior_only := copy.deepcopy(network))
    columns = (
        watched(network, images, BoundaryPosterior),
        watched(prior_only, images, BoundaryPosterior),
        watched(network, images, BoundaryPosterior, "likelihood"),
        watched(network, images, BranchAllocation),
    )
    print("| Grid | Posterior's AUC | Without ℓ | ℓ | The scan's fusion weight |\n|---|---|---|---|---|")
    for row in zip(*columns, strict=True):
        posterior, prior, likelihood, share = ([result for _, result in calls] for calls in row)
        aucs = " | ".join(f"{boundary_auc(maps, labels):.2f}" for maps in (posterior, prior))
        print(f"| {'×'.join(map(str, share[0].shape[1:-1]))} | {aucs} | {spread(likelihood)} | {spread(share)} |")
    scan, (calls,) = network.cmsa.mixer, watched(network, images[:2], ChannelScan, "carry")
    steps, carried = map(torch.cat, zip(*calls, strict=True))
    decays = ((-scan.log_decay.exp() * steps).exp() > MAX_DECAY).float().mean()
    earlier = torch.ones_like(carried[0, 0, 0], dtype=torch.bool).tril(-1)
    products = (carried[..., earlier] > 0.9999 * MAX_DECAY * scan.cap_logit.sigmoid()).float().mean()
    print(f"CMSA: λ clips {decays:.1%} of the decays, and Λ {products:.1%} of their products")


class LargestHalf(TorchDispatchMode):
    largest = 0.0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            computed = isinstance(tensor, Tensor) and tensor.numel() and "empty" not in str(function)
            if computed and tensor.dtype == torch.float16:
                self.largest = max(self.largest, tensor.abs().nan_to_num(torch.inf, torch.inf).max().item())
        return result


def centred(data: Tensor, labels: Tensor, patch: list[int]) -> tuple[Tensor, Tensor]:
    for axis, size in enumerate(patch, 2):
        centre = int((labels > 0).nonzero()[:, axis].float().mean())
        size = min(size, data.shape[axis])
        start = min(max(centre - size // 2, 0), data.shape[axis] - size)
        data, labels = data.narrow(axis, start, size), labels.narrow(axis, start, size)
    return data.transpose(0, 1), labels[0]


@torch.no_grad()
def main(model: Path, fold: int, device: str) -> None:
    checkpoint = load_checkpoint(model / f"fold_{fold}" / "checkpoint_final.pth")
    plans = checkpoint["init_args"]["plans"]
    configuration = resolved(plans, checkpoint["init_args"]["configuration"])
    settings = stored_settings(configuration[KEY]["network"], plans, configuration)
    folder = dataset_folder("nnUNet_preprocessed", plans["dataset_name"])
    source, names = str(folder / configuration["data_identifier"]), read_json(folder / "splits_final.json")[fold]["val"]
    loaded = map(infer_dataset_class(source)(source, names).load_case, names)
    cases = [centred(torch.tensor(d[:]), torch.tensor(s[:]), configuration["patch_size"]) for d, s, *_ in loaded]
    classes = len(checkpoint["init_args"]["dataset_json"]["labels"])
    network = build_network(settings, configuration, cases[0][0].shape[1], classes).eval()
    network.load_state_dict(checkpoint["network_weights"])

    network.to(device)
    cases = [(image.to(device), labels.to(device)) for image, labels in cases]
    images, references = map(list, zip(*cases, strict=True))
    if settings.network == "evim":
        describe_hybrid(network, images)
    else:
        describe_csmunet(network, images, references)
    whole = torch.cat([network(image).flatten() for image, _ in cases])
    print("| Switched off | Dice | Change of the logits (relative norm) |\n|---|---|---|")
    for name, switch in ({"nothing": lambda _: None} | SWITCHES[settings.network]).items():
        switch(changed := copy.deepcopy(network))
        outputs = [changed(image) for image, _ in cases]
        dice = [
            2 * ((mask := logits.argmax(1) == label) & (labels == label)).sum() / (mask.sum() + (labels == label).sum())
            for logits, (_, labels) in zip(outputs, cases, strict=True)
            for label in range(1, classes)
        ]
        change = (torch.cat([logits.flatten() for logits in outputs]) - whole).norm() / whole.norm()
        print(f"| {name} | {torch.stack(dice).nanmean():.3f} | {change:.1%} |", flush=True)
    with LargestHalf() as watch, torch.autocast(device, torch.float16):
        network(images[0])
    print(f"Largest fp16 value in the first scan: {watch.largest:.0f}, of a possible 65,504")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder in nnUNet_results")
    parser.add_argument("fold", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    main(**vars(parser.parse_args()))
