"""nnU-Net's three folders, and the folders that ship with this package."""

import os
from pathlib import Path
from typing import Literal

from nnunet_mamba.errors import UserError

type Variable = Literal["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"]
VARIABLES: tuple[Variable, ...] = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def nnunet_folder(variable: Variable) -> Path:
    if not (value := os.environ.get(variable)):
        raise UserError(f"{variable} is not set. Choose a folder for it: export {variable}=~/{variable}")
    return Path(value)


def dataset_folder(variable: Variable, dataset: str | int) -> Path:
    """The existing folder of a dataset, given by number or by name."""
    root = nnunet_folder(variable)
    prefix = f"Dataset{int(dataset):03d}_" if str(dataset).isdecimal() else None
    found = sorted(path for path in (root.glob(f"{prefix}*") if prefix else [root / str(dataset)]) if path.is_dir())
    if len(found) > 1:
        raise UserError(f"{root} has several datasets numbered {dataset}: {', '.join(path.name for path in found)}")
    if not found:
        remedy = {
            "nnUNet_raw": "nnunet-mamba convert",
            "nnUNet_preprocessed": f"nnUNetv2_plan_and_preprocess -d {dataset}",
            "nnUNet_results": "nnUNetv2_train",
        }[variable]
        raise UserError(f"{root} ({variable}) has no dataset {dataset}. Run `{remedy}` first.")
    return found[0]


def dataset_number(folder: Path) -> int:
    return int(folder.name.removeprefix("Dataset").partition("_")[0])


def plans_file(preprocessed_dataset: Path, name: str) -> Path:
    if not (path := preprocessed_dataset / f"{name}.json").exists():
        raise UserError(f"{path} does not exist. Run nnUNetv2_plan_and_preprocess, or name other plans with -p.")
    return path


def shipped_folder(name: Literal["plans", "trainers"]) -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
