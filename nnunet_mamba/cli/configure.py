import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a JSON file of configurations, or a shipped one's name: evim_acdc")
    parser.add_argument("-d", dest="dataset", required=True, help="dataset number or name")
    parser.add_argument("-p", dest="plans", default="nnUNetPlans", help="plans name (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace different configurations of the same names")


def run(arguments: argparse.Namespace) -> None:
    from nnunet_mamba.workflows.configure import configure

    commands = configure(arguments.dataset, arguments.file, arguments.plans, overwrite=arguments.overwrite)
    print(f"# {arguments.plans} has these configurations now. Run:")
    width = max(len(command.line) for command in commands if command.cost)
    for command in commands:
        if cost := command.cost:
            print(f"{command.line:{width}}  # {cost.parameters / 1e6:.2f} M parameters, {cost.flops / 1e9:.2f} GFLOPs")
        else:
            print(command.line)
