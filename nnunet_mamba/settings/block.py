"""Every setting, its type and its default."""

import dataclasses
import difflib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from nnunet_mamba.errors import UserError
from nnunet_mamba.losses import Overlap
from nnunet_mamba.networks.options import CSMUNetOptions, EViMOptions, Size

type Network = Literal["evim", "csmunet"]
type Share = Annotated[float, Field(ge=0, le=1)]

OPTIONS: dict[str, Any] = {"evim": EViMOptions, "csmunet": CSMUNetOptions}
TRAINERS: dict[Network, str] = {"evim": "nnUNetTrainerEViM", "csmunet": "nnUNetTrainerCSMUNet"}

# Where a network's or a size's recipe differs from the defaults below, which are the hybrid paper's.
_CSMUNET_RECIPE = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "overlap_loss": "dice",
    "overlap_weight": 0.5,
}
_SMALL_RECIPE = {
    "optimizer": "muon",
    "learning_rate": 5e-3,
    "weight_decay": 0.1,
    "schedule": "polynomial",
    "warmup_steps": 20,
    "overlap_loss": "dice",
    "overlap_weight": 0.6,
    "foreground_share": 0.6,
    "placement": "tiles",
}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    network: Network = "evim"
    size: Size = "paper"
    evim: EViMOptions = EViMOptions()
    csmunet: CSMUNetOptions = CSMUNetOptions()
    pretrained_encoder: str | None = None

    epochs: PositiveInt = 1000
    passes: PositiveFloat | None = None
    iterations_per_epoch: PositiveInt = 250
    validation_iterations: PositiveInt | None = None
    seed: NonNegativeInt | None = None

    batch_size: PositiveInt | None = None
    patch_size: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)] | None = None
    memory_gb: PositiveFloat = 8
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"

    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    learning_rate: PositiveFloat = 0.01
    weight_decay: Share = 1e-4
    schedule: Literal["polynomial", "cosine"] = "polynomial"
    warmup_steps: NonNegativeInt = 0

    overlap_loss: Overlap = "jaccard"
    overlap_weight: Share = 0.6
    foreground_weight: Annotated[float, Field(ge=0)] = 0.3

    sampling: Literal["cases", "slices"] = "cases"
    foreground_share: Share = 0.33
    placement: Literal["nnunet", "tiles"] = "nnunet"
    augmentation: Literal["nnunet", "moderate", "paper"] = "nnunet"
    mirroring: Literal["auto", "always", "training", "never"] = "auto"

    @classmethod
    def resolve(cls, network: Network, chosen: dict[str, Any]) -> "Settings":
        """Check the user's choices, and fill in the rest from the recipe of that network and size."""
        checked = cls._checked(chosen)
        if "network" in chosen and checked.network != network:
            raise UserError(
                f"This configuration is for the network {checked.network}: use {TRAINERS[checked.network]}."
            )
        recipe = (_CSMUNET_RECIPE if network == "csmunet" else {}) | (_SMALL_RECIPE if checked.size == "small" else {})
        options = dataclasses.asdict(OPTIONS[network].of_size(checked.size, **chosen.get(network, {})))
        for name, value in options.items():
            lowest = min(value) if isinstance(value, list | tuple) else value
            if type(lowest) in (int, float) and (
                lowest < 0 or (lowest == 0 and name not in ("dropout", "detail_width"))
            ):
                raise UserError(f"The setting {network}.{name} must be positive, not {value}.")
        return cls._checked(recipe | chosen | {"network": network, network: options})

    @classmethod
    def _checked(cls, values: dict[str, Any]) -> "Settings":
        try:
            return cls.model_validate_json(json.dumps(values))
        except ValidationError as error:
            raise UserError(" ".join(map(_explain, error.errors()))) from None

    @property
    def options(self) -> EViMOptions | CSMUNetOptions:
        return getattr(self, self.network)

    def as_block(self) -> dict[str, Any]:
        """Every setting that applies, as JSON values."""
        return self.model_dump(mode="json", exclude=OPTIONS.keys() - {self.network})


def _explain(problem: Any) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] not in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"The setting {name} is {json.dumps(problem['input'])}: {problem['msg']}."
    known = [*Settings.model_fields]
    known += [
        f"{network}.{field.name}" for network, options in OPTIONS.items() for field in dataclasses.fields(options)
    ]
    close = [other for other in known if other.endswith(f".{name}")] or difflib.get_close_matches(name, known, 1)
    remedy = f"Did you mean {' or '.join(close)}?" if close else f"The settings are {', '.join(Settings.model_fields)}."
    return f"Unknown setting {name}. {remedy}"
