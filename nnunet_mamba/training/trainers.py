"""The trainers that users name with `-tr`."""

import re

from nnunet_mamba.training.base import MambaTrainer


class nnUNetTrainerEViM(MambaTrainer):
    network_name = "evim"


class nnUNetTrainerCSMUNet(MambaTrainer):
    network_name = "csmunet"


def __getattr__(name: str) -> type[MambaTrainer]:
    """Each trainer with nnU-Net's suffix for a length, such as nnUNetTrainerEViM_250epochs, made on first use."""
    if not (match := re.fullmatch(r"(nnUNetTrainer(?:EViM|CSMUNet))_([1-9]\d*)epochs?", name)):
        raise AttributeError(name)
    members = {"overrides": {"epochs": int(match[2]), "passes": None}, "__module__": __name__}
    return globals().setdefault(name, type(name, (globals()[match[1]],), members))
