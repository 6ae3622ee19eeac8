"""A fold's folder: who may write to it, and where an earlier run goes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.atomic import PARTIAL_PREFIX

# In the order in which nnU-Net prefers them for resuming.
FINAL, LATEST, BEST = CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_latest.pth", "checkpoint_best.pth")


def _lock(path: Path) -> FileLock:
    """The operating system holds it, so it ends with its process, however that ends."""
    return FileLock(path, is_singleton=True, thread_local=False)


class Fold:
    def __init__(self, model_folder: Path, fold: int | str) -> None:
        self.model_folder = model_folder
        self.folder = model_folder / f"fold_{fold}"
        self.owner = _lock(self.folder / ".lock")
        self.training = _lock(self.folder / ".lock-training")  # held once the model's plans.json is this run's

    def claim(self) -> None:
        try:
            self.owner.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another process is using {self.folder}. Stop it, or choose another fold.") from None

    @contextmanager
    def shared_files(self) -> Iterator[None]:
        """Keeps other folds away from the model folder's own files."""
        with _lock(self.model_folder / ".lock"):
            yield

    def has_checkpoint(self) -> bool:
        return _has_checkpoint(self.folder)

    def others_depend_on_plans(self) -> bool:
        others = (folder for folder in self.model_folder.glob("fold_*") if folder != self.folder)
        return any(_has_checkpoint(folder) or _is_training(folder) for folder in others)

    def remove_partial_files(self) -> None:
        for path in self.folder.glob(f"{PARTIAL_PREFIX}*"):
            path.unlink()

    def set_earlier_run_aside(self, own_log: Path) -> Path | None:
        """Move it to previous/<time>/, with a copy of the model folder's files that describe it."""
        kept = {self.folder / "previous", self.folder / "wandb", own_log}  # nnU-Net's logger is using wandb/ already
        earlier = [path for path in self.folder.iterdir() if path not in kept and not path.name.startswith(".lock")]
        if not earlier:
            return None
        target = self.folder / "previous" / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")[:-3]
        target.mkdir(parents=True)
        for path in self.model_folder.glob("[!.]*.json"):
            shutil.copyfile(path, target / path.name)
        # The checkpoint that `--c` prefers moves last, so that a kill here never makes it resume from an older one.
        for path in sorted(earlier, key=lambda path: (path.name == FINAL, path.name == LATEST)):
            path.rename(target / path.name)
        return target


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in CHECKPOINTS)


def _is_training(folder: Path) -> bool:
    if not (folder / ".lock-training").exists():
        return False
    try:
        with _lock(folder / ".lock-training").acquire(timeout=0):
            return False
    except Timeout:
        return True
