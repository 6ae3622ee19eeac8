"""Where a dataset goes: under a free number, and whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.atomic import PARTIAL_PREFIX
from nnunet_mamba.io.folders import VARIABLES, nnunet_folder


def claim(name: str, dataset_id: int, raw_folder: Path | None, overwrite: bool) -> tuple[Path, list[Path]]:
    """The dataset's folder, and the folders of what nnU-Net made from an earlier dataset that this one replaces."""
    if not 1 <= dataset_id <= 999:
        raise UserError(f"The dataset id must be from 1 to 999, not {dataset_id}.")
    prefix = f"Dataset{dataset_id:03d}_"
    target = Path(raw_folder or nnunet_folder("nnUNet_raw")) / f"{prefix}{name}"
    # nnU-Net looks a number up in all three of its folders.
    roots = [raw_folder] if raw_folder else [os.environ[variable] for variable in VARIABLES if os.environ.get(variable)]
    taken = [path for root in roots for path in sorted(Path(root).glob(f"{prefix}*")) if path.is_dir()]
    for path in taken:
        if path.name != target.name:
            raise UserError(f"The dataset id {dataset_id} belongs to {path}. Choose another with -d.")
    if taken and not overwrite:
        raise UserError(f"{taken[0]} exists. Choose another id with -d, or replace the dataset with --overwrite.")
    return target, [path for path in taken if path != target]


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder to fill. On success it becomes `target`; until then an earlier dataset stays as it is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        try:
            if overwrite and target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
