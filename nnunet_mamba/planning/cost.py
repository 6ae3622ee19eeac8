"""A network's size and work, as papers report them."""

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from nnunet_mamba.settings import Settings, build_network


class Cost(NamedTuple):
    parameters: int
    flops: int  # multiply-accumulates of convolutions and matrix products for one patch; scans and FFTs are left out


def network_cost(settings: Settings, configuration: dict, in_channels: int, num_classes: int) -> Cost:
    with FakeTensorMode(), torch.no_grad():
        network = build_network(settings, configuration, in_channels, num_classes).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, in_channels, *(settings.patch_size or configuration["patch_size"])))
    return Cost(sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops() // 2)
