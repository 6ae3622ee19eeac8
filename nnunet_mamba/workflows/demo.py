"""The whole flow on a small scale, through nnU-Net's own commands, in a folder of its own."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from nnunet_mamba.datasets import convert_acdc, write_dataset
from nnunet_mamba.datasets.phantom import phantom_dataset
from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation import Result, evaluate
from nnunet_mamba.io.folders import VARIABLES, dataset_number
from nnunet_mamba.io.json_files import read_json, write_json
from nnunet_mamba.settings import KEY
from nnunet_mamba.settings.block import TRAINERS

_LOG = "demo.log"
_CONFIGURATION = "2d_demo"
_SETTINGS = {"size": "small", "validation_iterations": 3, "mirroring": "training", "seed": 1}
_PHANTOM = {"epochs": 4, "iterations_per_epoch": 40, "batch_size": 4}
_ACDC = {"epochs": 10, "iterations_per_epoch": 100, "batch_size": 4, "patch_size": [128, 128]}


def demo(folder: Path, acdc: Path | None = None) -> dict[str, Result]:
    """Train both small networks on a synthetic phantom, or on ACDC, and score them on cases that they have not seen."""
    folder = folder.resolve()
    if folder.exists() and any(folder.iterdir()) and not (folder / _LOG).exists():
        raise UserError(f"{folder} is not empty, and not an earlier demo's. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _LOG).write_text("")
    print(f"Working in {folder}. The commands' output goes to {_LOG} there.", flush=True)
    raw, preprocessed, _ = (folder / variable for variable in VARIABLES)
    if acdc:
        dataset = convert_acdc(acdc, raw_folder=raw, overwrite=True)
    else:
        dataset = write_dataset(phantom_dataset(), 999, raw_folder=raw, overwrite=True)
    number, splits = dataset_number(dataset), read_json(dataset / "splits_final.json")
    fold = len(splits) - 1  # ACDC's published split

    _run(folder, "nnUNetv2_plan_and_preprocess", "-d", number, "-c", "2d", "-np", 1, "-npfp", 1, "--clean")
    plans_path = preprocessed / dataset.name / "nnUNetPlans.json"
    plans = read_json(plans_path)
    plans["configurations"][_CONFIGURATION] = {"inherits_from": "2d", KEY: _SETTINGS | (_ACDC if acdc else _PHANTOM)}
    write_json(plans_path, plans)
    held_out = folder / dataset.name / "held_out_images"
    held_out.mkdir(parents=True, exist_ok=True)
    for case in splits[fold]["val"]:
        shutil.copy(dataset / "imagesTr" / f"{case}_0000.nii.gz", held_out)

    results = {}
    for trainer in TRAINERS.values():
        shared = "-tr", trainer, "-device", "cuda" if torch.cuda.is_available() else "cpu"
        model, predictions = ("-d", number, "-c", _CONFIGURATION, "-f", fold), held_out.with_name(trainer)
        _run(folder, "nnUNetv2_train", number, _CONFIGURATION, fold, *shared)
        _run(folder, "nnUNetv2_predict", "-i", held_out, "-o", predictions, *model, *shared, "-npp", 0, "-nps", 0)
        results[trainer] = evaluate(
            dataset / "labelsTr", predictions, predictions / "evaluation", images=held_out, cases=splits[fold]["val"]
        )
    return results


def _run(folder: Path, command: str, *arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"$ {shlex.join([command, *words])}", flush=True)
    program = shutil.which(command, path=sysconfig.get_path("scripts")) or command  # the environment may not be active
    # Compiling would take longer than these trainings do.
    variables = {variable: str(folder / variable) for variable in VARIABLES} | {"nnUNet_compile": "0"}
    with (folder / _LOG).open("a") as log:
        status = subprocess.call([program, *words], env=os.environ | variables, stdout=log, stderr=log)
    if status:
        last = (folder / _LOG).read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"{command} failed with status {status}: {last}\nIts output is in {folder / _LOG}.")
