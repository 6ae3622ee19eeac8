import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a fault."


def run(arguments: argparse.Namespace) -> int:
    from nnunet_mamba.workflows.doctor import diagnose

    faults = 0
    for finding in diagnose():
        print(f"{'FAULT' if finding.fault else 'ok':5}  {finding.topic}: {finding.text}", flush=True)
        faults += finding.fault
    return 1 if faults else 0
