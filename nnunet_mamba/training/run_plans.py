"""Settles a run's settings, and writes them into the plans that are stored with the model."""

import copy
from pathlib import Path
from typing import Any

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.stock import use_fast_resampling
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.planning.shared_data import preprocessing_of, resolved
from nnunet_mamba.settings import FORMAT, KEY, Settings, stored_settings

# These may differ between folds and change on resuming. Every other setting belongs to the model.
FREE = {"epochs", "passes", "seed", "memory_gb", "precision", "validation_iterations"}
_FITTED = ("patch_size", "batch_size")


class RunPlans:
    """`wanted` is what the user's plans ask for now: `chosen`, completed by the defaults but not yet fitted."""

    def __init__(self, plans: dict, name: str, dataset_json: dict, chosen: dict[str, Any], wanted: Settings) -> None:
        self.plans, self.name, self.dataset_json, self.wanted = plans, name, dataset_json, wanted
        self.configuration = resolved(plans, name)
        self.request = {"chosen": _flat(chosen), "planned": {key: self.configuration[key] for key in _FITTED}}

    def reused(self, model_folder: Path, *, binding: bool) -> dict | None:
        """The plans of the model in that folder, if it is `binding` or was asked for just as this run is."""
        if not (model_folder / "plans.json").exists():
            return None
        stored = read_json(model_folder / "plans.json")
        if binding:
            refuse(model_folder, self._conflicts(model_folder))
        elif stored.get(KEY, {}).get("request") != self.request or self._conflicts(model_folder):
            return None
        free = {key: getattr(self.wanted, key) for key in FREE & self._touched(stored)}
        return self.recorded(self._settings_in(stored).model_copy(update=free), stored[KEY]["orientation"])

    def _conflicts(self, model_folder: Path) -> list[str]:
        stored = read_json(model_folder / "plans.json")
        was, now = _flat(self._settings_in(stored).as_block()), _flat(self.wanted.as_block())
        for key in _FITTED:
            if now[key] is None:  # left to us: what we chose then holds, unless the plan's own value was edited
                planned = self.request["planned"][key]
                now[key] = was[key] if planned == stored[KEY]["request"]["planned"][key] else planned
        # A default that has changed since is no conflict: the stored value holds.
        compared = self._touched(stored) | {*_FITTED}
        conflicts = differences({key: value for key, value in was.items() if key in compared}, now)
        then = self._data(stored, read_json(model_folder / "dataset.json"))
        data = self._data(self.plans, self.dataset_json)
        return conflicts + [f"{key} differs" for key in data if data[key] != then[key]]

    def _touched(self, stored: dict) -> set[str]:
        return self.request["chosen"].keys() | stored[KEY]["request"]["chosen"].keys()

    def _settings_in(self, stored: dict) -> Settings:
        return stored_settings(self.wanted.network, stored, stored["configurations"][self.name])

    def _data(self, plans: dict, dataset_json: dict) -> dict[str, Any]:
        configuration = resolved(plans, self.name)
        topology = {key: configuration["architecture"]["arch_kwargs"][key] for key in ("strides", "kernel_sizes")}
        described = {key: dataset_json.get(key) for key in ("labels", "regions_class_order", "channel_names")}
        return preprocessing_of(plans, configuration) | topology | described

    def recorded(self, settings: Settings, orientation: str | None) -> dict:
        plans, block = copy.deepcopy(self.plans), settings.as_block()
        plans[KEY] = {"format": FORMAT, "orientation": orientation, "request": self.request}
        plans["configurations"][self.name] |= (
            {key: block[key] for key in _FITTED} | use_fast_resampling(self.configuration) | {KEY: block}
        )
        return plans


def refuse(model: Path, conflicts: list[str]) -> None:
    if conflicts:
        raise UserError(
            f"{model} was trained otherwise: {'; '.join(conflicts)}. Change that back, or give the new settings a "
            "configuration with a name of its own."
        )


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words, each setting of the model in `was` that `now` contradicts."""
    was, now = _flat(was), _flat(now)
    if was.get("pretrained_encoder") and now.get("pretrained_encoder"):  # the same weights, by name or from a file
        del was["pretrained_encoder"]
    return [
        f"{key} was {value} and is now {now[key]}"
        for key, value in was.items()
        if key not in FREE and value != now[key]
    ]


def _flat(block: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= {f"{key}.{inner}": item for inner, item in value.items()} if isinstance(value, dict) else {key: value}
    return flat
