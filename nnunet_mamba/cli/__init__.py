"""The `nnunet-mamba` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from nnunet_mamba.errors import UserError

COMMANDS = {
    "demo": "train and score both networks on a small synthetic dataset, or on ACDC",
    "doctor": "check the installation and say how to mend each fault",
    "convert": "turn a Synapse, ACDC, UW-Madison or WORD download into an nnU-Net dataset",
    "configure": "add a file of experiment configurations to a dataset's plans",
    "train": "nnUNetv2_train with clear errors, and the entry point for torchrun",
    "predict": "segment images with a trained model, quickly and in bounded memory",
    "evaluate": "score predicted masks against reference masks",
    "compare": "compare evaluated methods, with paired statistics",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="nnunet-mamba", description="Mamba networks for stock nnU-Net v2.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # only the chosen command pays for its imports
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
