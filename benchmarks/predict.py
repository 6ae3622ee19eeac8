"""Times `nnunet-mamba predict` beside `nnUNetv2_predict`, as whole commands, and compares their masks.

    python benchmarks/predict.py race MODEL_FOLDER SCANS -f FOLD [--references MASKS] [--only NAME...]
    python benchmarks/predict.py ct MODEL_FOLDER LABEL_VOLUME OUTPUT -f FOLD --slices N [--volumes N]

`ct` makes input for a race at CT size: OUTPUT/scans, painted from a real label volume, and beside them a model with
the given one's network, a head for each label and 512×512 patches. Its masks mean nothing; its cost is real.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import SimpleITK as sitk
import torch
from measuring import hardware

from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.inference.stock import SCIPY_RESAMPLER
from nnunet_mamba.io.images import read_image
from nnunet_mamba.io.json_files import read_json, write_json

STOCK, OURS = ["nnUNetv2_predict"], ["nnunet-mamba", "predict"]
CONTENDERS = {
    "stock": STOCK,
    "stock-1-worker": [*STOCK, "-npp", "1", "-nps", "1"],
    "stock-0-workers": [*STOCK, "-npp", "0", "-nps", "0"],
    "stock-scipy": [*STOCK, "-npp", "0", "-nps", "0"],  # with the planner's resampler back in the plans
    "ours": OURS,
    "ours-float32": [*OURS, "--float32"],
}


def run_measured(command: list[str], results: Path) -> tuple[float, int]:
    """Seconds, and the most resident bytes of all its processes: an upper bound, as shared pages count in each."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, env=os.environ | {"nnUNet_results": str(results)}, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(True))))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
    return seconds, peak


def copy_model(model: Path, results: Path, dataset: str) -> tuple[Path, dict, dict]:
    """The copy's folder, its plans, and the model's own configuration within them."""
    copy = Path(shutil.copytree(model, results / dataset / model.name, ignore=shutil.ignore_patterns("validation")))
    plans = read_json(copy / "plans.json")
    return copy, plans, plans["configurations"][model.name.split("__")[2]]


def read_masks(folder: Path, names: list[str]) -> list[np.ndarray]:
    return [sitk.GetArrayFromImage(read_image(folder / name)) for name in names]


def mean_dice(masks: list[np.ndarray], references: list[np.ndarray]) -> np.ndarray:
    """For each case, over the labels of its reference."""

    def dice(mask: np.ndarray, reference: np.ndarray) -> float:
        return 2 * (mask & reference).sum() / (mask.sum() + reference.sum())

    pairs = zip(masks, references, strict=True)
    return np.array([np.mean([dice(m == label, r == label) for label in np.unique(r[r > 0])]) for m, r in pairs])


def race(arguments: argparse.Namespace, scratch: Path) -> None:
    print(hardware(torch.device(arguments.device)))
    trainer, plans_name, configuration = arguments.model.name.split("__")
    first = None
    for name in arguments.only:
        results, output = scratch / name, scratch / name / "masks"
        model, plans, planned = copy_model(arguments.model, results, "Dataset001_Race")
        if name == "stock-scipy":
            planned["resampling_fn_probabilities"] = SCIPY_RESAMPLER
            planned["resampling_fn_probabilities_kwargs"] |= {"order": 1, "order_z": 0}
            write_json(model / "plans.json", plans)
        flags = {"-i": arguments.scans, "-o": output, "-d": model.parent.name, "-tr": trainer, "-p": plans_name}
        flags |= {"-c": configuration, "-f": arguments.f, "-device": arguments.device}
        seconds, peak = run_measured([*CONTENDERS[name], *(str(w) for flag in flags.items() for w in flag)], results)
        files = sorted(path.name for path in output.glob("*.nii.gz"))
        masks = read_masks(output, files)
        dice = mean_dice(masks, read_masks(arguments.references, files)) if arguments.references else None
        first = first or (seconds, masks, dice)
        equal = min((mask == other).mean() for mask, other in zip(masks, first[1], strict=True))
        row = f"{name:16}{seconds:7.1f} s {first[0] / seconds:5.2f}× {peak / 1e9:5.2f} GB, worst case {equal:.4%} equal"
        if dice is not None:
            row += f", Dice {dice.mean():.5f}, off by at most {np.abs(dice - first[2]).max():.5f} in a case"
        print(row, flush=True)


def paint_scans(labels: sitk.Image, folder: Path, slices: int, volumes: int) -> None:
    """Air around a body of soft tissue, a density for each organ, and noise."""
    folder.mkdir(parents=True)
    array = sitk.GetArrayFromImage(labels)
    y, x = np.indices(array.shape[1:]) / np.reshape(array.shape[1:], (2, 1, 1)) - 0.5
    for seed in range(volumes):
        rng = np.random.default_rng(seed)
        chosen = array[np.linspace(0, len(array) - 1, slices).astype(int)]
        densities = rng.integers(-100, 300, array.max() + 1, np.int16)[chosen]
        noise = rng.standard_normal(chosen.shape, np.float32) * 20
        image = sitk.GetImageFromArray(
            (np.where((y / 0.35) ** 2 + (x / 0.45) ** 2 < 1, densities, -1000) + noise).astype(np.int16)
        )
        image.SetSpacing(labels.GetSpacing())
        sitk.WriteImage(image, folder / f"ct{seed}_0000.nii.gz")


def make_ct(arguments: argparse.Namespace) -> None:
    labels = read_image(arguments.labels)
    paint_scans(labels, arguments.output / "scans", arguments.slices, arguments.volumes)
    classes = int(sitk.GetArrayViewFromImage(labels).max()) + 1
    model, plans, planned = copy_model(arguments.model, arguments.output, "Dataset001_CT")
    # Scans are seldom at the planned spacing. A little coarser, and each slice is resampled, but is still one tile.
    planned |= {"patch_size": [512, 512], "spacing": [1.05 * step for step in labels.GetSpacing()[:2]]}
    planned |= {"normalization_schemes": ["CTNormalization"]}
    intensities = {"mean": 50, "std": 100, "percentile_00_5": -200, "percentile_99_5": 300}
    write_json(model / "plans.json", plans | {"foreground_intensity_properties_per_channel": {"0": intensities}})
    names = {"background": 0} | {f"organ {label}": label for label in range(1, classes)}
    write_json(model / "dataset.json", read_json(model / "dataset.json") | {"labels": names})
    path = model / f"fold_{arguments.f}" / "checkpoint_final.pth"
    checkpoint = load_checkpoint(path)
    for name, weights in checkpoint["network_weights"].items():
        if ".seg_layers." in name:  # the new classes are weaker copies of the trained ones
            strength = torch.linspace(1, 0.5, classes).view(-1, *[1] * (weights.ndim - 1))
            checkpoint["network_weights"][name] = strength * weights[torch.arange(classes) % len(weights)]
    torch.save(checkpoint, path)
    print(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    racing, ct = commands.add_parser("race"), commands.add_parser("ct")
    for command in (racing, ct):
        command.add_argument("model", type=Path)
        command.add_argument("-f", required=True)
    racing.add_argument("scans", type=Path)
    racing.add_argument("--references", type=Path)
    racing.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the first is the baseline")
    racing.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    ct.add_argument("labels", type=Path)
    ct.add_argument("output", type=Path)
    ct.add_argument("--slices", type=int, required=True)
    ct.add_argument("--volumes", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.command == "ct":
        make_ct(arguments)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            race(arguments, Path(scratch))


if __name__ == "__main__":
    main()
