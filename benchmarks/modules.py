"""Look inside a trained 2D model: switch its modules off in turn, and find its largest fp16 activation.

It scores one patch of every slice, centred on the organs, in the fold's preprocessed validation cases.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.io.folders import dataset_folder
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.planning.shared_data import resolved
from nnunet_mamba.settings import KEY, Settings, build_network


def without_scan_state(network: nn.Module) -> None:
    """C is zero, so only the D term is left."""
    for basm in network.basm:
        scan = basm.mamba.scan
        scan.coefficients.weight.unflatten(0, (scan.directions, -1))[:, -scan.log_decay.shape[-1] :] = 0


SWITCHES: dict[str, dict[str, Callable[[nn.Module], object]]] = {
    "evim": {
        "the EViM block": lambda network: network.slot.gate_logits.fill_(-torch.inf),
        "HSM-SSD alone": lambda network: network.slot.gate_logits[1].fill_(-torch.inf),
        "the Transformer's layers": lambda network: setattr(network.transformer, "blocks", nn.Identity()),
        "MEWB": lambda network: [block.scales.zero_() for block in network.encoder.after_stage],
    },
    "csmunet": {
        "the scans' state": without_scan_state,
        "the boundary modulation": lambda network: [setattr(b.mamba.scan, "modulation", None) for b in network.basm],
        "CMSA": lambda network: setattr(network, "cmsa", nn.Identity()),
        "CMSA's state": lambda network: [
            parameter[1:].zero_() for parameter in network.cmsa.mixer.coefficients.parameters()
        ],
    },
}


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
def main(model: Path, fold: int) -> None:
    checkpoint = load_checkpoint(model / f"fold_{fold}" / "checkpoint_final.pth")
    plans = checkpoint["init_args"]["plans"]
    configuration = resolved(plans, checkpoint["init_args"]["configuration"])
    settings = Settings.resolve(configuration[KEY]["network"], configuration[KEY])
    folder = dataset_folder("nnUNet_preprocessed", plans["dataset_name"])
    source, names = str(folder / configuration["data_identifier"]), read_json(folder / "splits_final.json")[fold]["val"]
    loaded = map(infer_dataset_class(source)(source, names).load_case, names)
    cases = [centred(torch.tensor(d[:]), torch.tensor(s[:]), configuration["patch_size"]) for d, s, *_ in loaded]
    classes = len(checkpoint["network_weights"]["decoder.seg_layers.0.bias"])
    network = build_network(settings, configuration, cases[0][0].shape[1], classes).eval()
    network.load_state_dict(checkpoint["network_weights"])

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
    with LargestHalf() as watch, torch.autocast("cpu", torch.float16):
        for image, _ in cases:
            network(image)
    print(f"Largest fp16 value: {watch.largest:.0f}, of a possible 65,504")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder in nnUNet_results")
    parser.add_argument("fold", type=int)
    main(**vars(parser.parse_args()))
