"""Lets stock nnU-Net find this plugin's trainers, planners and preprocessors.

nnU-Net looks for a class by listing the modules in its own folders. A `.pth` file calls `install` at Python's start,
which makes those folders list one more module, held in memory. `setup.py` installs this file beside the package, as
`_nnunet_mamba_hook`. It runs in every Python process, so it imports only what the interpreter has loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

MODULE = "_nnunet_mamba"

# Folder under nnunetv2 -> pattern of a class name -> the module that has it.
PROVIDED = {
    f"training{os.sep}nnUNetTrainer": {
        r"nnUNetTrainer(EViM|CSMUNet)(_1epoch|_[1-9]\d*epochs)?": "nnunet_mamba.training.trainers",
    },
    "experiment_planning": {"(EViM|CSMUNet)Planner": "nnunet_mamba.planning.planners"},
    "preprocessing": {
        "FixedSizePreprocessor": "nnunet_mamba.planning.fixed_size",
        "CheckedPreprocessor": "nnunet_mamba.inference.checked_preprocessor",
    },
}


class _Finder:
    """The ordinary finder of one nnU-Net folder, and one more module."""

    def __init__(self, ordinary: "Any", provided: dict[str, str]) -> None:
        self.ordinary = ordinary
        self.provided = provided

    def iter_modules(self, prefix: str = "") -> "Iterator[tuple[str, bool]]":
        import pkgutil

        yield prefix + MODULE, False  # first, so that the search need not import nnU-Net's other modules
        yield from pkgutil.iter_importer_modules(self.ordinary, prefix)  # type: ignore[attr-defined]

    def find_spec(self, name: str, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name.rpartition(".")[2] != MODULE:
            return self.ordinary.find_spec(name, target)
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def invalidate_caches(self) -> None:
        self.ordinary.invalidate_caches()

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        vars(module)["__getattr__"] = self._look_up

    def _look_up(self, name: str) -> "Any":
        """Import the plugin only for its own names, so that a broken plugin leaves stock nnU-Net working."""
        import importlib
        import re

        for pattern, module in self.provided.items():
            if re.fullmatch(pattern, name):
                return getattr(importlib.import_module(module), name)
        raise AttributeError(name)


def _path_hook(path: str) -> _Finder:
    for folder, provided in PROVIDED.items():
        if path.endswith(f"{os.sep}nnunetv2{os.sep}{folder}"):
            for hook in sys.path_hooks:
                if hook is not _path_hook:
                    try:
                        return _Finder(hook(path), provided)
                    except ImportError:
                        continue
    raise ImportError(path)


def install() -> None:
    if _path_hook not in sys.path_hooks:
        sys.path_hooks.insert(0, _path_hook)
