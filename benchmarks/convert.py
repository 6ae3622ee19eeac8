"""Time `nnunet-mamba convert` on generated downloads of full size, beside plain pandas and SimpleITK loops.

    python benchmarks/convert.py SCRATCH [--only uw-madison ...] [--cases N]

Downloads are generated once, in SCRATCH, by hard-linking a few synthetic scans under all the names. So they are
read from the file cache. Each timing is one run of a fresh process, imports included.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def link(original, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.hardlink_to(original)


def generate(form, root, cases):
    import generated_downloads as downloads

    from nnunet_mamba.datasets import published

    seeds = root / ".seeds"
    grids = dict(list(published.grids("acdc" if form == "acdc" else "synapse").items())[:cases])
    if form == "acdc":
        for patient, grid in grids.items():
            downloads.write_acdc(root, [patient], grid.shape[::-1])
    elif form == "synapse":  # 30 scans of 126 slices are as large as BTCV's 3,779 slices
        for seed in downloads.write_btcv(seeds, [1], (512, 512, 126)).rglob("*.nii.gz"):
            for patient in grids:
                link(seed, root / seed.name.replace("0001", f"{patient:04d}"))
    elif form == "synapse-transunet":
        image, labels = downloads.phantom((512, 512, 198))
        downloads.write_synapse_arrays(seeds, 0, image, labels, as_volume=False, compress=False)
        for patient, grid in grids.items():
            picked = np.linspace(0, 197, grid.shape[0]).astype(int)
            if patient in published.SYNAPSE_TEST:
                volumes = image[..., picked], labels[..., picked]
                downloads.write_synapse_arrays(root, patient, *volumes, as_volume=True, compress=False)
                continue
            for index, seed in enumerate(picked):
                name = f"train_npz/case{patient:04d}_slice{index:03d}.npz"
                link(seeds / f"train_npz/case0000_slice{seed:03d}.npz", root / name)
    elif form == "word":
        for seed in downloads.write_word(seeds, {"Tr": [2]}, (512, 512, 200)).rglob("*.nii.gz"):
            for patient in published.WORD_PATIENTS[:cases]:
                folder = seed.parent.name.replace("Tr", "Ts" if patient in published.WORD_TEST else "Tr")
                link(seed, root / folder / f"word_{patient:04d}.nii.gz")
    else:  # 274 scans, 38,496 slices
        shapes = {"case1_day1": (266, 266, 144), "case1_day2": (360, 310, 144), "case1_day3": (266, 266, 80)}
        downloads.write_uw_madison(seeds, {name: downloads.uw_scan(shape) for name, shape in shapes.items()})
        header, *rows = (seeds / "train.csv").read_text().splitlines()
        table = [header]
        for index in range(274)[:cases]:
            seed = f"case1_day{3 if index >= 259 else 2 if index % 3 == 2 else 1}"
            patient = f"case{200 + index % 85}"
            scan = f"{patient}_day{index}"
            table += [row.replace(seed, scan) for row in rows if row.startswith(seed)]
            for png in (seeds / "train/case1" / seed / "scans").iterdir():
                link(png, root / "train" / patient / scan / "scans" / png.name)
        (root / "train.csv").write_text("\n".join(table) + "\n")


def plain_uw_madison(source, target):
    import pandas as pd
    import SimpleITK as sitk

    table = pd.read_csv(source / "train.csv").dropna()
    masks = dict(zip(zip(table["id"], table["class"], strict=True), table["segmentation"], strict=True))
    for scan in sorted(source.glob("train/*/*")):
        files = sorted(scan.glob("scans/*.png"))
        image = np.stack([sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in files])
        labels = np.zeros(image.shape, np.uint8)
        for file, plane in zip(files, labels.reshape(len(files), -1), strict=True):
            for value, organ in enumerate(("large_bowel", "small_bowel", "stomach"), 1):
                runs = [int(number) for number in masks.get((f"{scan.name}_{file.name[:10]}", organ), "").split()]
                for start, length in zip(runs[::2], runs[1::2], strict=True):
                    plane[start - 1 : start - 1 + length] = value
        for suffix, array in (("_0000", image), ("", labels)):
            volume = sitk.GetImageFromArray(array)
            volume.SetSpacing((1.5, 1.5, 3))
            sitk.WriteImage(volume, target / f"{scan.name}{suffix}.nii.gz")


def plain_nifti(source, target):
    """Read and write each file again, with no check and no renumbering."""
    import SimpleITK as sitk

    for file in source.rglob("*.nii.gz"):
        if ".seeds" not in file.parts:
            sitk.WriteImage(sitk.ReadImage(file), target / f"{file.parent.name}_{file.name}")


PLAIN = {
    "acdc": plain_nifti,
    "synapse": plain_nifti,
    "synapse-transunet": None,
    "uw-madison": plain_uw_madison,
    "word": plain_nifti,
}


def timed(arguments, output):
    """Seconds, peak memory and size of the output."""
    output.mkdir()
    start = time.perf_counter()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}
    environment["nnUNet_raw"] = str(output)
    process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    size = sum(path.stat().st_size for path in output.rglob("*.nii.gz"))
    shutil.rmtree(output)
    if status:
        sys.exit(f"{arguments} failed")
    return seconds, f"{seconds:.1f} s, {usage.ru_maxrss / 1e3:.0f} MB of memory, {size / 1e6:.0f} MB written"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=PLAIN, default=list(PLAIN))
    parser.add_argument("--cases", type=int, help="a subset of this many patients or scans")
    parser.add_argument("--no-plain", action="store_true", help="skip the plain loops")
    parser.add_argument("--step", choices=("generate", "plain"), help="do only this, untimed")
    arguments = parser.parse_args()
    output = arguments.scratch / "output"
    for form in arguments.only:
        source = arguments.scratch / f"{form}-{arguments.cases or 'all'}"
        step = [__file__, *sys.argv[1:], "--only", form, "--step"]
        if arguments.step == "generate":
            generate(form, source, arguments.cases)
        elif arguments.step == "plain":
            PLAIN[form](source, output)
        else:
            if not source.exists():  # in a child, because Linux counts a parent's peak memory in its children's
                subprocess.run([sys.executable, *step, "generate"], check=True)
            ours, figures = timed(["-m", "nnunet_mamba", "convert", form.removesuffix("-transunet"), source], output)
            print(f"{source.name}: {figures}", flush=True)
            if PLAIN[form] and not arguments.no_plain:
                plain, figures = timed([*step, "plain"], output)
                print(f"  plain loop: {figures}; {plain / ours:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
