"""`nnunet-mamba evaluate`."""

import argparse

from nnunet_mamba.evaluation import evaluate
from nnunet_mamba.evaluation.metrics import DEFAULT_TOLERANCE
from nnunet_mamba.evaluation.protocols import DEFAULT, PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="a folder of reference masks, such as labelsTs")
    add("predictions", metavar="PREDICTIONS", help="a folder of masks, a fold's validation folder, or a model folder")
    add("-o", "--output", metavar="FOLDER", help="for the scores and the report (default: PREDICTIONS/evaluation)")
    add("--images", metavar="FOLDER", help="draw the report's masks on these images")
    add("--protocol", choices=PROTOCOLS, default=DEFAULT.name, help="also score by a published convention")
    add("--dataset-json", metavar="FILE", help="names, regions and the ignore label (default: found beside the masks)")
    add("--labels", nargs="+", metavar="LABEL", help="score only these, in this order; a region is written 1+2")
    add("--tolerance", type=float, default=DEFAULT_TOLERANCE, metavar="MM", help="of NSD (default: %(default)g)")
    add("--patients", metavar="FILE", help="each case's patient: CSV with the columns case,patient, or JSON")
    add("--cases", nargs="+", metavar="CASE", help="score only these")
    add("--folds", nargs="+", metavar="FOLD", help="of a model folder (default: every numbered fold that it has)")
    add("--splits", metavar="FILE", help="the splits_final.json that the model was trained with")
    add("--ignore-headers", action="store_true", help="take the predictions to lie on their references' grids")


def run(arguments: argparse.Namespace) -> None:
    result = evaluate(**{name: value for name, value in vars(arguments).items() if name != "run"})
    result.table().print()
    print(f"Report: {result.report}")
