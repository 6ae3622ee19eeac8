"""Train each small network and its convolutional control with three seeds, and compare them on the fold's validation.

Run `nnunet-mamba configure -d DATASET cpu` first. A finished training is not repeated, and a broken one resumes.
"""

import argparse
import itertools
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nnunet_mamba.io.folders import dataset_folder
from nnunet_mamba.io.json_files import write_json
from nnunet_mamba.settings.block import TRAINERS

ARMS = list(itertools.product(("control", "mamba"), (1, 2, 3)))


def run(*words: object, quiet: bool = True) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL if quiet else None)


def main(dataset: str, fold: int, recipe: str, device: str, jobs: int) -> None:
    configurations = {
        f"{recipe}_{arm}_{seed}": {
            "inherits_from": recipe,
            "nnunet_mamba": {"seed": seed} | {network: {"state_space": arm == "mamba"} for network in TRAINERS},
        }
        for arm, seed in ARMS
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_json(file := Path(scratch, "arms.json"), {"configurations": configurations})
        run("nnunet-mamba", "configure", "-d", dataset, file)

    def score(trainer: str, name: str) -> Path:
        raw = dataset_folder("nnUNet_raw", dataset)
        run("nnUNetv2_train", dataset, name, fold, "-tr", trainer, "-device", device, "--c")
        folder = dataset_folder("nnUNet_results", dataset) / f"{trainer}__nnUNetPlans__{name}" / f"fold_{fold}"
        run("nnunet-mamba", "evaluate", raw, folder / "validation", "-o", folder / "scores")
        return folder / "scores"

    with ThreadPoolExecutor(jobs) as pool:
        scores = {name: [pool.submit(score, name, arm) for arm in configurations] for name in TRAINERS.values()}
        for trainer, futures in scores.items():
            print(trainer, flush=True)
            folders, names = [future.result() for future in futures], [arm for arm, _ in ARMS]
            run("nnunet-mamba", "compare", *folders, "--names", *names, "--format", "markdown", quiet=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("fold", type=int)
    parser.add_argument("--recipe", default="cpu_5min")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="trainings at a time; set OMP_NUM_THREADS to suit")
    main(**vars(parser.parse_args()))
