"""The half of the base trainer that follows the settings: network, loss, optimiser and data."""

import math
import os
import secrets
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mamba.allocator import keep_freed_memory
from nnunet_mamba.errors import UserError, plain_errors
from nnunet_mamba.inference.orientation import shared_orientation
from nnunet_mamba.inference.stock import guard_stock_prediction
from nnunet_mamba.io.folders import nnunet_folder
from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.networks.pretrained import load_pretrained_encoder
from nnunet_mamba.settings import KEY, Network, Settings, build_network, chosen_settings, stored_settings
from nnunet_mamba.settings.plans import for_network, merged
from nnunet_mamba.training import preflight
from nnunet_mamba.training.batches import BatchStream, SeededBatches, share_cores
from nnunet_mamba.training.fold import Fold
from nnunet_mamba.training.optimization import Schedule, make_optimizer
from nnunet_mamba.training.resolution import fitted_settings, training_dtype, wanted_settings
from nnunet_mamba.training.run_plans import RunPlans
from nnunet_mamba.training.sampling import adapt_loader, slice_counts
from nnunet_mamba.training.stopping import StopRequest

_CUDA = torch.device("cuda")
_WEIGHTS, _DROPOUT, _TRAINING, _VALIDATION = range(4)  # independent streams of random numbers


