"""Checks an installation, and says how to mend each fault."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.folders import VARIABLES, Variable, dataset_number, nnunet_folder, shipped_folder
from nnunet_mamba.ops import scan_backend
from nnunet_mamba.precision import autocast_dtype
from nnunet_mamba.resources import allowed_cpus, available_memory
from nnunet_mamba.training.preflight import check_nnunet_version

# In a fresh process, as nnU-Net's commands do it: this one has imported things that would hide a fault.
_SEARCH = """
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
find("nnUNetTrainerEViM"), find("nnUNetTrainerCSMUNet")
"""


class Finding(NamedTuple):
    topic: str
    text: str
    fault: bool = False


def diagnose() -> Iterator[Finding]:
    packages = ", ".join(f"{name} {version(name)}" for name in ("nnunet-mamba", "nnunetv2", "torch"))
    yield Finding("versions", f"Python {sys.version.split()[0]}, {packages}")
    try:
        check_nnunet_version()
    except UserError as error:
        yield Finding("nnU-Net", str(error), fault=True)
    yield _trainers()
    yield Finding(
        "trainers' folder", f"{shipped_folder('trainers')} (for nnUNet_extTrainer, where the hook cannot load)"
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    yield _device(device)
    try:
        yield Finding("scan back end", scan_backend(device))
    except UserError as error:
        yield Finding("scan back end", str(error), fault=True)
    yield from map(_folder, VARIABLES)
    yield from _unprepared_datasets()


def _trainers() -> Finding:
    hooked = "_nnunet_mamba_hook" in sys.modules
    search = subprocess.run([sys.executable, "-P", "-c", _SEARCH], capture_output=True, text=True)
    if search.returncode == 0:
        route = (
            "the discovery hook" if hooked else "nnUNet_extTrainer; planners and the papers' protocols need the hook"
        )
        return Finding("trainers", f"nnU-Net finds nnUNetTrainerEViM and nnUNetTrainerCSMUNet through {route}")
    remedy = "Install nnunet-mamba again into this environment, with plain `pip install`."
    if not hooked:
        remedy = f"The discovery hook did not load, as after `pip install --target`. {remedy}"
        remedy += f" Or export nnUNet_extTrainer={shlex.quote(str(shipped_folder('trainers')))}"
    cause = search.stderr.strip().rpartition("\n")[2].partition(" in nnunetv2.")[0]
    return Finding("trainers", f"nnU-Net does not find them ({cause}). {remedy}", fault=True)


def _device(device: torch.device) -> Finding:
    precision = str(autocast_dtype(device) or torch.float32).removeprefix("torch.")
    if device.type == "cuda":
        cards = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
        names = ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GB)" for card in cards)
        return Finding("device", f"cuda, in {precision}: {names}")
    cause = f"torch sees no card for CUDA {torch.version.cuda}: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if not torch.version.cuda:
        cause = "this torch was built without CUDA: see pytorch.org for one that has it"
    machine = f"{allowed_cpus()} cores, {available_memory() / 2**30:.0f} GB free"
    return Finding("device", f"cpu, in {precision} ({machine}), so pass `-device cpu`. If you have a GPU, {cause}.")


def _folder(variable: Variable) -> Finding:
    try:
        folder = nnunet_folder(variable)
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except UserError as error:
        return Finding(variable, str(error), fault=True)
    except OSError as error:
        remedy = f"Point {variable} at a folder of your own."
        return Finding(variable, f"{folder} cannot be written to ({error.strerror}). {remedy}", fault=True)
    state = "" if existing == folder else "will be created; "
    return Finding(variable, f"{folder} ({state}{shutil.disk_usage(existing).free / 2**30:.0f} GB free)")


def _unprepared_datasets() -> Iterator[Finding]:
    raw, preprocessed = os.environ.get("nnUNet_raw"), os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    if raw and preprocessed:
        for dataset in sorted(Path(raw).glob("Dataset[0-9][0-9][0-9]_*")):
            if not any(Path(preprocessed, dataset.name).glob("*/*.pkl")):
                command = f"nnUNetv2_plan_and_preprocess -d {dataset_number(dataset)}"
                yield Finding(dataset.name, f"not preprocessed yet: run `{command}` before training")
