"""From a configuration and its settings to a network."""

import dataclasses

from nnunet_mamba.errors import UserError
from nnunet_mamba.networks import CSMUNet, EViMNet
from nnunet_mamba.settings.block import Settings


def build_network(
    settings: Settings, configuration: dict, in_channels: int, num_classes: int, *, deep_supervision: bool = False
) -> EViMNet | CSMUNet:
    """`configuration` has its inheritance resolved. Strides and kernels are those of the planned U-Net."""
    planned = configuration["architecture"]["arch_kwargs"]
    patch_size = settings.patch_size or configuration["patch_size"]
    if len(patch_size) != len(configuration["spacing"]):
        raise UserError(
            f"patch_size is {list(patch_size)}, but this configuration is {len(configuration['spacing'])}D."
        )
    kind = EViMNet if settings.network == "evim" else CSMUNet
    try:
        return kind(
            in_channels,
            num_classes,
            patch_size,
            strides=planned["strides"],
            kernel_sizes=planned["kernel_sizes"],
            deep_supervision=deep_supervision,
            **dataclasses.asdict(settings.options),
        )
    except ValueError as error:
        raise UserError(f"These {settings.network} settings give no network: {error}.") from error
