"""Both commands in processes of their own, as users run them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from tiny_models import blobs, ours, voxels, write_image, write_model

COMMANDS = Path(sys.executable).parent


def test_continuing_after_a_kill_completes_the_folder(model, predict, tmp_path):
    scan = write_image(tmp_path / "in/0.nii.gz", blobs((2, 30, 30)))
    for number in range(1, 40):
        scan.with_name(f"{number}.nii.gz").hardlink_to(scan)
    flags = ["-i", scan.parent, "-o", tmp_path / "out", "-m", model, "-device", "cpu", "--float32"]
    with subprocess.Popen([COMMANDS / "nnunet-mamba", "predict", *flags, "--save_probabilities"]) as process:
        while process.poll() is None and not (tmp_path / "out/0.nii.gz").exists():
            time.sleep(0.002)
        process.kill()
    first = (tmp_path / "out/0.nii.gz").read_bytes()
    assert predict(model, "--continue_prediction", "--save_probabilities") == 0
    assert [path.read_bytes() for path in (tmp_path / "out").glob("*.nii.gz")] == [first] * 40
    assert len({np.load(path)["probabilities"].tobytes() for path in (tmp_path / "out").glob("*.npz")}) == 1
    assert len(list((tmp_path / "out").iterdir())) == 3 * 40 + 2


def test_the_stock_command_stops_at_a_damaged_scan_of_our_model(tmp_path):
    write_model(tmp_path / "Dataset001_Tiny/nnUNetTrainerEViM__nnUNetPlans__tiny", **ours("nnUNetTrainerEViM"))
    scan = write_image(tmp_path / "in/cut_0000.nii.gz", blobs())
    scan.write_bytes(scan.read_bytes()[:9000])
    assert voxels(scan).shape == (5, 40, 46)  # SimpleITK alone fills the rest with zeros
    flags = "-i in -o out -d Dataset001_Tiny -c tiny -f 0 -tr nnUNetTrainerEViM -device cpu -npp 1 -nps 1"
    run = subprocess.run(
        [COMMANDS / "nnUNetv2_predict", *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"nnUNet_results": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode != 0
    assert "cut_0000.nii.gz is truncated" in run.stderr
    assert not (tmp_path / "out/cut.nii.gz").exists()
