"""Starts a training, alone or as one rank under torchrun."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.run import run_training as stock
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.checkpoint import load_checkpoint
from nnunet_mamba.io.folders import dataset_folder, nnunet_folder, plans_file
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.training import trainers
from nnunet_mamba.training.fold import BEST, FINAL
from nnunet_mamba.training.preflight import usable_device


@dataclass(frozen=True)
class Run:
    """nnUNetv2_train's arguments."""

    dataset: str
    configuration: str
    fold: int | str
    trainer: str
    plans: str = "nnUNetPlans"
    pretrained_weights: Path | None = None
    num_gpus: int = 1
    npz: bool = False
    resume: bool = False
    val: bool = False
    val_best: bool = False
    disable_checkpointing: bool = False
    device: str = "cuda"


def train(run: Run) -> None:
    if run.resume and (run.val or run.pretrained_weights):
        raise UserError("--c resumes a training, so it cannot be combined with --val or -pretrained_weights.")
    if run.val_best and run.disable_checkpointing:
        raise UserError("--val_best needs a checkpoint: drop --disable_checkpointing.")
    nnunet_folder("nnUNet_results")
    usable_device(torch.device(run.device), distributed=False)
    _load_plans(run)
    if "LOCAL_RANK" in os.environ or run.num_gpus == 1:
        _train_rank(run)
    else:
        address = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(stock.find_free_network_port())}
        torch.multiprocessing.spawn(_train_spawned, (run, address), run.num_gpus)


def _train_spawned(rank: int, run: Run, address: dict[str, str]) -> None:
    os.environ.update(address, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run.num_gpus))
    _train_rank(run)


def _train_rank(run: Run) -> None:
    distributed = "LOCAL_RANK" in os.environ
    if distributed:
        if run.device == "cuda":
            if (card := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
                raise UserError(f"This node has {torch.cuda.device_count()} cards: start no more processes than that.")
            torch.cuda.set_device(card)
        dist.init_process_group("nccl" if run.device == "cuda" else "gloo")
    plans, dataset_json = _load_plans(run)
    trainer = _trainer_class(run.trainer)(
        plans | {"continue_training": run.resume}, run.configuration, run.fold, dataset_json, torch.device(run.device)
    )
    trainer.disable_checkpointing = run.disable_checkpointing
    if run.val and not Path(trainer.output_folder, FINAL).exists():
        raise UserError(f"{trainer.output_folder} has no {FINAL} to validate. Finish the training with --c.")
    stock.maybe_load_checkpoint(trainer, run.resume, run.val)
    torch.backends.cudnn.benchmark = True
    if not run.val:
        if run.pretrained_weights:
            _start_from(run.pretrained_weights, trainer)
        trainer.run_training()
    if distributed:
        dist.barrier()  # rank 0 has written its checkpoints
    if run.val_best:
        trainer.load_checkpoint(str(Path(trainer.output_folder, BEST)))
    trainer.perform_actual_validation(run.npz)
    if distributed:
        dist.destroy_process_group()


def _load_plans(run: Run) -> tuple[dict, dict]:
    folder = dataset_folder("nnUNet_preprocessed", run.dataset)
    return read_json(plans_file(folder, run.plans)), read_json(folder / "dataset.json")


def _trainer_class(name: str) -> Any:
    try:
        return getattr(trainers, name, None) or recursive_find_trainer_class_by_name(name)
    except RuntimeError as error:
        raise UserError(f"There is no trainer {name}. Ours are nnUNetTrainerEViM and nnUNetTrainerCSMUNet.") from error


def _start_from(path: Path, trainer: Any) -> None:
    """All but the heads. nnU-Net's own loader would map the weights to the card whose index is the global rank."""
    weights = load_checkpoint(path)["network_weights"]
    trainer.initialize()
    network = getattr(trainer, "bare_network", trainer.network)
    wanted = {key: tensor for key, tensor in network.state_dict().items() if ".seg_layers." not in key}
    if unfit := [key for key, tensor in wanted.items() if key not in weights or weights[key].shape != tensor.shape]:
        raise UserError(f"{path} does not fit this network: it lacks {unfit[0]}, or has it in another shape.")
    network.load_state_dict({key: weights[key] for key in wanted}, strict=False)
    trainer.print_to_log_file(f"Loaded {len(wanted)} tensors from {path}")
