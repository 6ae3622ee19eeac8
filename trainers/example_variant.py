"""A variant of your own. Copy this file to a folder that nnUNet_extTrainer names, and pass the class's name to -tr."""

from typing import Any, ClassVar

from nnunet_mamba.training.trainers import nnUNetTrainerEViM


class nnUNetTrainerEViMTversky(nnUNetTrainerEViM):
    # Settings fixed here win over the plans. Override nnU-Net's methods, such as _build_loss, for anything else.
    overrides: ClassVar[dict[str, Any]] = {"overlap_loss": "tversky", "overlap_weight": 0.5}
