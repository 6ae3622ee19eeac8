"""Where the settings stand in nnU-Net's plans."""

import difflib
from typing import Any

from nnunet_mamba.errors import UserError
from nnunet_mamba.settings.block import TRAINERS, Network, Settings

KEY = "nnunet_mamba"
FORMAT = 2  # of stored models: their settings, parameter names and what those compute
_IMPLIED_BY_FORMAT_1: dict[Network, dict[str, Any]] = {
    "evim": {"placement": "nnunet", "evim": {"filter_generator": True, "cosine_attention": False}},
    "csmunet": {"placement": "nnunet", "csmunet": {"likelihood_features": False}},
}


def check_format(plans: dict) -> None:
    if (stored := plans.get(KEY, {}).get("format", FORMAT)) > FORMAT:
        raise UserError(
            f"The plans.json of this model has format {stored}, and this nnunet-mamba reads formats up to {FORMAT}. "
            "Upgrade nnunet-mamba."
        )


def stored_settings(network: Network, plans: dict, configuration: dict) -> Settings:
    """Those of a trained model. A setting that its format lacked gets the value under which it was trained."""
    check_format(plans)
    implied = _IMPLIED_BY_FORMAT_1[network] if plans.get(KEY, {}).get("format") == 1 else {}
    return Settings.resolve(network, merged(implied, configuration.get(KEY, {})))


def chosen_settings(plans: dict, configuration: str) -> dict[str, Any]:
    """What the user chose, merged key by key along `inherits_from`. nnU-Net itself would replace the whole block."""
    configurations = plans["configurations"]
    lineage: list[str] = []
    name: str | None = configuration
    while name is not None:
        if name not in configurations:
            raise UserError(f"{plans['plans_name']} has no configuration {name}, only {', '.join(configurations)}.")
        if name in lineage:
            raise UserError(f"In {plans['plans_name']}, the configuration {name} inherits from itself.")
        lineage.append(name)
        name = configurations[name].get("inherits_from")
    chosen: dict[str, Any] = {}
    for name in reversed(lineage):
        own = configurations[name]
        for key in difflib.get_close_matches(KEY, own.keys() - {KEY}, cutoff=0.7):
            raise UserError(f"The configuration {name} has a key {key}. Did you mean {KEY}?")
        if not isinstance(own.get(KEY, {}), dict):
            raise UserError(f'In the configuration {name}, {KEY} must be an object, such as {{"size": "small"}}.')
        if "inherits_from" in own:  # a planner writes these keys only at the root
            chosen |= {key: own[key] for key in ("batch_size", "patch_size") if key in own}
        chosen = merged(chosen, own.get(KEY, {}))
    return chosen


def for_network(chosen: dict[str, Any], network: Network) -> dict[str, Any]:
    """A setting may have a value for each network, as in {"epochs": {"evim": 18, "csmunet": 13}}."""
    return {
        key: value[network] if isinstance(value, dict) and value.keys() == TRAINERS.keys() else value
        for key, value in chosen.items()
    }


def merged(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in update.items()
    }
