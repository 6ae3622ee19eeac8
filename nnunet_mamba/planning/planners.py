"""Experiment planners that size the patch and the batch for our networks, where nnU-Net's sizes them for its U-Net."""

import math
from pathlib import Path
from typing import Any, ClassVar

from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_mamba.errors import UserError, plain_errors
from nnunet_mamba.io.folders import dataset_folder
from nnunet_mamba.planning.fitting import TENSOR_SHARE, fit
from nnunet_mamba.planning.memory import GB, LEVELS, StepMemory, trace_step
from nnunet_mamba.planning.shared_data import claims_on_data, preprocessing_of
from nnunet_mamba.settings import KEY, Network, Settings


class MambaPlanner(ExperimentPlanner):
    network: ClassVar[Network]
    default_plans_name: ClassVar[str]

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = 8,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str | None = None,
        overwrite_target_spacing: list[float] | tuple[float, ...] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        super().__init__(
            dataset_name_or_id,
            gpu_memory_target_in_gb,
            preprocessor_name,
            plans_name or self.default_plans_name,
            overwrite_target_spacing,
            suppress_transpose,
        )
        self.settings = Settings.resolve(self.network, {"memory_gb": gpu_memory_target_in_gb})
        self.labels = LabelManager(self.dataset_json["labels"], self.dataset_json.get("regions_class_order"))
        self.traces: dict[str, StepMemory] = {}
        # nnU-Net divides a reference value by the estimate to get the batch. Ours is a sample's share of the budget.
        self.UNet_reference_val_2d = self.UNet_reference_val_3d = 1
        self.UNet_reference_val_corresp_bs_2d = self.UNet_reference_val_corresp_bs_3d = 1
        self.UNet_reference_val_corresp_GB = gpu_memory_target_in_gb

    def step_memory(self, arch_kwargs: dict) -> StepMemory:
        """Traced once for each topology."""
        topology = {key: arch_kwargs[key][:LEVELS] for key in ("strides", "kernel_sizes")}
        if (key := str(topology)) not in self.traces:
            configuration = {"spacing": [1] * len(topology["strides"][0]), "architecture": {"arch_kwargs": topology}}
            channels = len(self.dataset_fingerprint["foreground_intensity_properties_per_channel"])
            self.traces[key] = trace_step(self.settings, configuration, channels, self.labels.num_segmentation_heads)
        return self.traces[key]

    def static_estimate_VRAM_usage(
        self, patch_size: Any, _channels: int, _classes: int, _name: str, arch_kwargs: dict, _imports: Any
    ) -> float:
        memory, budget = self.step_memory(arch_kwargs), TENSOR_SHARE * self.settings.memory_gb * GB
        if (needed := memory.peak(2, (32,) * len(patch_size))) > budget:
            least = math.ceil(10 * needed / TENSOR_SHARE / GB) / 10
            raise UserError(f"-gpu_memory_target is too small for this network: it needs at least {least} GB.")
        return 1 / max(memory.samples_within(budget, patch_size), 1e-3)

    def get_plans_for_configuration(self, *arguments: Any) -> dict:
        with plain_errors():
            plan = super().get_plans_for_configuration(*arguments)
            memory = self.step_memory(plan["architecture"]["arch_kwargs"])
            plan["batch_size"] = fit(self.settings, plan, memory).batch_size  # nnU-Net may have rounded it up
        return plan | {KEY: {"memory_gb": self.settings.memory_gb}}

    def save_plans(self, plans: dict) -> None:
        """Point each configuration at the data of any other plans that preprocess alike."""
        recursive_fix_for_json_export(plans)
        folder = dataset_folder("nnUNet_preprocessed", self.dataset_name)
        claims = claims_on_data(folder, but=Path(f"{self.plans_identifier}.json"))
        for name, configuration in plans["configurations"].items():
            if "data_identifier" not in configuration:
                continue
            ours = preprocessing_of(plans, configuration)
            alike = [identifier for identifier, theirs in claims.items() if theirs == ours]
            # nnU-Net's default planner will choose this very preprocessing, if it runs later.
            stock = self.preprocessor_name == "DefaultPreprocessor" and self.overwrite_target_spacing is None
            if stock and not self.suppress_transpose and name != "3d_lowres" and f"nnUNetPlans_{name}" not in claims:
                alike.append(f"nnUNetPlans_{name}")
            configuration["data_identifier"] = next(iter(alike), configuration["data_identifier"])
        super().save_plans(plans)


class EViMPlanner(MambaPlanner):
    network = "evim"
    default_plans_name = "nnUNetEViMPlans"


class CSMUNetPlanner(MambaPlanner):
    network = "csmunet"
    default_plans_name = "nnUNetCSMUNetPlans"
