"""ACDC: the official download, its mirrors, and the h5 files of SSL4MIS and WSL4MIS."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from nnunet_mamba.datasets import forms
from nnunet_mamba.datasets.arrays import by_case, in_order, read_stack
from nnunet_mamba.datasets.dataset import LPS, Case, Dataset, Scan
from nnunet_mamba.datasets.nifti import Pair, paired, read_pair, with_true_spacing
from nnunet_mamba.datasets.published import ACDC_SPLITS, Grid, grids
from nnunet_mamba.datasets.source import Source, SourceFile, open_source
from nnunet_mamba.datasets.summary import note
from nnunet_mamba.datasets.writer import Output, write_dataset
from nnunet_mamba.errors import UserError

ORGANS = ("right_ventricle", "myocardium", "left_ventricle")
_CHALLENGE_TEST = ACDC_SPLITS["official"].test

type _Loaders = dict[tuple[int, str], Callable[[], Scan]]  # by patient number and the frame's digits


def convert_acdc(
    source: str | Path, dataset_id: int = 27, *, split: str = "acdc_mtunet", **output: Unpack[Output]
) -> Path:
    """Write Dataset027_ACDC and return its folder. `split` is acdc_mtunet, acdc_ssl4mis or official."""
    if split not in ACDC_SPLITS:
        raise UserError(f"ACDC has no split {split!r}. Choose from {', '.join(ACDC_SPLITS)}.")
    with open_source(source) as download:
        return write_dataset(_dataset(download, split), dataset_id, source=download.root, **output)


def _dataset(source: Source, split: str) -> Dataset:
    official = _official_loaders(source)
    loaders = official or _h5_loaders(source)
    if not loaders:
        raise source.wrong_download("ACDC's official download (database/training/patient001/...) or its h5 files")
    frames = Counter(patient for patient, _ in loaders)
    if crowded := [patient for patient, count in frames.items() if count > 2]:
        raise UserError(f"{source.root} has over two frames of {_name(crowded[0])}. Does it hold two forms of ACDC?")

    validation, test = ACDC_SPLITS[split]
    # Scores on labelsTs must be those of one published test set, so a second one gets folders of its own.
    parts = dict.fromkeys(_CHALLENGE_TEST, "Ts_official" if test & frames.keys() else "Ts") | dict.fromkeys(test, "Ts")
    cases = [
        Case(f"{_name(patient)}_frame{frame}", _name(patient), load, parts.get(patient, "Tr"))
        for (patient, frame), load in loaders.items()
    ]
    strangers = [] if test & frames.keys() else sorted(_CHALLENGE_TEST & frames.keys())
    return Dataset(
        "ACDC",
        "cineMRI",
        ORGANS,
        cases,
        description=f"Short-axis cine MRI of the heart at end-diastole and end-systole, split as {split}.",
        citation="O. Bernard, A. Lalande, C. Zotti, F. Cervenansky et al., Deep Learning Techniques for Automatic MRI "
        "Cardiac Multi-structures Segmentation and Diagnosis: Is the Problem Solved?, IEEE Transactions on Medical "
        "Imaging 37(11), 2514-2525, 2018. doi:10.1109/TMI.2018.2837502",
        licence="CC BY-NC-SA 4.0, for non-commercial research only",
        validation_patients=set(map(_name, validation)),
        notes=[
            *note("Absent training or validation patients", sorted(grids("acdc").keys() - test - frames.keys())),
            *note("Absent test patients", sorted(test - frames.keys())),
            *note("Patients with only one of their two frames", sorted(p for p, count in frames.items() if count < 2)),
            *note("In imagesTs instead, patients of the challenge's own test set", strangers),
        ],
        details={} if official else {"intensities": "scaled to [0, 1] in each volume (WSL4MIS also clips them)"},
    )


def _name(patient: int) -> str:
    return f"patient{patient:03d}"


def _official_loaders(source: Source) -> _Loaders:
    """File names say which frames are labelled, so Info.cfg, which mirrors drop or rewrite, is not needed."""
    files = source.find(forms.ACDC_NIFTI, lambda match: ((int(match["patient"]), match["frame"]), bool(match["label"])))
    test = {key: file for key, file in files.items() if key[0][0] in _CHALLENGE_TEST}
    training = {key: file for key, file in files.items() if key not in test}
    pairs = paired(training) | paired(test, labels_optional=True)
    return {case: partial(_read_official, pair, grids("acdc").get(case[0])) for case, pair in pairs.items()}


def _read_official(pair: Pair, grid: Grid | None) -> Scan:
    # Only the spacing in these headers means anything, and turning oblique slices could swap their axes.
    scan = with_true_spacing(read_pair(pair, len(ORGANS), compare_position=False), grid)
    return replace(scan, origin=(0, 0, 0), direction=LPS)


def _h5_loaders(source: Source) -> _Loaders:
    files = source.find(forms.ACDC_H5, lambda match: ((int(match["patient"]), match["frame"]), match["slice"]))
    loaders: _Loaders = {}
    for case, pieces in by_case(files).items():
        if not (grid := grids("acdc").get(case[0])):
            raise UserError(f"The spacing of {next(iter(pieces.values()))} is unknown: use the official download.")
        slices = grid.shape[0]
        first = 1 if slices in pieces and 0 not in pieces else 0  # copies differ
        loaders[case] = partial(_read_h5, in_order(pieces, slices, first), grid)
    return loaders


def _read_h5(files: list[SourceFile], grid: Grid) -> Scan:
    return Scan(*read_stack(files, grid.shape, len(ORGANS), lambda plane: plane.astype(np.float32)), grid.spacing)
