"""Train the peer that the CPU recipes must beat: a small, tuned U-Net in nnU-Net's own trainer.

Its closing validation is nnU-Net's too. The last line printed is the training time, which excludes that validation.
"""

import argparse
import os
import time

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_mamba.allocator import keep_freed_memory
from nnunet_mamba.io.folders import dataset_folder
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.precision import autocast_dtype
from nnunet_mamba.resources import allowed_cpus

CPU = torch.device("cpu")
STAGES = 5


class TunedUNet(nnUNetTrainer):
    def initialize(self) -> None:
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 40, 100, 1
        self.initial_lr, self.oversample_foreground_percent = 3e-3, 0.67
        super().initialize()
        self.network.to(memory_format=torch.channels_last)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        optimizer = torch.optim.AdamW(self.network.parameters(), self.initial_lr, fused=True)
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)

    def train_step(self, batch: dict) -> dict:
        self.optimizer.zero_grad(set_to_none=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast_dtype(CPU) is not None):
            outputs = self.network(batch["data"].to(memory_format=torch.channels_last))
        loss = self.loss([output.float().contiguous() for output in outputs], batch["target"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 12)
        self.optimizer.step()
        return {"loss": loss.detach().numpy()}


def main(dataset: str, fold: int) -> None:
    folder = dataset_folder("nnUNet_preprocessed", dataset)
    plans = read_json(folder / "nnUNetPlans.json") | {"continue_training": False}
    planned = plans["configurations"]["2d"]
    planned |= {"patch_size": [128, 128], "batch_size": 8}
    planned["architecture"]["arch_kwargs"] |= {
        "n_stages": STAGES,
        "features_per_stage": [16 * 2**stage for stage in range(STAGES)],
        "kernel_sizes": [[3, 3]] * STAGES,
        "strides": [[1, 1]] + [[2, 2]] * (STAGES - 1),
        "n_conv_per_stage": [2] * STAGES,
        "n_conv_per_stage_decoder": [2] * (STAGES - 1),
        "norm_op": "torch.nn.BatchNorm2d",
    }
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", allowed_cpus())))
    keep_freed_memory()  # as our trainers do
    trainer = TunedUNet(plans, "2d", fold, read_json(folder / "dataset.json"), CPU)
    start = time.perf_counter()
    trainer.run_training()
    seconds = time.perf_counter() - start
    trainer.perform_actual_validation()
    print(f"Trained in {seconds:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("fold", type=int)
    main(**vars(parser.parse_args()))
