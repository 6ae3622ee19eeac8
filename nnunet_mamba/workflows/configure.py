"""Adds a file of configurations to a dataset's plans."""

import copy
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.folders import dataset_folder, dataset_number, plans_file, shipped_folder
from nnunet_mamba.io.json_files import read_json, write_json
from nnunet_mamba.planning.cost import Cost, network_cost
from nnunet_mamba.planning.shared_data import claims_on_data, preprocessing_of, resolved
from nnunet_mamba.settings import Settings, chosen_settings
from nnunet_mamba.settings.block import TRAINERS
from nnunet_mamba.settings.plans import for_network

_NAME = re.compile(r"(?!.*__)[A-Za-z0-9][\w.+-]*")  # it becomes part of a folder's name, which nnU-Net splits at __


@dataclass(frozen=True)
class Command:
    line: str
    cost: Cost | None = None  # of the network that it trains


def configure(
    dataset: str | int, file: Path, plans_name: str = "nnUNetPlans", *, overwrite: bool = False
) -> list[Command]:
    """Returns the commands to run, in order. If anything is wrong with the file, the plans stay as they are."""
    folder = dataset_folder("nnUNet_preprocessed", dataset)
    path, file = plans_file(folder, plans_name), _located(file)
    before, additions = read_json(path), _configurations(file)
    plans = copy.deepcopy(before)
    plans["configurations"] |= additions
    dataset_json, number, fold = read_json(folder / "dataset.json"), dataset_number(folder), _published_fold(folder)
    claims = claims_on_data(folder)

    trainings: list[Command] = []
    unprepared: dict[str, str] = {}
    for name in sorted(additions, key=lambda name: _depth(plans, name)):  # a child may inherit its parent's data
        try:
            identifier = _assign_data(plans, name, claims)
            for settings in _settings_for_each_network(plans, name):
                line = ["nnUNetv2_train", number, name, fold, "-tr", TRAINERS[settings.network], "-p", plans_name]
                trainings.append(Command(shlex.join(map(str, line)), _cost(plans, name, settings, dataset_json)))
        except UserError as error:
            raise UserError(f"{file}, configuration {name}: {error}") from None
        if not any((folder / identifier).glob("*.pkl")):
            unprepared.setdefault(identifier, name)

    changed = [name for name, own in before["configurations"].items() if own != plans["configurations"][name]]
    if changed and not overwrite:
        raise UserError(
            f"{path} has a different {', '.join(changed)} already. Rename it in {file}, or add --overwrite."
        )
    write_json(path, plans)
    preprocess = ["nnUNetv2_preprocess", "-d", str(number), "-plans_name", plans_name, "-np", "4", "-c"]
    return [Command(shlex.join([*preprocess, name])) for name in unprepared.values()] + trainings


def _located(file: Path) -> Path:
    shipped = {path.stem: path for path in sorted(shipped_folder("plans").glob("*.json"))}
    if file.is_file():
        return file
    if file.stem in shipped and file.parent in (Path(), Path("plans")):
        return shipped[file.stem]
    raise UserError(f"{file} is neither a file nor one of the shipped ones: {', '.join(shipped)}.")


def _configurations(file: Path) -> dict[str, dict]:
    content = read_json(file)
    configurations = content.get("configurations") if isinstance(content, dict) else None
    if not configurations or not isinstance(configurations, dict):
        raise UserError(f'{file} needs the form {{"configurations": {{"NAME": {{"inherits_from": "2d", ...}}}}}}.')
    for name, own in configurations.items():
        if not _NAME.fullmatch(name):
            raise UserError(f"{file}: {name!r} cannot name a folder. Use letters, digits and single underscores.")
        if not isinstance(own, dict) or not (isinstance(own.get("inherits_from"), str) or "architecture" in own):
            raise UserError(f'{file}: {name} needs a configuration to build on, such as "inherits_from": "2d".')
    return configurations


def _depth(plans: dict, name: str) -> int:
    chosen_settings(plans, name)  # refuses an unknown parent and a circle
    parent = plans["configurations"][name].get("inherits_from")
    return 0 if parent is None else 1 + _depth(plans, parent)


def _assign_data(plans: dict, name: str, claims: dict[str, dict]) -> str:
    """A configuration that preprocesses differently gets its own folder, or it would replace another's data."""
    own, configuration = plans["configurations"][name], resolved(plans, name)
    identifier, making = configuration["data_identifier"], preprocessing_of(plans, configuration)
    if claims.get(identifier, making) != making:
        if "data_identifier" in own:
            raise UserError(f"the data_identifier {identifier} is in use for other preprocessing. Choose a new one.")
        alike = [other for other, theirs in claims.items() if theirs == making]
        identifier = alike[0] if alike else f"{plans['plans_name']}_{name}"
        while claims.get(identifier, making) != making:
            identifier += "_new"
        own["data_identifier"] = identifier
    if not _NAME.fullmatch(str(identifier)) or identifier == "gt_segmentations":
        raise UserError(f"the data_identifier {identifier!r} cannot name a folder of preprocessed data.")
    claims[identifier] = making
    return identifier


def _settings_for_each_network(plans: dict, name: str) -> list[Settings]:
    chosen = chosen_settings(plans, name)
    networks = [chosen["network"]] if "network" in chosen else TRAINERS
    return [Settings.resolve(network, for_network(chosen, network)) for network in networks]


def _cost(plans: dict, name: str, settings: Settings, dataset_json: dict) -> Cost:
    manager = PlansManager(plans)
    configuration = manager.get_configuration(name)
    channels = determine_num_input_channels(manager, configuration, dataset_json)
    classes = manager.get_label_manager(dataset_json).num_segmentation_heads
    return network_cost(settings, configuration.configuration, channels, classes)


def _published_fold(folder: Path) -> int | str:
    """Synapse's tables train on every case and score its test set. The converters store other published splits as 5."""
    if folder.name.endswith("_Synapse"):
        return "all"
    splits = folder / "splits_final.json"
    return 5 if splits.exists() and len(read_json(splits)) == 6 else 0
