"""Methods by organs, and each method's paired difference from the first."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnunet_mamba.errors import UserError, listing
from nnunet_mamba.evaluation.labels import label_key
from nnunet_mamba.evaluation.metrics import METRICS, Label
from nnunet_mamba.evaluation.patients import Patients, assign_patients
from nnunet_mamba.evaluation.results import Result, figure, interval, plain_fields
from nnunet_mamba.evaluation.statistics import INTERVALS, Estimate, estimate, holm, signed_rank
from nnunet_mamba.evaluation.tables import Ranked, Table


class Column(NamedTuple):
    metric: str
    label: Label | None  # None is the mean over all labels
    heading: str

    @property
    def labels(self) -> list[Label]:
        return [] if self.label is None else [self.label]


class Difference(NamedTuple):
    method: str
    column: Column
    estimate: Estimate  # the method, less the first method
    patients: int
    p: float
    corrected_p: float


@dataclass(frozen=True)
class Comparison:
    title: str
    columns: list[Column]
    means: dict[str, list[float]]  # by method and column
    differences: list[Difference]
    notes: list[str]

    def tables(self) -> list[Table]:
        ranked = [
            _ranked(column.metric, [means[index] for means in self.means.values()])
            for index, column in enumerate(self.columns)
        ]
        means: list[list[str | Ranked]] = [list(row) for row in zip(self.means, *ranked, strict=True)]
        differences: list[list[str | Ranked]] = [
            [
                each.method,
                each.column.heading,
                figure(each.column.metric, each.estimate.mean, sign="+"),
                interval(each.column.metric, each.estimate),
                str(each.patients),
                *("<0.0001" if p < 1e-4 else f"{p:.4f}" for p in (each.p, each.corrected_p)),
            ]
            for each in self.differences
        ]
        method = (
            f"{INTERVALS}; not corrected. Wilcoxon's signed-rank test on each patient's mean difference, "
            f"corrected for {len(differences)} comparisons by Holm's method."
        )
        return [
            Table(self.title, ["Method", *(column.heading for column in self.columns)], means, self.notes),
            Table(
                f"Paired differences from {next(iter(self.means))}",
                ["Method", "Score", "Difference", "95% interval", "Patients", "p", "Corrected p"],
                differences,
                [method],
            ),
        ]

    def as_json(self) -> dict[str, Any]:
        def identify(column: Column) -> dict[str, str | None]:
            return {"metric": column.metric, "label": None if column.label is None else label_key(column.label)}

        return {
            "title": self.title,
            "notes": self.notes,
            "baseline": next(iter(self.means)),
            "means": [
                {"method": method, **identify(column), "mean": plain_fields(Estimate(mean))["mean"]}
                for method, means in self.means.items()
                for column, mean in zip(self.columns, means, strict=True)
            ],
            "differences": [
                {"method": each.method, **identify(each.column), **plain_fields(each.estimate)}
                | {"patients": each.patients, "p": each.p, "corrected_p": each.corrected_p}
                for each in self.differences
            ],
        }


def compare(
    results: Sequence[Result | Path | str],
    *,
    names: Sequence[str] | None = None,
    metric: str = "dice",
    patients: Patients | None = None,
) -> Comparison:
    """Compare each method with the first. Results that share a name are runs of one method, and are averaged."""
    runs = [each if isinstance(each, Result) else Result.load(each) for each in results]
    if names and len(names) != len(runs):
        raise UserError(f"There are {len(runs)} results and {len(names)} names.")
    methods: dict[str, list[Result]] = {}
    for name, run in zip(names or _distinct_names([run.folder for run in runs]), runs, strict=True):
        methods.setdefault(name, []).append(run)
    if len(methods) < 2:
        raise UserError("A comparison needs the results of two methods or more.")
    first = runs[0]
    for run in runs[1:]:
        _check_comparable(first, run, metric, check_patients=patients is None)
    if metric not in first.protocol.metrics:
        raise UserError(f"The {first.protocol.name} protocol has no {metric}, only {listing(first.protocol.metrics)}.")
    owners = assign_patients(first.scores, patients, first.patients)
    organs = {label: name for run in runs for label, name in run.names.items()} | first.names
    headline = [each for each in first.protocol.metrics if each in ("dice", "hd95", metric)]
    columns = [Column(each, None, first.heading(each)) for each in headline]
    columns += [Column(metric, label, name) for label, name in organs.items()]

    baseline, *others = methods
    tests = []
    for method in others:
        for column in columns:
            paired = _differences(methods[baseline], methods[method], column.metric, column.labels or list(organs))
            if not np.isnan(paired).all():
                sample = paired, owners.values(), first.weights
                tests.append((method, column, estimate(*sample), *signed_rank(*sample)))
    corrected = holm([test[-1] for test in tests]) if tests else []
    shared = [note for note in first.notes if all(note in run.notes for run in runs)]
    notes = [f"Organs: {first.heading(metric)}.", first.protocol.empty_masks, *shared]
    for method, own in methods.items():
        notes += [f"{method}: mean of {len(own)} runs."] * (len(own) > 1)
        notes += dict.fromkeys(f"{method}: {note}" for run in own for note in run.notes if note not in shared)
    return Comparison(
        f"Methods: {first.describe(owners)}",
        columns,
        {method: [_mean(own, column) for column in columns] for method, own in methods.items()},
        [Difference(*test, p) for test, p in zip(tests, corrected, strict=True)],
        notes,
    )


def _mean(runs: list[Result], column: Column) -> float:
    means = np.array([run.estimate(column.metric, *column.labels).mean for run in runs])
    return math.nan if np.isnan(means).all() else float(np.nanmean(means))


def _differences(baseline: list[Result], other: list[Result], metric: str, labels: list[Label]) -> np.ndarray:
    """By case and label. Where one run invents an organ, the runs that rightly leave it out count as perfect:
    to drop the pair would hide the mistake."""
    values = np.array([run.values(metric, *labels) for run in (*baseline, *other)])
    absent = np.isnan(values)
    values[absent & ~absent.all(axis=0)] = 0 if METRICS[metric].is_distance else 1
    return values[len(baseline) :].mean(axis=0) - values[: len(baseline)].mean(axis=0)


def _check_comparable(first: Result, other: Result, metric: str, check_patients: bool) -> None:
    def refuse(difference: str) -> UserError:
        return UserError(f"{first.folder} and {other.folder} cannot be compared: they have different {difference}.")

    if first.protocol != other.protocol:
        raise refuse(f"protocols ({first.protocol.name} and {other.protocol.name})")
    if unshared := sorted(first.scores.keys() ^ other.scores.keys()):
        raise refuse(f"cases (only one has {listing(unshared)})")
    if first.unit != other.unit:
        raise refuse(f"units ({first.unit} and {other.unit})")
    if metric == "nsd" and first.tolerance != other.tolerance:
        raise refuse(f"NSD tolerances ({first.tolerance:g} and {other.tolerance:g})")
    if check_patients and first.patients != other.patients:
        raise refuse("patients for their cases; give one mapping with --patients")
    for label in first.names | other.names:
        sizes, other_sizes = (run.values("reference_voxels", label)[:, 0] for run in (first, other))
        if sizes.any() != other_sizes.any():
            raise refuse(f"labels (only one scores {label_key(label)})")
        if changed := [case for case, differs in zip(first.scores, sizes != other_sizes, strict=True) if differs]:
            raise refuse(f"references (label {label_key(label)} in {listing(changed)})")


def _distinct_names(folders: list[Path]) -> list[str]:
    """The folders' names or, where those agree, the parts of their paths that differ."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        parts = [folder.resolve().parts for folder in folders]
        start, end = (len(os.path.commonprefix([each[::way] for each in parts])) for way in (1, -1))  # noqa: RUF071
        names = ["/".join(each[start : len(each) - end]) or name for each, name in zip(parts, names, strict=True)]
    return [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)]


def _ranked(metric: str, values: Iterable[float]) -> list[Ranked]:
    """Ranks go by the printed figures, so that equal figures look alike."""
    texts = [figure(metric, value) for value in values]
    order = sorted(set(texts) - {"-"}, key=float, reverse=not METRICS[metric].is_distance)
    ranks = dict(zip(order, (1, 2) if len(texts) > 2 else (1,), strict=False))
    return [Ranked(text, ranks.get(text, 0)) for text in texts]
