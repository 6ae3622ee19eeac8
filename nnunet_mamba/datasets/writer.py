"""The one writer of nnU-Net's raw format."""

import math
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import imagecodecs
import nibabel
import numpy as np
from PIL import Image
from tqdm import tqdm

from nnunet_mamba.datasets.contact_sheet import make_tile, write_contact_sheet
from nnunet_mamba.datasets.dataset import Case, Dataset, Scan
from nnunet_mamba.datasets.destination import claim, staged
from nnunet_mamba.datasets.folds import FOLDS, make_folds
from nnunet_mamba.datasets.labels import counts_by_slice
from nnunet_mamba.datasets.summary import CONTACT_SHEET
from nnunet_mamba.errors import UserError
from nnunet_mamba.io.json_files import write_json
from nnunet_mamba.resources import allowed_cpus, available_memory

_ENDING = ".nii.gz"
_MOST_WORKERS = 8
_BYTES_A_WORKER = 2 * 2**30


class Output(TypedDict, total=False):
    """The keywords that every converter passes on to `write_dataset`."""

    raw_folder: Path | None
    overwrite: bool
    workers: int | None


class _Written(NamedTuple):
    case: Case
    slices: int
    findings: Mapping[str, int]
    millilitres: np.ndarray | None = None  # of each label value
    tile: Image.Image | None = None


def write_dataset(
    dataset: Dataset,
    dataset_id: int,
    *,
    raw_folder: Path | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    source: Path | None = None,
) -> Path:
    """Write images, labels, dataset.json, splits_final.json and a contact sheet, and return their folder.

    `raw_folder` defaults to nnUNet_raw. Each of `workers` threads holds one case. `source` is never overwritten.
    """
    if workers is None:
        workers = max(1, min(allowed_cpus(), _MOST_WORKERS, available_memory() // _BYTES_A_WORKER))
    if workers < 1:
        raise UserError(f"The number of workers must be at least 1, not {workers}.")
    target, stale = claim(dataset.name, dataset_id, raw_folder, overwrite)
    if source and source.is_relative_to(target.resolve()):
        raise UserError(f"{source} lies in {target}, so replacing that would delete it. Choose another id with -d.")
    cases = sorted(dataset.cases, key=lambda case: (case.part, case.name))
    folds = make_folds(dataset)
    with staged(target, overwrite) as folder:
        for name in ("imagesTr", "labelsTr"):
            (folder / name).mkdir()
        # Threads suffice: codecs and numpy release the interpreter's lock. A failure cancels the cases in wait.
        with ThreadPoolExecutor(workers) as pool:
            results = pool.map(partial(_write_case, dataset=dataset, folder=folder), cases)
            written = list(tqdm(results, target.name, len(cases), unit="case", disable=None))
        if tiles := {f"{done.case.name} ({done.case.part})": done.tile for done in written if done.tile}:
            write_contact_sheet(folder / CONTACT_SHEET, tiles, dataset)
        notes = [*dataset.notes, *_cautions(dataset, folds, stale)]
        write_json(folder / "dataset.json", _dataset_json(dataset, written, notes))
        write_json(folder / "splits_final.json", folds)
    return target


def _write_case(case: Case, dataset: Dataset, folder: Path) -> _Written:
    scan = case.load()
    _write_volume(folder / f"images{case.part}" / f"{case.name}_0000{_ENDING}", scan.image, scan)
    done = _Written(case, len(scan.image), scan.findings)
    if scan.labels is None:
        return done
    _write_volume(folder / f"labels{case.part}" / f"{case.name}{_ENDING}", scan.labels, scan)
    counts = counts_by_slice(scan.labels)
    millilitres = counts.sum(axis=0) * math.prod(scan.spacing) / 1000
    return done._replace(millilitres=millilitres, tile=make_tile(scan, counts, dataset))


def _write_volume(path: Path, array: np.ndarray, scan: Scan) -> None:
    """A fresh header, and ISA-L's gzip, which is several times faster than SimpleITK's writer."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(scan.direction, (3, 3)) * scan.spacing, scan.origin])
    affine[:2] *= -1  # NIfTI's world is RAS, ITK's is LPS
    header = nibabel.Nifti1Header()
    header.set_data_shape(array.shape[::-1])
    header.set_data_dtype(array.dtype)
    header.set_data_offset(header.single_vox_offset)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    content = b"".join([header.binaryblock.ljust(header.single_vox_offset, b"\0"), np.ascontiguousarray(array).data])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(imagecodecs.isal_encode(content, gzip=True))


def _cautions(dataset: Dataset, folds: list[dict[str, list[str]]], stale: list[Path]) -> list[str]:
    cautions = [f"{path} was made from an earlier conversion: move or delete it before going on." for path in stale]
    if not folds[0]["train"]:
        cautions.append("No training case is present, so this dataset serves only for testing.")
    elif not folds[0]["val"]:
        cautions.append("One training patient cannot be split into folds: train with the fold `all`.")
    elif dataset.validation_patients and len(folds) == FOLDS:
        cautions.append("There is no fold 5: the published split's training or validation patients are all absent.")
    return cautions


def _dataset_json(dataset: Dataset, written: list[_Written], notes: list[str]) -> dict[str, Any]:
    numbers = {organ: number for number, organ in enumerate(dataset.organs, 1)}
    parts = sorted({done.case.part for done in written})
    findings: Counter[str] = Counter()
    for done in written:
        findings.update(done.findings)
    return {
        "name": dataset.name,
        "description": dataset.description,
        "citation": dataset.citation,
        "licence": dataset.licence,
        "channel_names": {"0": dataset.channel},
        "labels": {"background": 0, **(dataset.regions or numbers)},
        **({"regions_class_order": list(numbers.values())} if dataset.regions else {}),
        "numTraining": sum(done.case.part == "Tr" for done in written),
        "file_ending": _ENDING,
        **dataset.details,
        "patients": {done.case.name: done.case.patient for done in written},
        "conversion": {
            "folders": {f"images{part}": _part_counts(part, written) for part in parts},
            "organs": {organ: _organ_counts(list(dataset.label_values(organ)), written) for organ in dataset.organs},
            "findings": findings,
            "notes": notes,
        },
    }


def _part_counts(part: str, written: list[_Written]) -> dict[str, int]:
    members = [done for done in written if done.case.part == part]
    return {
        "cases": len(members),
        "patients": len({done.case.patient for done in members}),
        "slices": sum(done.slices for done in members),
        "labelled": sum(done.millilitres is not None for done in members),
    }


def _organ_counts(values: list[int], written: list[_Written]) -> dict[str, float]:
    volumes = [float(done.millilitres[values].sum()) for done in written if done.millilitres is not None]
    present = [volume for volume in volumes if volume]
    return {"cases": len(present), "mean_ml": round(sum(present) / max(len(present), 1), 1)}
