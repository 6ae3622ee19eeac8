import argparse
from pathlib import Path


def _fold(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a fold is a number or `all`, not {text}")
    return text if text == "all" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", help="dataset number or name")
    add("configuration", help="such as 2d or 3d_fullres")
    add("fold", type=_fold, help="a number, or `all`")
    add("-tr", dest="trainer", required=True, help="such as nnUNetTrainerEViM or nnUNetTrainerCSMUNet")
    add("-p", dest="plans", default="nnUNetPlans", help="plans name (default: %(default)s)")
    add("-pretrained_weights", type=Path, help="start from this checkpoint, heads excepted")
    add("-num_gpus", type=int, default=1, help="processes on this machine; not needed under torchrun")
    add("--npz", action="store_true", help="save the validation's probabilities, for ensembling")
    add("--c", dest="resume", action="store_true", help="resume from the latest checkpoint")
    add("--val", action="store_true", help="only validate a finished training")
    add("--val_best", action="store_true", help="validate the best checkpoint, not the final one")
    add("--disable_checkpointing", action="store_true", help="write no checkpoints")
    add("-device", choices=["cuda", "cpu", "mps"], default="cuda")


def run(arguments: argparse.Namespace) -> None:
    from nnunet_mamba.training.launch import Run, train

    train(Run(**{name: value for name, value in vars(arguments).items() if name != "run"}))
