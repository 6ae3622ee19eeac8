"""Times the evaluation beside mikan-rs and MedPy, on real labels and imitated predictions.

    python benchmarks/evaluate.py LABEL_FOLDER... --mikan PYTHON [--medpy] [--keep FOLDER]

mikan-rs has no build for this project's Python, so PYTHON is an interpreter that has it and SimpleITK. Every tool
runs in a process of its own, through this file.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

KINDS = ("smooth", "noisy")
sitk.ProcessObject.SetGlobalWarningDisplay(False)  # about every ACDC header


def imitate(labels: np.ndarray, pixel: float, noisy: bool, rng: np.random.Generator) -> np.ndarray:
    """A prediction: moved by one slice, and warped by a smooth field of about 2 mm.

    A noisy one also has ragged edges, and one voxel in a thousand, anywhere, takes a random organ's label.
    """

    def interpolation(size: int, knots: int) -> np.ndarray:
        return np.maximum(0, 1 - abs(np.linspace(0, knots - 1, size)[:, None] - np.arange(knots))).astype(np.float32)

    depth, height, width = labels.shape
    coarse = rng.normal(0, 2 / pixel, (depth // 6 + 2, 2, 18, 18)).astype(np.float32)
    fields = np.tensordot(interpolation(depth, len(coarse)), coarse, 1)
    grid, prediction = np.indices((height, width)), np.empty_like(labels)
    for index, field in enumerate(fields):
        shift = interpolation(height, 18) @ field @ interpolation(width, 18).T
        if noisy:
            shift += rng.standard_normal(shift.shape, np.float32)
        source = np.ravel_multi_index(grid + shift.round().astype(int), (height, width), mode="clip")
        prediction[index] = labels[max(index - 1, 0)].take(source)
    if noisy:
        specks = rng.integers(labels.size, size=labels.size // 1000)
        prediction.flat[specks] = rng.choice(np.unique(labels[labels > 0]), specks.size)
    return prediction


def prepare(source: Path, folder: Path) -> None:
    """Writes the predictions, and each case's labels so that no peer pays for finding them."""
    labels = {}
    for seed, path in enumerate(sorted(source.glob("*.nii.gz"))):
        image = sitk.ReadImage(path, sitk.sitkUInt8)
        array = sitk.GetArrayFromImage(image)
        labels[path.name] = np.unique(array[array > 0]).tolist()
        for kind in KINDS:
            imitated = imitate(array, image.GetSpacing()[0], kind == "noisy", np.random.default_rng(seed))
            prediction = sitk.GetImageFromArray(imitated)
            prediction.CopyInformation(image)
            (folder / kind).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(prediction, folder / kind / path.name)
    (folder / "labels.json").write_text(json.dumps(labels))


def work(tool: str, source: Path, predictions: Path, cases: int) -> None:
    """Prints the seconds that each case takes once it is in memory, and each organ's HD95 and ASSD."""
    if tool == "ours":
        from nnunet_mamba.evaluation import score_masks
    elif tool == "mikan":
        import mikan
    else:
        from medpy.metric import binary
    seconds, distances = [], []
    for name, labels in list(json.loads((predictions.parent / "labels.json").read_text()).items())[: cases or None]:
        images = [sitk.ReadImage(folder / name, sitk.sitkUInt8) for folder in (source, predictions)]
        reference, prediction = map(sitk.GetArrayViewFromImage, images)
        spacing = images[0].GetSpacing()[::-1]
        start = time.perf_counter()
        if tool == "ours":
            distances += [(each.hd95, each.assd) for each in score_masks(reference, prediction, spacing).values()]
        elif tool == "mikan":
            mikan.ArrayEvaluator(reference, prediction, spacing[::-1]).labels(labels).metrics(["dice", "hd95", "assd"])
        else:
            labels = labels[:1]  # its time goes with the image's size, whatever the organ
            masks = prediction == labels[0], reference == labels[0]
            binary.dc(*masks)
            distances.append((binary.hd95(*masks, spacing), binary.assd(*masks, spacing)))
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "distances": distances}))


def run(*command: object) -> tuple[str, float, float]:
    """A process's output, seconds and peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss / 1e6


def race(source: Path, predictions: Path, mikan_python: str, with_medpy: bool) -> None:
    def worker(python: str, tool: str, cases: int = 0) -> tuple[dict, float]:
        output, seconds, _ = run(python, __file__, "--work", tool, source, predictions, cases)
        return json.loads(output), seconds

    ours, _ = worker(sys.executable, "ours")
    _, command, memory = run(sys.executable, "-m", "nnunet_mamba", "evaluate", source, predictions)
    peer, script = worker(mikan_python, "mikan")
    ratios = np.divide(peer["seconds"], ours["seconds"])
    own, other = np.mean(ours["seconds"]), np.mean(peer["seconds"])
    print(f"{source.name}, {predictions.name}, {len(ratios)} cases")
    print(f"  a case in memory: {own:.4f} s, mikan-rs {other:.4f} s: {other / own:.1f}x (lowest {ratios.min():.1f}x)")
    print(f"  whole command:    {command:.2f} s, mikan-rs {script:.2f} s: {script / command:.1f}x; {memory:.2f} GB")
    if with_medpy:
        medpy, _ = worker(sys.executable, "medpy", cases=1)
        own, other = ours["seconds"][0], medpy["seconds"][0]
        error = abs(np.subtract(medpy["distances"][0], ours["distances"][0])).max()
        print(f"  first case, every organ: {own:.4f} s; MedPy, one organ: {other:.2f} s, {error:.0e} mm apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="LABEL_FOLDER")
    parser.add_argument("--mikan", required=True, metavar="PYTHON")
    parser.add_argument("--medpy", action="store_true", help="also time MedPy, on one organ of the first smooth case")
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=KINDS, help="of predictions to time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the predictions here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for number, source in enumerate(arguments.folders):
            folder = arguments.keep / source.name if arguments.keep else Path(scratch, str(number))
            if not (folder / "labels.json").exists():
                # In a child, because Linux counts a parent's peak memory in its children's.
                run(sys.executable, __file__, "--prepare", source, folder)
            for kind in arguments.kinds:
                race(source, folder / kind, arguments.mikan, arguments.medpy and kind == "smooth")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]), int(sys.argv[5]))
    elif sys.argv[1:2] == ["--prepare"]:
        prepare(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main()
