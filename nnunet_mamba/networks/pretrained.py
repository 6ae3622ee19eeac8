"""timm's ImageNet weights, loaded into our encoders."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from nnunet_mamba.errors import UserError
from nnunet_mamba.layers.evim import EViMBlock
from nnunet_mamba.layers.level import resize
from nnunet_mamba.layers.mewb import MEWB
from nnunet_mamba.networks.csmunet import CSMUNet
from nnunet_mamba.networks.evim import EViMNet

MATCHING_MODEL = {EViMNet: "vit_base_r50_s16_224.orig_in21k", CSMUNet: "res2net50_26w_4s.in1k"}

# Our parameter names to timm's, applied in order.
_HYBRID_NAMES = [
    (r"\.(stem|shortcut)\.0\.", r".\1.conv."),
    (r"\.(stem|shortcut)\.1\.", r".\1.norm."),
    *((rf"\.{part}\.0\.", f".conv{index}.") for index, part in enumerate(["reduce", "filter", "expand"], 1)),
    *((rf"\.{part}\.1\.", f".norm{index}.") for index, part in enumerate(["reduce", "filter", "expand"], 1)),
    (r"\.shortcut\.", ".downsample."),
    (r"stages\.(\d)\.", r"stages.\1.blocks."),
    (r"^encoder\.", "patch_embed.backbone."),
    (r"^embedding\.", "patch_embed.proj."),
    (r"^transformer\.positions", "pos_embed"),
    (r"^transformer\.", ""),
]
_RES2NET_NAMES = [
    (r"^encoder\.", ""),
    (r"(stem|reduce)\.0\.", "conv1."),
    (r"(stem|reduce)\.1\.", "bn1."),
    (r"filters\.(\d)\.0\.", r"convs.\1."),
    (r"filters\.(\d)\.1\.", r"bns.\1."),
    (r"expand\.0\.", "conv3."),
    (r"expand\.1\.", "bn3."),
    (r"shortcut\.", "downsample."),
    *((rf"^stages\.{stage}\.", f"layer{stage + 1}.") for stage in range(4)),
]
_PRETRAINED_PARTS = ("encoder.stem.", "encoder.stages.", "embedding.", "transformer.")


def load_pretrained_encoder(network: EViMNet | CSMUNet, source: str) -> int:
    """Fill the encoder, and the hybrid's Transformer, from a timm model's name or a file of its weights.

    Every tensor of those parts must be found; otherwise nothing changes. Returns the number of tensors loaded.
    """
    hybrid = isinstance(network, EViMNet)
    matching = MATCHING_MODEL[EViMNet if hybrid else CSMUNet]
    weights = _fetch(source, matching)
    loaded = {}
    for name, ours in network.state_dict().items():
        if not name.startswith(_PRETRAINED_PARTS) or name.endswith("num_batches_tracked"):
            continue
        theirs = name
        for pattern, replacement in _HYBRID_NAMES if hybrid else _RES2NET_NAMES:
            theirs = re.sub(pattern, replacement, theirs)
        if theirs not in weights or (adapted := _adapt(name, weights[theirs], ours)).shape != ours.shape:
            raise UserError(
                f"pretrained_encoder {source} does not fit this network: it has no {theirs} for a tensor of shape "
                f'{tuple(ours.shape)}. Use {matching}, with size "paper" and the default encoder.'
            )
        loaded[name] = adapted
    network.load_state_dict(loaded, strict=False)
    for module in network.modules():
        if isinstance(module, EViMBlock | MEWB):
            module.start_gently()
    return len(loaded)


def _fetch(source: str, matching: str) -> dict[str, Tensor]:
    import timm

    path = Path(source).expanduser()
    if not path.is_file() and not timm.is_model(source):
        raise UserError(f"pretrained_encoder {source} is neither a file nor a timm model, such as {matching}")
    try:
        if path.is_file():
            return timm.models.load_state_dict(str(path), weights_only=True)
        return timm.create_model(source, pretrained=True).state_dict()
    except Exception as error:  # the hub, pickle and safetensors each raise types of their own
        raise UserError(
            f"pretrained_encoder {source} could not be loaded: {error}\nOn a machine with network, run "
            f"`hf download timm/{matching} model.safetensors --local-dir .` and set pretrained_encoder to that file."
        ) from error


def _adapt(name: str, weight: Tensor, ours: Tensor) -> Tensor:
    """Bring an RGB, 2D tensor to our number of channels and dimensions."""
    if name == "transformer.positions":  # drop the class token's position
        side = math.isqrt(weight.shape[1])
        weight = resize(weight[:, -side * side :].mT.unflatten(2, (side, side)), ours.shape[-2:])
        return weight if ours.ndim == 4 else torch.stack([weight] * ours.shape[2], dim=2)
    if name == "encoder.stem.0.weight" and weight.shape[1] == 3:
        channels = ours.shape[1]
        tiled = weight[:, torch.arange(channels) % 3] * (3 / channels)
        weight = weight.sum(1, keepdim=True) if channels == 1 else tiled
    if weight.ndim == 4 and ours.ndim == 5:  # so that equal slices give the 2D response
        weight = torch.stack([weight / ours.shape[2]] * ours.shape[2], dim=2)
    return weight
