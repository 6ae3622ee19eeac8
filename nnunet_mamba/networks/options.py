"""What can be chosen about each network. The defaults are the papers' sizes."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from nnunet_mamba.layers.boundary_scan import Retained
from nnunet_mamba.layers.evim import Gate
from nnunet_mamba.layers.level import Norm

type Size = Literal["paper", "small"]


@dataclass(frozen=True)
class EViMOptions:
    encoder: Literal["r50", "plain", "basic"] = "r50"
    encoder_widths: tuple[int, int, int, int] = (64, 256, 512, 1024)
    encoder_depths: tuple[int, int, int] = (3, 4, 9)
    mewb: bool = True
    filter_generator: bool = True
    slot: Literal["evim", "da", "da+", "lpa", "none"] = "evim"
    state_space: bool = True
    states: int = 64
    gate: Gate = "sigmoid"
    transformer_width: int = 768
    transformer_depth: int = 12
    transformer_heads: int = 12
    dropout: float = 0.1
    skip_attention: Literal["da+", "da", "none"] = "da+"
    attention_keys: int = 1024
    cosine_attention: bool = True
    bottleneck_width: int = 512
    decoder_widths: tuple[int, int, int, int] = (16, 64, 128, 256)
    detail_width: int = 0
    supervised_outputs: int = 1
    norm: Norm = "batch"

    SMALL: ClassVar[dict[str, Any]] = {
        "encoder": "basic",
        "encoder_widths": (16, 32, 64, 128),
        "encoder_depths": (1, 1, 1),
        "filter_generator": False,
        "states": 16,
        "transformer_width": 128,
        "transformer_depth": 1,
        "transformer_heads": 4,
        "dropout": 0.0,
        "attention_keys": 64,
        "bottleneck_width": 128,
        "decoder_widths": (16, 16, 32, 64),
        "detail_width": 16,
        "supervised_outputs": 3,
    }

    @classmethod
    def of_size(cls, size: Size = "paper", **chosen: Any) -> "EViMOptions":
        preset = _preset(size, cls.SMALL)
        if size == "paper" and chosen.get("encoder") == "plain":
            preset = {"encoder_widths": (16, 64, 128, 256)}
        return cls(**preset | chosen)


@dataclass(frozen=True)
class CSMUNetOptions:
    encoder_widths: tuple[int, int, int, int, int] = (64, 256, 512, 1024, 2048)
    encoder_depths: tuple[int, int, int, int] = (3, 4, 6, 3)
    split_width: int = 26
    cmsa: bool = True
    cmsa_groups: int = 4
    basm: bool = True
    state_space: bool = True
    states: int = 16
    finest_scan: bool = True
    modulation: bool = True
    likelihood_features: bool = True
    retention: float = 0.8
    enhancement: float = 1.2
    retained: Retained = "background"
    allocation: bool = True
    decoder_widths: tuple[int, int, int, int, int] = (16, 32, 64, 128, 256)
    detail_width: int = 0
    supervised_outputs: int = 5
    norm: Norm = "batch"

    SMALL: ClassVar[dict[str, Any]] = {
        "encoder_widths": (16, 32, 64, 128, 256),
        "encoder_depths": (1, 1, 1, 1),
        "split_width": 16,
        "states": 8,
        "decoder_widths": (16, 16, 32, 64, 128),
        "detail_width": 16,
    }

    @classmethod
    def of_size(cls, size: Size = "paper", **chosen: Any) -> "CSMUNetOptions":
        return cls(**_preset(size, cls.SMALL) | chosen)


def _preset(size: Size, small: dict[str, Any]) -> dict[str, Any]:
    if size not in ("paper", "small"):
        raise ValueError(f'size must be "paper" or "small", not {size!r}')
    return small if size == "small" else {}
