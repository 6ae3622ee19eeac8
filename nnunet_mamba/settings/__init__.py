"""The `nnunet_mamba` block of a configuration in the plans, and the network that it describes."""

from nnunet_mamba.settings.block import Network, Settings
from nnunet_mamba.settings.network import build_network
from nnunet_mamba.settings.plans import FORMAT, KEY, check_format, chosen_settings, stored_settings

__all__ = [
    "FORMAT",
    "KEY",
    "Network",
    "Settings",
    "build_network",
    "check_format",
    "chosen_settings",
    "stored_settings",
]
