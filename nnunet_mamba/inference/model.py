"""A trained model: what its plans say, and the networks of its folds."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import LabelManager, determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.settings.block import TRAINERS, Settings
from nnunet_mamba.settings.network import build_network
from nnunet_mamba.settings.plans import KEY, check_format


@dataclass
class Model:
    plans: PlansManager
    configuration: ConfigurationManager
    dataset_json: dict
    mirror_axes: Sequence[int] | None

    @cached_property
    def labels(self) -> LabelManager:
        return self.plans.get_label_manager(self.dataset_json)

    @cached_property
    def reader(self) -> BaseReaderWriter:
        return self.plans.image_reader_writer_class()

    @property
    def file_ending(self) -> str:
        return self.dataset_json["file_ending"]

    @property
    def image_channels(self) -> int:
        return len(self.configuration.normalization_schemes)

    @property
    def network_channels(self) -> int:
        """The image's channels and, in a cascade, one for each label of the previous stage."""
        return determine_num_input_channels(self.plans, self.configuration, self.dataset_json)

    def check_previous_stage(self, given: bool) -> None:
        stage = self.configuration.previous_stage_name
        if stage and not given:
            raise UserError(f"This model refines the masks of {stage}. Give them with -prev_stage_predictions.")
        if given and not stage:
            raise UserError("This model is no later stage of a cascade, so it takes no previous masks.")


def find_checkpoints(folder: Path, folds: Sequence[int | str] | None, name: str) -> list[Path]:
    """Without `folds`: every numbered fold that has this checkpoint, or else the fold "all"."""
    if not (folder / "plans.json").is_file():
        raise UserError(f"{folder} is not a trained model: that is a folder with plans.json and fold_N folders.")
    present = sorted(
        match[1]
        for fold in folder.iterdir()
        if (match := re.fullmatch(r"fold_(\d+|all)", fold.name)) and (fold / name).is_file()
    )
    chosen = [str(fold) for fold in folds or [fold for fold in present if fold != "all"] or present]
    missing = [fold for fold in chosen if fold not in present]
    if missing or not chosen:
        found = ", ".join(sorted(path.relative_to(folder).as_posix() for path in folder.glob("fold_*/*.pth")))
        where = f" for fold {', '.join(missing)}" if missing else ""
        raise UserError(f"{folder} has no {name}{where}. It has: {found or 'no checkpoint'}. Choose with -f and -chk.")
    return [folder / f"fold_{fold}" / name for fold in dict.fromkeys(chosen)]


def load_model(folder: Path, checkpoints: Sequence[Path]) -> tuple[Model, Iterator[nn.Module]]:
    """The networks come one by one, so that only one checkpoint is in memory at a time."""
    plans, dataset_json = PlansManager(read_json(folder / "plans.json")), read_json(folder / "dataset.json")
    first = load_checkpoint(checkpoints[0])
    name = first["init_args"]["configuration"]
    if name not in plans.available_configurations:
        raise UserError(
            f"{folder / 'plans.json'} lacks the configuration {name}, which {checkpoints[0]} was made with."
        )
    model = Model(plans, plans.get_configuration(name), dataset_json, first.get("inference_allowed_mirroring_axes"))

    def networks(checkpoint: dict) -> Iterator[nn.Module]:
        for path in checkpoints:
            checkpoint = checkpoint or load_checkpoint(path)
            network = _build_network(model, checkpoint["trainer_name"])
            try:
                network.load_state_dict(checkpoint["network_weights"])
            except RuntimeError as error:
                raise UserError(
                    f"{path} does not fit the network in {folder / 'plans.json'}: {error!s:.300}"
                ) from error
            checkpoint.clear()
            yield network

    return model, networks(first)


def _build_network(model: Model, trainer_name: str) -> nn.Module:
    configuration = model.configuration.configuration
    sizes = model.network_channels, model.labels.num_segmentation_heads
    for network, trainer in TRAINERS.items():
        if re.fullmatch(rf"{trainer}(_\d+epochs?)?", trainer_name):  # importing any trainer would double the start-up
            check_format(model.plans.plans)
            return build_network(Settings.resolve(network, configuration.get(KEY, {})), configuration, *sizes)
    try:
        build = recursive_find_trainer_class_by_name(trainer_name).build_network_architecture
    except RuntimeError as error:
        raise UserError(f"The model's trainer, {trainer_name}, is not installed. Set nnUNet_extTrainer.") from error
    described: tuple = (model.plans, model.configuration)
    if "plans_manager" not in inspect.signature(build).parameters:  # the older signature, which nnU-Net still accepts
        keys = "network_class_name", "arch_kwargs", "_kw_requires_import"
        described = tuple(configuration["architecture"][key] for key in keys)
    return build(*described, *sizes, enable_deep_supervision=False)
