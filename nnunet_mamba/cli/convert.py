"""`nnunet-mamba convert`."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path

from nnunet_mamba import datasets
from nnunet_mamba.datasets.published import ACDC_SPLITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = parser.add_subparsers(required=True, metavar="DATASET")

    def add(name: str, convert: Callable[..., Path], summary: str) -> argparse.ArgumentParser:
        # An option that is not given is left out, so the function's own default holds.
        one = choices.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        default_id = inspect.signature(convert).parameters["dataset_id"].default
        one.add_argument("source", type=Path, metavar="SOURCE", help="the download's folder, its parent, or the zip")
        one.add_argument("-d", dest="dataset_id", type=int, metavar="ID", help=f"dataset id (default {default_id})")
        one.add_argument("--overwrite", action="store_true", help="replace an earlier conversion with this id")
        one.add_argument("--workers", type=int, metavar="N", help="cases at once (default: by cores and memory)")
        one.set_defaults(convert=convert)
        return one

    synapse = add("synapse", datasets.convert_synapse, "abdominal CT: raw BTCV, or TransUNet's or CASCADE's files")
    synapse.add_argument("--organs", type=int, choices=(8, 13), help="the benchmark's 8 (default), or all of BTCV's")

    acdc = add("acdc", datasets.convert_acdc, "cardiac MRI: the official download, a mirror, or h5 files")
    acdc.add_argument("--split", choices=ACDC_SPLITS, help="who is held out for testing (default acdc_mtunet)")

    uw = add("uw-madison", datasets.convert_uw_madison, "MRI of the stomach and bowel: Kaggle's folder or zip")
    uw.add_argument(
        "--regions", action="store_true", help="keep overlaps (default: stomach over small bowel over large bowel)"
    )
    uw.add_argument("--keep-bad-scans", action="store_true", help="keep the 12 scans that the organiser excludes")
    uw.add_argument("--annotated-only", action="store_true", help="drop the slices that have no mask")

    add("word", datasets.convert_word, "abdominal CT: unpacked WORD-V0.1.0, with or without its test labels")


def run(arguments: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(arguments).items() if name not in ("run", "convert")}
    print(datasets.summarise(arguments.convert(**options)))
