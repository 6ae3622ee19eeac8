"""The base trainer: a loop that never loses a run and never fails silently."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nnunet_mamba.errors import UserError, plain_errors
from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.io.json_files import read_json, write_json
from nnunet_mamba.ops import scan_backend
from nnunet_mamba.settings import KEY, check_format
from nnunet_mamba.settings.mirroring import left_right_pairs
from nnunet_mamba.training.checkpoints import SaveTimer, write_checkpoint
from nnunet_mamba.training.configured import ConfiguredTrainer
from nnunet_mamba.training.fold import FINAL, LATEST
from nnunet_mamba.training.guard import GuardedStep
from nnunet_mamba.training.progress import Progress, SparinglyPlottedLog
from nnunet_mamba.training.resolution import too_little_memory
from nnunet_mamba.training.run_plans import differences, refuse
from nnunet_mamba.training.stopping import Interrupted
from nnunet_mamba.training.validation import validate

MOST_BAD_BATCHES_IN_A_ROW = 20


class MambaTrainer(ConfiguredTrainer):
    resumed = False
    bad_batches_in_a_row = 0

    def initialize(self, *, pretrained: bool = True) -> None:
        super().initialize(pretrained=pretrained)
        self.guarded_step = GuardedStep(self.bare_network, self.optimizer, self.grad_scaler)
        self.logger.local_logger = SparinglyPlottedLog()
        self.save_timer = SaveTimer()
        self.save_every = sys.maxsize  # the timer decides

    @plain_errors()
    def run_training(self) -> None:
        try:
            with self.stop_request.listening():
                self.on_train_start()
                self._run_epochs()
                self.on_train_end()
        except (MemoryError, RuntimeError) as error:
            # Under a batch job's limit on a CPU, torch raises a plain RuntimeError.
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate" not in str(error):
                raise
            raise UserError(too_little_memory(self.settings, f"more memory than {self.device} has free")) from error
        finally:
            for stream in filter(None, (self.dataloader_train, self.dataloader_val)):
                stream.close()

    def _run_epochs(self) -> None:
        steps = self.num_iterations_per_epoch + self.num_val_iterations_per_epoch
        progress = Progress(self.current_epoch, self.num_epochs, steps, shown=self.local_rank == 0)
        try:
            while self.current_epoch < self.num_epochs:
                self._run_epoch(progress)
        except Interrupted as stop:
            self._save(self.fold_folder.folder / LATEST, self.current_epoch)
            self.print_to_log_file(f"Stopped by {stop.signal.name}. With --c, epoch {self.current_epoch} starts again.")
            raise SystemExit(128 + stop.signal) from None

    def _run_epoch(self, progress: Progress) -> None:
        started = time.monotonic()
        self._seed_torch()
        self.on_epoch_start()
        self.on_train_epoch_start()
        outputs = []
        for iteration in progress.steps(self.current_epoch, "training", self.num_iterations_per_epoch):
            self.stop_request.check()
            self.lr_scheduler.step(self.current_epoch, iteration)
            outputs.append(self.train_step(next(self.dataloader_train)))
        if not (outputs := [output for output in outputs if output]):
            self._give_up(f"Every batch of epoch {self.current_epoch}")
        self.on_train_epoch_end(outputs)

        self.on_validation_epoch_start()
        outputs = []
        for _ in progress.steps(self.current_epoch, "validation", self.num_val_iterations_per_epoch):
            self.stop_request.check()
            with torch.no_grad(), self._autocast():
                outputs.append(self.validation_step(next(self.dataloader_val)))
        self.on_validation_epoch_end(outputs)
        self.on_epoch_end()
        if self.current_epoch < self.num_epochs and self.save_timer.due(time.monotonic() - started):
            with self.save_timer:
                self._save(self.fold_folder.folder / LATEST, self.current_epoch)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def train_step(self, batch: dict) -> dict:
        """Returns the loss, or nothing for a batch that was skipped."""
        target = batch["target"][0] if isinstance(batch["target"], list) else batch["target"]
        image, target = (tensor.to(self.device, non_blocking=True) for tensor in (batch["data"], target))

        def compute_loss() -> torch.Tensor:
            with self._autocast():
                logits, foreground = self.network(image, with_foreground=True)
                return self.loss(logits, target, foreground)

        if (loss := self.guarded_step(compute_loss)) is not None:
            self.bad_batches_in_a_row = 0
            return {"loss": loss}
        cases: list[Any] = [batch.get("keys", [])] * self.ranks
        if self.is_ddp:
            dist.all_gather_object(cases, cases[0])
        names = ", ".join(sorted({str(case) for of_rank in cases for case in of_rank}))
        self.print_to_log_file(f"Skipped a batch that gave non-finite values. Its cases: {names}")
        self.bad_batches_in_a_row += 1
        if self.bad_batches_in_a_row == MOST_BAD_BATCHES_IN_A_ROW:
            self._give_up(f"{MOST_BAD_BATCHES_IN_A_ROW} batches in a row")
        return {}

    def _give_up(self, what: str) -> None:
        message = (
            f"{what} gave non-finite values, so training stops; the checkpoints are intact. Look for NaN in the cases "
            f'that {self.log_file} names. If they are sound, set precision to "bf16" or "fp32" and resume with --c.'
        )
        self.print_to_log_file(message, also_print_to_console=False)
        raise UserError(message)

    def on_train_start(self) -> None:
        """Unlike nnU-Net's, it sets an earlier run aside, and writes the shared files whole."""
        if not self.was_initialized:
            self.initialize()
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        if self.local_rank == 0:
            self._take_over_folder()
            self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder, num_processes=max(1, self.workers))
            self._save_debug_information()
            self._describe_run()
        if self.is_ddp:
            dist.barrier()

    def _take_over_folder(self) -> None:
        fold = self.fold_folder
        fold.remove_partial_files()
        with fold.shared_files():
            if fold.others_depend_on_plans():  # one may have started since this trainer was made
                self._check_settings(fold.model_folder, read_json(fold.model_folder / "plans.json"))
            if not self.resumed and (moved := fold.set_earlier_run_aside(Path(self.log_file))):
                self.print_to_log_file(f"Moved the earlier run in this fold to {moved}. To resume a run, add --c.")
            if (fold.folder / FINAL).exists() and self.current_epoch < self.num_epochs:
                (fold.folder / FINAL).replace(fold.folder / LATEST)  # or the next --c would prefer it to a newer one
            fingerprint = read_json(Path(self.preprocessed_dataset_folder_base, "dataset_fingerprint.json"))
            write_json(fold.model_folder / "dataset_fingerprint.json", fingerprint)
            write_json(fold.model_folder / "dataset.json", self.dataset_json)
            write_json(fold.model_folder / "plans.json", self.plans_manager.plans)
            fold.training.acquire()

    def _check_settings(self, model: Path, plans: dict) -> None:
        check_format(plans)
        stored = plans["configurations"][self.configuration_name][KEY]
        refuse(model, differences(stored, self.settings.as_block()))

    def _describe_run(self) -> None:
        settings, log = self.settings, self.print_to_log_file
        parameters = sum(parameter.numel() for parameter in self.bare_network.parameters())
        log(f"{type(self.bare_network).__name__}, size {settings.size}, {parameters / 1e6:.2f} M parameters")
        log(f"patch_size {self.configuration_manager.patch_size}, batch_size {self.configuration_manager.batch_size}")
        precision = self.autocast_dtype or torch.float32
        log(f"{precision} on {self.device}, {torch.get_num_threads()} threads, {self.workers} workers")
        if settings.network == "csmunet":
            log(f"Scan back end: {scan_backend(self.device)}")
        if settings.mirroring == "never" and (pairs := left_right_pairs(self.dataset_json["labels"])):
            log(f"Mirroring is off: it would swap {' and '.join(pairs[0])}")
        if self.fold == "all":
            log("Fold all has no validation cases: every Dice below is a training score")
        log(f"Settings: {json.dumps(settings.as_block())}")

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.local_rank == 0:
            self.logger.local_logger.plot_progress_png(self.output_folder, now=True)

    def save_checkpoint(self, filename: str) -> None:
        self._save(Path(filename), self.current_epoch + 1)

    def _save(self, path: Path, finished_epochs: int) -> None:
        """nnU-Net's keys, holding only tensors and plain values."""
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        log = {key: values[:finished_epochs] for key, values in self.logger.get_checkpoint().items()}
        checkpoint = {
            "network_weights": self.bare_network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict() if self.grad_scaler else None,
            "logging": json.loads(json.dumps(log, default=float)),
            "_best_ema": None if self._best_ema is None else float(self._best_ema),
            "current_epoch": finished_epochs,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
        }
        write_checkpoint(path, checkpoint)

    @plain_errors()
    def load_checkpoint(self, filename_or_checkpoint: dict | str) -> None:
        source = filename_or_checkpoint
        checkpoint = source if isinstance(source, dict) else load_checkpoint(Path(source))
        self._check_settings(self.fold_folder.folder, checkpoint["init_args"]["plans"])
        if not self.was_initialized:
            self.initialize(pretrained=False)
        self.bare_network.load_state_dict(checkpoint["network_weights"])
        self.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if self.grad_scaler and checkpoint["grad_scaler_state"]:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch: int = checkpoint["current_epoch"]
        self._best_ema: float | None = checkpoint["_best_ema"]
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
        self.resumed = True

    @plain_errors()
    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        self.set_deep_supervision_enabled(False)
        summary = validate(self, self.bare_network.eval(), save_probabilities)
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if summary:
            dice = summary["foreground_mean"]["Dice"]
            self.logger.log_summary("final_val/foreground_dice", dice)
            name = (
                "Mean Dice on the training cases (a training score)" if self.fold == "all" else "Mean Validation Dice"
            )
            self.print_to_log_file(f"{name}: ", dice)
