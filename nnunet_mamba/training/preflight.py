"""What must hold before a training touches its folder."""

from importlib.metadata import version
from pathlib import Path

import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.folders import dataset_folder, dataset_number
from nnunet_mamba.io.json_files import read_json, write_json
from nnunet_mamba.planning.shared_data import resolved


def check_nnunet_version() -> None:
    """pip only warns when an upgrade breaks our requirement. 2.9 has other checkpoints and another loader."""
    if not (found := version("nnunetv2")).startswith("2.8."):
        raise UserError(f"nnunet-mamba needs nnU-Net 2.8, but {found} is installed. Run `pip install nnunetv2~=2.8.1`.")


def usable_device(device: torch.device, *, distributed: bool) -> torch.device:
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise UserError("torch finds no CUDA device. Add `-device cpu`, or run `nnunet-mamba doctor` to see why.")
    # The launcher has chosen the card. nnU-Net would take the global rank, which is wrong on a second node.
    return torch.device("cuda", torch.cuda.current_device() if distributed else 0)


def preprocessed_cases(plans: dict, configuration: str, expected: int) -> tuple[Path, list[str]]:
    """The configuration's data folder, and the cases in it."""
    dataset = dataset_folder("nnUNet_preprocessed", plans["dataset_name"])
    folder = dataset / resolved(plans, configuration)["data_identifier"]
    done = len(list(folder.glob("*.pkl")))  # a case's last file
    if done < max(expected, 1):
        number = dataset_number(dataset)
        raise UserError(
            f"{folder} has {done} of {expected} preprocessed cases. Run "
            f"`nnUNetv2_preprocess -d {number} -plans_name {plans['plans_name']} -c {configuration} -np 4` first."
        )
    return folder, sorted(infer_dataset_class(str(folder)).get_identifiers(str(folder)))


def check_fold(splits_file: Path, fold: int | str, cases: list[str]) -> None:
    """For a fold that the file lacks, nnU-Net would draw a random split, with one patient's scans on both sides."""
    if fold == "all":
        return
    if not splits_file.exists():  # nnU-Net's own split, but written atomically: five folds may be starting at once
        if len(cases) < 5:
            raise UserError(f"{len(cases)} cases cannot be split into five folds. Train the fold `all`.")
        splits = generate_crossval_split(cases, seed=12345, n_splits=5)
        write_json(splits_file, splits)
    splits = read_json(splits_file)
    if fold not in range(len(splits)):
        raise UserError(f"{splits_file} has no fold {fold}. Choose from 0 to {len(splits) - 1}, or `all`.")
    training, validation = splits[fold]["train"], splits[fold]["val"]
    if not training or not validation:
        raise UserError(f"Fold {fold} of {splits_file} lacks training or validation cases. Choose another, or `all`.")
    if absent := sorted({*training, *validation} - {*cases}):
        raise UserError(f"Fold {fold} of {splits_file} names cases that are not preprocessed: {', '.join(absent[:5])}.")
