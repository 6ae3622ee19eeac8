"""The two networks, in plain PyTorch."""

from nnunet_mamba.networks.csmunet import CSMUNet
from nnunet_mamba.networks.evim import EViMNet

__all__ = ["CSMUNet", "EViMNet"]
