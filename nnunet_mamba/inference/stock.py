"""What stock `nnUNetv2_predict` gains for our models: faster export, and a refusal of damaged scans."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

SCIPY_RESAMPLER = "resample_data_or_seg_to_shape"
TORCH_RESAMPLER = "resample_torch_fornnunet"
_GUARD = "CheckedPreprocessor"
_GUARDED_KEY = "checked_preprocessor_name"


def use_fast_resampling(configuration: dict) -> dict:
    """The keys that make a resolved configuration export with nnU-Net's torch resampler; none if the user chose one.

    Logits are interpolated linearly by both. Images are cubic, which the torch resampler cannot do, so they stay.
    """
    shared = {"is_seg": False, "force_separate_z": None}
    planned = SCIPY_RESAMPLER, {**shared, "order": 1, "order_z": 0}
    if (configuration["resampling_fn_probabilities"], configuration["resampling_fn_probabilities_kwargs"]) != planned:
        return {}
    return {"resampling_fn_probabilities": TORCH_RESAMPLER, "resampling_fn_probabilities_kwargs": shared}


def guard_stock_prediction(configuration_manager: "ConfigurationManager") -> None:
    """Put `CheckedPreprocessor` in front of the planned one, in this object alone: the plans stay as they are.

    nnU-Net's workers can find that class only through the discovery hook, so without it nothing changes.
    """
    configuration = configuration_manager.configuration
    hooked = any(getattr(hook, "__module__", None) == "_nnunet_mamba_hook" for hook in sys.path_hooks)
    if hooked and configuration["preprocessor_name"] != _GUARD:
        configuration[_GUARDED_KEY] = configuration["preprocessor_name"]
        configuration["preprocessor_name"] = _GUARD


def unguarded(configuration: dict) -> dict:
    """A copy that names the planned preprocessor again."""
    return {**configuration, "preprocessor_name": configuration.get(_GUARDED_KEY, configuration["preprocessor_name"])}
