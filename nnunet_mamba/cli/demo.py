import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="ACDC_FOLDER", help="use real ACDC, not the synthetic phantom")
    parser.add_argument("-o", dest="output", type=Path, default="nnunet-mamba-demo", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from nnunet_mamba.workflows.demo import demo

    results = demo(arguments.output, arguments.data)
    data = "ACDC" if arguments.data else "a synthetic phantom, which says nothing about real scans"
    print(f"\nHeld-out Dice on {data}:")
    for trainer, result in results.items():
        print(f"  {trainer:21} {result.mean_dice:.3f}   report: {result.report}")
