"""From two folders of masks to scores and a report."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from nnunet_mamba.errors import UserError, listing
from nnunet_mamba.evaluation.cases import Case, find_images, select_cases
from nnunet_mamba.evaluation.labels import Dataset, parse_label, read_dataset
from nnunet_mamba.evaluation.masks import Volume, parallel_cases, read_pair
from nnunet_mamba.evaluation.metrics import DEFAULT_TOLERANCE, Label, members, score_masks
from nnunet_mamba.evaluation.patients import Patients, assign_patients
from nnunet_mamba.evaluation.protocols import DEFAULT, PROTOCOLS, Protocol, Scores, as_slices
from nnunet_mamba.evaluation.report import render_report
from nnunet_mamba.evaluation.results import Result, check_output
from nnunet_mamba.io.atomic import atomic_path
from nnunet_mamba.resources import allowed_cpus


def evaluate(
    reference: Path | str,
    predictions: Path | str,
    output: Path | str | None = None,
    *,
    images: Path | str | None = None,
    protocol: str = DEFAULT.name,
    dataset_json: Path | str | None = None,
    labels: Sequence[Label | str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    patients: Patients | None = None,
    cases: Sequence[str] | None = None,
    folds: Sequence[int | str] | None = None,
    splits: Path | str | None = None,
    ignore_headers: bool = False,
) -> Result:
    """Score a folder of predictions, and write cases.csv, summary.json and report.html to `output`.

    `predictions` may also be a model folder or a fold's validation folder. The keywords are the options of
    `nnunet-mamba evaluate`. Bad input raises `UserError`, and then nothing is written.
    """
    if protocol not in PROTOCOLS:
        raise UserError(f"There is no protocol {protocol!r}. Choose one of {listing(PROTOCOLS)}.")
    rules = PROTOCOLS[protocol]
    selection = select_cases(
        Path(reference), Path(predictions), names=cases, folds=folds, splits=Path(splits) if splits else None
    )
    folder = (
        Path(output) if output else Path(predictions, "evaluation" if rules is DEFAULT else f"evaluation_{protocol}")
    )
    _check_writable(folder)
    check_output(folder)
    dataset = read_dataset(Path(found)) if (found := dataset_json or selection.dataset_json) else Dataset()
    owners = assign_patients((case.name for case in selection.cases), patients, dataset.patients)
    scans = find_images(Path(images), selection.cases) if images else {}
    scorer = _Scorer(dataset, rules, [parse_label(label) for label in labels or ()], tolerance, not ignore_headers)
    measured = scorer.measure_all(selection.cases)

    present = {label for case in measured.values() for label in case.default}
    if not (scored := scorer.chosen or list(dataset.names) or sorted(present, key=members)):
        raise UserError(f"The masks in {reference} and {predictions} hold nothing but background.")
    units = {case.unit: name for name, case in measured.items()}
    if len(units) > 1:
        raise UserError(
            f"Distances cannot be averaged: {listing(f'{name} is in {unit}' for unit, name in units.items())}."
        )

    def complete(scores: Scores, under: Protocol) -> Scores:
        return {label: scores.get(label, under.absent) for label in scored}

    result = Result(
        folder,
        DEFAULT,
        {label: dataset.name(label) for label in scored},
        {name: complete(case.default, DEFAULT) for name, case in measured.items()},
        owners,
        {name: case.slices for name, case in measured.items()},
        next(iter(units)),
        tolerance,
        selection.notes + ["The predictions' headers were not checked."] * ignore_headers,
    )
    if rules is not DEFAULT:
        scores = {name: complete(case.by_protocol, rules) for name, case in measured.items()}
        unit = result.unit if rules.uses_spacing else "voxels"
        result = replace(result, protocol=rules, scores=scores, unit=unit, default=result)
    by_name = {case.name: case for case in selection.cases}
    page = render_report(result, selection.method, lambda name: scorer.read(by_name[name]), scans)
    folder.mkdir(parents=True, exist_ok=True)
    result.save()
    with atomic_path(result.report) as partial:
        partial.write_text(page, encoding="utf-8")
    return result


class _Measured(NamedTuple):
    default: Scores
    by_protocol: Scores
    slices: int
    unit: str


@dataclass(frozen=True)
class _Scorer:
    dataset: Dataset
    protocol: Protocol
    chosen: list[Label]
    tolerance: float
    check_headers: bool

    def read(self, case: Case) -> tuple[Volume, Volume]:
        return read_pair(case.reference, case.prediction, self.dataset.ignore, self.check_headers)

    def measure_all(self, cases: list[Case]) -> dict[str, _Measured]:
        cores = allowed_cpus()
        workers = min(len(cases), parallel_cases())
        with ThreadPoolExecutor(workers) as pool:
            measured = pool.map(lambda case: self._measure(case, threads=cores // workers), cases)
            progress = tqdm(measured, "Scoring", len(cases), leave=False, unit="case", disable=None)
            return dict(zip((case.name for case in cases), progress, strict=True))

    def _measure(self, case: Case, threads: int) -> _Measured:
        try:
            reference, prediction = self.read(case)
            default = score_masks(
                reference.array,
                prediction.array,
                reference.steps,
                self.chosen or self.dataset.names or None,
                tolerance=self.tolerance,
                threads=threads,
                check=self._check_labels,
            )
        except UserError as error:
            raise UserError(f"Case {case.name}: {error}") from error
        by_protocol = self.protocol.rescore(reference.array, prediction.array, default)
        return _Measured(default, by_protocol, len(as_slices(reference.array)), reference.unit)

    def _check_labels(self, expected: set[int], predicted: set[int]) -> None:
        for side, present, other in (("reference", expected, predicted), ("prediction", predicted, expected)):
            if present == {255} and other == {1}:
                raise UserError(f"The {side} marks its object with 255 and the other mask with 1. Save both alike.")
            if self.dataset.names and not self.chosen and (unknown := sorted(present - self.dataset.declared)):
                raise UserError(
                    f"The {side} holds label {listing(unknown)}, which {self.dataset.path} does not declare. "
                    "Give the right file with --dataset-json, or choose what to score with --labels."
                )


def _check_writable(folder: Path) -> None:
    """Before the scoring, which may take minutes."""
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written to. Choose another with -o.")
