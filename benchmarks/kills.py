"""Kill a training again and again, every other time during a save, and resume it to its end.

Give nnUNetv2_train's arguments, for a short configuration with a seed. It trains into a temporary results folder.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

KILLS = 20


def train(results: Path) -> subprocess.Popen:
    return subprocess.Popen(
        ["nnUNetv2_train", *sys.argv[1:], "--c"],
        env=os.environ | {"nnUNet_results": str(results), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def final_weights(results: Path) -> list[torch.Tensor]:
    with train(results) as run:
        run.communicate()
    if run.returncode:
        raise SystemExit(f"The run ended with status {run.returncode}.")
    (checkpoint,) = results.glob("*/*/fold_*/checkpoint_final.pth")
    return list(torch.load(checkpoint, weights_only=True)["network_weights"].values())


def kill_once(results: Path, *, while_saving: bool) -> bool:
    """Returns whether a checkpoint was left half-written."""

    def saving() -> bool:
        return any(results.glob("*/*/fold_*/.partial-*.pth"))

    with train(results) as run:
        next((line for line in run.stdout if "Epoch" in line), None)
        time.sleep(random.uniform(0, 1))
        while while_saving and not saving() and run.poll() is None:
            time.sleep(0.001)
        if run.poll() is not None:
            raise SystemExit(
                f"The run ended by itself with status {run.returncode}. If that is 0, give it more epochs."
            )
        os.killpg(run.pid, signal.SIGKILL)
    return saving()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        killed, unbroken = Path(folder, "killed"), Path(folder, "unbroken")
        partial = sum(kill_once(killed, while_saving=index % 2 == 1) for index in range(KILLS))
        equal = all(map(torch.equal, final_weights(killed), final_weights(unbroken)))
    print(f"{KILLS} kills, {partial} of them during a save. Weights equal to an unbroken run's: {equal}")
    sys.exit(not equal)
