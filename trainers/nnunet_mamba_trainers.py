"""Where the discovery hook cannot load, set nnUNet_extTrainer to this folder, and nnU-Net finds the trainers here."""

from nnunet_mamba.training import trainers


def __getattr__(name: str) -> type:
    if not name.startswith("nnUNetTrainer"):
        raise AttributeError(name)
    return getattr(trainers, name)
