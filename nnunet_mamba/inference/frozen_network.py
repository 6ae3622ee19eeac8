"""Turns a trained network into one that only predicts, doing once whatever is the same for every tile."""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from nnunet_mamba.layers.cpu_kernels import VolumeConv, WideDepthwise2d, WideDepthwise3d, channels_last
from nnunet_mamba.layers.float32 import Stem

# Exact types: a subclass may do more in `forward`, such as standardising its weights or activating.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, VolumeConv, WideDepthwise2d, WideDepthwise3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_AUTOCAST_LAYERS = (*_CONVOLUTIONS, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@torch.no_grad()
def freeze_network(network: nn.Module, tile: torch.Tensor, dtype: torch.dtype | None) -> nn.Module:
    """Change `network` in place, for batches of tiles like `tile` (1, channels, ...) under autocast to `dtype`."""
    network.eval().requires_grad_(False).to(tile.device)
    _fold_batch_norms(network)
    output_types = _trial_pass(network, tile, dtype)
    for module in list(network.modules()):
        if callable(freeze := getattr(module, "freeze", None)):
            freeze()
    # InstanceNorm has no channels-last kernel, so every layer would convert back and forth.
    reorder = not any(isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d) for module in network.modules())
    for layer, seen in output_types.items():
        if seen == {dtype}:  # outside the network's float32 regions, autocast would convert it on every call
            layer.to(dtype)
        if reorder:  # a convolution's output takes the layout of its weights
            layer.weight.data = channels_last(layer.weight.data)
    return network


def _fold_batch_norms(network: nn.Module) -> None:
    for chain in list(network.modules()):
        if isinstance(chain, nn.Sequential) and type(chain).forward in (nn.Sequential.forward, Stem.forward):
            layers: list[Any] = list(chain)
            for index, (convolution, norm) in enumerate(pairwise(layers)):
                if type(convolution) in _CONVOLUTIONS and type(norm) in _BATCH_NORMS and norm.track_running_stats:
                    chain[index], chain[index + 1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()


def _trial_pass(network: nn.Module, tile: torch.Tensor, dtype: torch.dtype | None) -> dict:
    """Show the network its patch size, and note the types in which each plain layer computes."""
    output_types: dict[nn.Module, set[torch.dtype]] = {}
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: output_types.setdefault(layer, set()).add(output.dtype))
        for layer in network.modules()
        if type(layer) in _AUTOCAST_LAYERS
    ]
    with autocast(tile.device, dtype):
        network(tile)
    for hook in hooks:
        hook.remove()
    return output_types
