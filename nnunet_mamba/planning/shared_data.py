"""Which configurations can read the same preprocessed data. Preprocessing first deletes the folder that it fills."""

from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mamba.io.json_files import read_json

_CONFIGURATION_KEYS = (
    "preprocessor_name",
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
    "slice_size",
    "intensity_window",
)
_PLANS_KEYS = ("image_reader_writer", "transpose_forward", "foreground_intensity_properties_per_channel")


def preprocessing_of(plans: dict, configuration: dict) -> dict[str, Any]:
    """Everything that decides the preprocessed voxels. `configuration` has its inheritance resolved."""
    return {key: configuration.get(key) for key in _CONFIGURATION_KEYS} | {key: plans[key] for key in _PLANS_KEYS}


def resolved(plans: dict, name: str) -> dict:
    return PlansManager(plans).get_configuration(name).configuration


def claims_on_data(folder: Path, but: Path | None = None) -> dict[str, dict[str, Any]]:
    """For each data identifier in the plans files of a preprocessed dataset, how that data is made."""
    claims = {}
    for path in sorted(folder.glob("[!.]*.json")):
        if (but is None or path.name != but.name) and "configurations" in (plans := read_json(path)):
            for name, own in plans["configurations"].items():
                if "data_identifier" in own:
                    claims[own["data_identifier"]] = preprocessing_of(plans, resolved(plans, name))
    return claims
