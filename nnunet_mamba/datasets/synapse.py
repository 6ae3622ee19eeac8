"""Synapse: the 30 labelled scans of BTCV, raw or as the npz and h5 files of TransUNet or CASCADE."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Unpack

import numpy as np

from nnunet_mamba.datasets import forms
from nnunet_mamba.datasets.arrays import by_case, in_order, read_stack
from nnunet_mamba.datasets.dataset import LAS, Case, Dataset, Scan
from nnunet_mamba.datasets.labels import checked_labels, counts_by_slice, looked_up, renumbered
from nnunet_mamba.datasets.nifti import Pair, orientation, paired, read_pair, reoriented, with_true_spacing
from nnunet_mamba.datasets.published import SYNAPSE_TEST, Grid, grids
from nnunet_mamba.datasets.source import Source, SourceFile, open_source
from nnunet_mamba.datasets.summary import note
from nnunet_mamba.datasets.writer import Output, write_dataset
from nnunet_mamba.errors import UserError

BTCV_ORGANS = (
    *("spleen", "right_kidney", "left_kidney", "gallbladder", "esophagus", "liver", "stomach", "aorta"),
    *("inferior_vena_cava", "portal_and_splenic_vein", "pancreas", "right_adrenal_gland", "left_adrenal_gland"),
)
BENCHMARK_ORGANS = ("aorta", "gallbladder", "left_kidney", "right_kidney", "liver", "pancreas", "spleen", "stomach")

_BTCV_ID = {organ: number for number, organ in enumerate(BTCV_ORGANS, 1)}
_HIGHEST_ID = 14  # one relabelled set adds the duodenum
_LOW_HU, _HIGH_HU = -125, 275

type _Loaders = dict[int, Callable[[], Scan]]  # by patient number; scans are LAS, with BTCV's ids


def convert_synapse(source: str | Path, dataset_id: int = 17, *, organs: int = 8, **output: Unpack[Output]) -> Path:
    """Write Dataset017_Synapse and return its folder. `organs` is 8, in the benchmark's order, or 13, in BTCV's."""
    if organs not in (len(BENCHMARK_ORGANS), len(BTCV_ORGANS)):
        raise UserError(f"Synapse has 8 or 13 organs, not {organs}.")
    with open_source(source) as download:
        dataset = _dataset(download, all_organs=organs == len(BTCV_ORGANS))
        return write_dataset(dataset, dataset_id, source=download.root, **output)


def _dataset(source: Source, all_organs: bool) -> Dataset:
    files = source.find(forms.BTCV_NIFTI, lambda match: (int(match["patient"]), bool(match["label"])))
    pairs = paired({key: file for key, file in files.items() if key[0] in grids("synapse")})
    raw: _Loaders = {patient: partial(_read_raw, pair, grids("synapse")[patient]) for patient, pair in pairs.items()}
    loaders = raw or _array_loaders(source, all_organs)
    if not loaders:
        if files:
            raise UserError(f"{source.root} holds none of BTCV's labelled scans, which are in RawData/Training.")
        raise source.wrong_download("the abdomen task's RawData.zip, or TransUNet's train_npz and test_vol_h5")

    organs = BTCV_ORGANS if all_organs else BENCHMARK_ORGANS
    names = {patient: f"{'img' if raw else 'case'}{patient:04d}" for patient in loaders}
    clipped = f"HU, restored from the source's [0, 1], so clipped to [{_LOW_HU}, {_HIGH_HU}] (TransUNet's in 256 steps)"
    return Dataset(
        "Synapse",
        "CT",
        organs,
        [
            Case(name, name, partial(_with_organs, loaders[patient], organs), "Ts" if patient in SYNAPSE_TEST else "Tr")
            for patient, name in names.items()
        ],
        description=f"Abdominal CT of the BTCV challenge: {len(organs)} organs, in TransUNet's 18/12 split.",
        citation="B. Landman, Z. Xu, J. Iglesias, M. Styner, T. Langerak, A. Klein, Multi-Atlas Labeling Beyond the "
        "Cranial Vault: Workshop and Challenge, MICCAI 2015. Split: J. Chen et al., TransUNet, 2021.",
        licence="the terms accepted on joining the challenge at synapse.org (syn3193805)",
        notes=[
            *note("Absent training cases", sorted(grids("synapse").keys() - SYNAPSE_TEST - loaders.keys())),
            *note("Absent test cases", sorted(SYNAPSE_TEST - loaders.keys())),
            *note("Left out, not among the 30 labelled scans", sorted({key[0] for key in files} - pairs.keys())),
        ],
        details={} if raw else {"intensities": clipped},
    )


def _with_organs(load: Callable[[], Scan], organs: tuple[str, ...]) -> Scan:
    scan = load()
    assert scan.labels is not None
    return replace(scan, labels=renumbered(scan.labels, [_BTCV_ID[organ] for organ in organs]))


def _read_raw(pair: Pair, grid: Grid) -> Scan:
    scan = with_true_spacing(read_pair(pair, _HIGHEST_ID), grid)
    assert scan.labels is not None
    voxels = counts_by_slice(scan.labels[:, ::2, ::2]).sum(axis=0)
    if voxels[_BTCV_ID["esophagus"]] > 3 * voxels[_BTCV_ID["liver"]] and not voxels[_BTCV_ID["pancreas"]]:
        raise UserError(f"{pair.labels} has TransUNet's ids (5 is the liver), not BTCV's. Use the original labels.")
    if orientation(scan.direction) != "LAS" and _anatomy_is_las(scan.labels):
        return replace(scan, direction=LAS, findings={**scan.findings, "Cases whose header was corrected to LAS": 1})
    return reoriented(scan, LAS)


def _anatomy_is_las(labels: np.ndarray) -> bool:
    """Some mirrors keep BTCV's voxel order under a header that claims another. The organs show which is right."""
    coarse = labels[:, ::2, ::2]
    voxels = [np.argwhere(coarse == _BTCV_ID[organ]) for organ in ("liver", "spleen", "stomach", "left_kidney")]
    if not all(map(len, voxels)):
        return False
    liver, spleen, stomach, kidney = (organ.mean(axis=0) for organ in voxels)
    return bool(spleen[2] > liver[2] and stomach[1] > kidney[1] and spleen[0] > kidney[0])