class ConfiguredTrainer(nnUNetTrainer):
    network_name: ClassVar[Network]
    overrides: ClassVar[dict[str, Any]] = {}  # settings that a subclass fixes, whatever the plans say

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = _CUDA
    ) -> None:
        resuming = plans.get("continue_training", False)
        plans = {key: value for key, value in plans.items() if key != "continue_training"}
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        with plain_errors():
            preflight.check_nnunet_version()
            device = preflight.usable_device(device, distributed=dist.is_initialized())
            plans = self._settle_plans(plans, configuration, fold, dataset_json, device, resuming)
            super().__init__(plans | {"continue_training": resuming}, configuration, fold, dataset_json, device)
        self.settings = settings = Settings.resolve(self.network_name, self.configuration_manager.configuration[KEY])
        self.device = device
        self.autocast_dtype = training_dtype(settings, device)
        self.grad_scaler = torch.GradScaler(device.type) if self.autocast_dtype == torch.float16 else None
        self.seed = secrets.randbits(32) if settings.seed is None else settings.seed
        self.stop_request = StopRequest(device)

        self.num_epochs = settings.epochs
        self.num_iterations_per_epoch = settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = settings.validation_iterations or math.ceil(
            settings.iterations_per_epoch / 5
        )
        self.initial_lr, self.weight_decay = settings.learning_rate, settings.weight_decay
        self.oversample_foreground_percent = settings.foreground_share
        self.enable_deep_supervision = settings.options.supervised_outputs > 1
        threads, self.workers = share_cores(device, int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks)))
        torch.set_num_threads(threads)
        if device.type == "cpu":
            keep_freed_memory()

    def _settle_plans(
        self, plans: dict, name: str, fold: int | str, dataset_json: dict, device: torch.device, resuming: bool
    ) -> dict:
        """Check all that can be checked, claim the fold, and return the plans with every setting decided."""
        results = nnunet_folder("nnUNet_results") / plans["dataset_name"]
        chosen = merged(for_network(chosen_settings(plans, name), self.network_name), self.overrides)
        data, cases = preflight.preprocessed_cases(plans, name, dataset_json.get("numTraining", 0))
        wanted = wanted_settings(self.network_name, chosen, dataset_json, data.parent / f"{plans['plans_name']}.json")
        preflight.check_fold(data.parent / "splits_final.json", fold, cases)

        self.run_plans = RunPlans(plans, name, dataset_json, chosen, wanted)
        self.fold_folder = Fold(results / f"{type(self).__name__}__{plans['plans_name']}__{name}", fold)
        if not dist.is_initialized() or dist.get_rank() == 0:
            self.fold_folder.claim()
        with self.fold_folder.shared_files():
            binding = self.fold_folder.others_depend_on_plans() or (resuming and self.fold_folder.has_checkpoint())
            reused = self.run_plans.reused(self.fold_folder.model_folder, binding=binding)
        return reused or self.run_plans.recorded(
            fitted_settings(wanted, plans, name, dataset_json, device, self.ranks), shared_orientation(data, cases)
        )

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Predictors call this too, without a trainer."""
        with plain_errors():
            configuration = configuration_manager.configuration
            settings = stored_settings(cls.network_name, plans_manager.plans, configuration)
            guard_stock_prediction(configuration_manager)
            return build_network(
                settings,
                configuration,
                num_input_channels,
                num_output_channels,
                deep_supervision=enable_deep_supervision,
            )

    @plain_errors()
    def initialize(self, *, pretrained: bool = True) -> None:
        """nnU-Net's own would wrap the network for the card whose index is the global rank."""
        if self.configuration_manager.batch_size < self.ranks:
            raise UserError(f"batch_size is {self.configuration_manager.batch_size}, too few for {self.ranks} devices.")
        self._set_batch_size_and_oversample()
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        if self.settings.passes:
            slices = slice_counts(self.get_tr_and_val_datasets()[0]).sum()
            per_epoch = self.configuration_manager.batch_size * self.num_iterations_per_epoch
            self.num_epochs = math.ceil(self.settings.passes * slices / per_epoch)

        self._seed_torch(_WEIGHTS)
        self.num_input_channels = determine_num_input_channels(
            self.plans_manager, self.configuration_manager, self.dataset_json
        )
        network: Any = self.build_network_architecture(
            self.plans_manager,
            ConfigurationManager(dict(self.configuration_manager.configuration)),  # a copy, for the guard to mark
            self.num_input_channels,
            self.label_manager.num_segmentation_heads,
            self.enable_deep_supervision,
        )
        if pretrained and (source := self.settings.pretrained_encoder):
            self.print_to_log_file(f"Loaded {load_pretrained_encoder(network, source)} encoder tensors from {source}")
        if self.is_ddp and self.device.type == "cuda":  # torch has no SyncBatchNorm for CPUs
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.bare_network: nn.Module = network.to(self.device)
        self.network: Any = torch.compile(network) if self._do_i_compile() else network
        self.optimizer, self.lr_scheduler = self.configure_optimizers()
        if self.is_ddp:
            cards = [self.device] if self.device.type == "cuda" else None
            self.network = nn.parallel.DistributedDataParallel(self.network, device_ids=cards)
        self.loss = self._build_loss()
        self.logger.update_config({"hparas": self.settings.as_block()})
        self.was_initialized = True

    def _seed_torch(self, stream: int = _DROPOUT) -> None:
        entropy = [self.seed, self.local_rank, stream, self.current_epoch]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Schedule]:
        optimizer = make_optimizer(self.network, self.settings.optimizer, self.initial_lr, self.weight_decay)
        schedule = Schedule(optimizer, self.settings, self.initial_lr, self.num_epochs, self.num_iterations_per_epoch)
        return optimizer, schedule

    def _build_loss(self) -> nn.Module:
        loss = SegmentationLoss(
            self.settings.overlap_loss,
            self.settings.overlap_weight,
            regions=self.label_manager.has_regions,
            ignore_label=self.label_manager.ignore_label,
            distributed=self.is_ddp,
        )
        return DeepSupervision(loss, self.settings.foreground_weight)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        """Only the finest target leaves the workers: the loss samples it to each output's grid, on the device."""
        return [[1.0] * len(self.configuration_manager.patch_size)] if self.enable_deep_supervision else None

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        *others, axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = axes if self.settings.mirroring == "always" else None
        return *others, None if self.settings.mirroring == "never" else axes

    def get_dataloaders(self) -> tuple[BatchStream, BatchStream]:
        with mock.patch.dict(os.environ, nnUNet_n_proc_DA="0"):  # nnU-Net's loaders, without its unseeded workers
            training, validation = (augmenter.data_loader for augmenter in super().get_dataloaders())

        def stream(loader: Any, kind: int, per_epoch: int, workers: int) -> BatchStream:
            adapt_loader(loader, self.settings)
            return BatchStream(
                SeededBatches(loader, (self.seed, self.local_rank, kind)),
                self.current_epoch * per_epoch,
                workers,
                pin_memory=self.device.type == "cuda",
                stopping=lambda: bool(self.stop_request.received),
            )

        return (
            stream(training, _TRAINING, self.num_iterations_per_epoch, self.workers),
            stream(validation, _VALIDATION, self.num_val_iterations_per_epoch, self.workers // 2),
        )
