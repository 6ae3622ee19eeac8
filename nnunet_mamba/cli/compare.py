"""`nnunet-mamba compare`."""

import argparse
import json

from nnunet_mamba.evaluation import compare
from nnunet_mamba.evaluation.metrics import METRICS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="+", metavar="RESULT", help="folders that `evaluate` wrote; the first is the baseline")
    add("--names", nargs="+", metavar="NAME", help="one for each result; runs that share a name are averaged")
    add("--metric", choices=METRICS, default="dice", help="shown for each organ (default: %(default)s)")
    add("--patients", metavar="FILE", help="each case's patient, in place of what the results record")
    add("--format", choices=("terminal", "markdown", "latex", "json"), default="terminal")


def run(arguments: argparse.Namespace) -> None:
    comparison = compare(arguments.results, names=arguments.names, metric=arguments.metric, patients=arguments.patients)
    if arguments.format == "json":
        print(json.dumps(comparison.as_json(), indent=2))
        return
    for table in comparison.tables():
        if arguments.format == "terminal":
            table.print()
        else:
            print(table.markdown() if arguments.format == "markdown" else table.latex())
