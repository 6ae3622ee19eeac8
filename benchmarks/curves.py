"""Draw finished runs' losses and pseudo Dice against their training time, from the logs in their checkpoints."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch


def main(folds: list[Path], output: Path) -> None:
    figure, (losses, dice) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for fold in folds:
        checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=True, mmap=True)
        log, name = checkpoint["logging"], checkpoint["trainer_name"].removeprefix("nnUNetTrainer")
        minutes = np.cumsum(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"])) / 60
        (line,) = losses.plot(minutes, log["train_losses"], label=f"{name}, training")
        losses.plot(minutes, log["val_losses"], ":", color=line.get_color(), label=f"{name}, validation")
        dice.plot(minutes, log["mean_fg_dice"], label=name)
        print(f"{fold}: {minutes[-1]:.0f} min")
    losses.set(xlabel="minutes", ylabel="loss", ylim=(0, None))
    dice.set(xlabel="minutes", ylabel="pseudo Dice on validation patches", ylim=(0, 1))
    losses.legend()
    dice.legend()
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folds", nargs="+", type=Path, help="fold_N folders")
    parser.add_argument("-o", "--output", type=Path, default=Path("curves.png"))
    main(**vars(parser.parse_args()))