def _array_loaders(source: Source, all_organs: bool) -> _Loaders:
    files = [file for file in source.files if forms.SYNAPSE_ARRAYS.search(file.path)]
    # Where CASCADE's `_new` folders lie beside TransUNet's, take the set that suits the organs asked for.
    suited = [file for file in files if PurePosixPath(file.path).parent.name.endswith("_new") == all_organs]
    found = replace(source, files=suited or files).find(
        forms.SYNAPSE_ARRAYS, lambda match: (int(match["patient"]), match["slice"])
    )
    stacks = {}
    for patient, pieces in by_case(found).items():
        if not (grid := grids("synapse").get(patient)):
            raise UserError(f"{next(iter(pieces.values()))} is not one of the 30 labelled scans of BTCV.")
        stacks[patient] = in_order(pieces, grid.shape[0], first=0), grid
    if not stacks:
        return {}
    # The two forms share names and keys. One whole scan proposes the form, and every other must confirm it.
    first, grid = stacks[min(stacks)]
    cascade = _has_btcv_ids(read_stack(first, grid.shape, _HIGHEST_ID, _hounsfield)[1])
    if all_organs and not cascade:
        raise UserError(f"{first[0]} is TransUNet's, which has only 8 organs. For 13, use BTCV's RawData.zip.")
    return {patient: partial(_read_arrays, *stack, cascade, first[0]) for patient, stack in stacks.items()}


def _read_arrays(files: list[SourceFile], grid: Grid, cascade: bool, example: SourceFile) -> Scan:
    image, labels = read_stack(files, grid.shape, _HIGHEST_ID, _hounsfield)
    if _has_btcv_ids(labels) != cascade:
        raise UserError(f"{files[0]} and {example} number their organs differently: one as TransUNet, one as BTCV.")
    if not cascade:
        checked_labels(labels, len(BENCHMARK_ORGANS), f"The scan of {files[0]}")
        labels = looked_up(labels, np.array([0, *(_BTCV_ID[organ] for organ in BENCHMARK_ORGANS)]))
    # Slices lie sideways in both forms, and TransUNet's also run from front to back.
    image, labels = (array.swapaxes(1, 2)[:, :: 1 if cascade else -1] for array in (image, labels))
    return Scan(image, labels, grid.spacing, direction=LAS)


def _has_btcv_ids(labels: np.ndarray) -> bool:
    return bool((labels == _BTCV_ID["pancreas"]).any())  # every scan has one, and TransUNet's ids end at 8


def _hounsfield(plane: np.ndarray) -> np.ndarray:
    return np.rint(plane * (_HIGH_HU - _LOW_HU) + _LOW_HU).astype(np.int16)
