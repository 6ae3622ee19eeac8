"""The scores of one method: their means, their table and their files."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation.labels import label_key, parse_label
from nnunet_mamba.evaluation.metrics import METRICS, Label, Score
from nnunet_mamba.evaluation.protocols import DEFAULT, PROTOCOLS, Protocol, Scores
from nnunet_mamba.evaluation.statistics import INTERVALS, Estimate, estimate
from nnunet_mamba.evaluation.tables import Ranked, Table
from nnunet_mamba.io.atomic import atomic_path
from nnunet_mamba.io.json_files import read_json, write_json

FORMAT = "nnunet-mamba evaluation 1"
SUMMARY, CASES, REPORT = "summary.json", "cases.csv", "report.html"


@dataclass(frozen=True)
class Result:
    folder: Path
    protocol: Protocol
    names: dict[Label, str]
    scores: dict[str, Scores]  # by case and label
    patients: dict[str, str]
    slices: dict[str, int]
    unit: str
    tolerance: float
    notes: list[str]
    default: "Result | None" = None  # beside another protocol's result

    @property
    def mean_dice(self) -> float:
        return self.estimate("dice").mean

    @property
    def report(self) -> Path:
        return self.folder / REPORT

    @property
    def weights(self) -> np.ndarray:
        return np.array([self.slices[case] if self.protocol.weighs_by_slices else 1 for case in self.scores])

    def values(self, field: str, *labels: Label) -> np.ndarray:
        """One field of `Score`: a row for each case, and a column for each of `labels` (default: all)."""
        rows = [
            [row.get(label, self.protocol.absent) for label in labels or self.names] for row in self.scores.values()
        ]
        return np.array([[getattr(score, field) for score in row] for row in rows], float)

    def estimate(self, metric: str, *labels: Label) -> Estimate:
        """The mean over `labels` (default: all) of their means over cases, with its interval."""
        found = estimate(self.values(metric, *labels), self.patients.values(), self.weights)
        return Estimate(*np.clip(found, 0, math.inf if METRICS[metric].is_distance else 1).tolist())

    def counts(self, *labels: Label) -> dict[str, int]:
        expected, predicted = (self.values(field, *labels) > 0 for field in ("reference_voxels", "predicted_voxels"))
        return {
            "scored": int((~np.isnan(self.values("dice", *labels))).any(axis=1).sum()),
            "missed": int((expected & ~predicted).sum()),
            "invented": int((predicted & ~expected).sum()),
        }

    def heading(self, metric: str) -> str:
        return f"{METRICS[metric].title} {self.unit if METRICS[metric].is_distance else '%'}"

    def describe(self, owners: dict[str, str] | None = None) -> str:
        cases, patients = len(self.scores), len(set((owners or self.patients).values()))
        sizes = f"{cases} case{'s' * (cases > 1)} of {patients} patient{'s' * (patients > 1)}"
        return f"{self.protocol.name} protocol, {sizes}"

    def table(self) -> Table:
        beside = [(self.default, metric, "Default ") for metric in ("dice", "hd95") if self.default]
        columns = [(self, metric, "") for metric in self.protocol.metrics] + beside
        rows: list[list[str | Ranked]] = []
        for name, labels in [*((name, [label]) for label, name in self.names.items()), ("Mean", [])]:
            means = [figure(metric, result.estimate(metric, *labels).mean) for result, metric, _ in columns]
            dice = interval("dice", self.estimate("dice", *labels))
            cells = [name, means[0], dice, *means[1:], *map(str, self.counts(*labels).values())]
            rows.append([cell if labels else Ranked(cell, 1) for cell in cells])
        dice, *others = (prefix + result.heading(metric) for result, metric, prefix in columns)
        notes = [*self.notes, self.protocol.description, self.protocol.empty_masks]
        if self.default:
            notes.append(f"Default: {DEFAULT.empty_masks}")
        else:
            notes.append(f"NSD tolerance: {self.tolerance:g} {self.unit}.")
        header = ["Label", dice, "95% interval", *others, "Cases", "Missed", "Invented"]
        return Table(f"Scores: {self.describe()}", header, rows, notes)

    def save(self) -> None:
        write_json(self.folder / SUMMARY, self._summary())  # first, as it marks the other files as ours
        with atomic_path(self.folder / CASES) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["case", "label", "name", *METRICS])
            writer.writerows(
                [_inert(case), label_key(label), _inert(name), *(_plain(getattr(row[label], each)) for each in METRICS)]
                for case, row in self.scores.items()
                for label, name in self.names.items()
            )

    def _summary(self) -> dict[str, Any]:
        def means(*labels: Label) -> dict[str, Any]:
            estimates = {metric: plain_fields(self.estimate(metric, *labels)) for metric in self.protocol.metrics}
            return estimates | self.counts(*labels)

        return {
            "format": FORMAT,
            "protocol": self.protocol.name,
            "description": self.protocol.description,
            "definitions": {metric: METRICS[metric].definition for metric in self.protocol.metrics},
            "units": {"overlap": "fraction", "distance": self.unit},
            "nsd_tolerance": self.tolerance,
            "empty_masks": self.protocol.empty_masks,
            "intervals": INTERVALS,
            "notes": self.notes,
            "mean": means(),
            "labels": {label_key(label): {"name": name} | means(label) for label, name in self.names.items()},
            "cases": {
                case: {
                    "patient": self.patients[case],
                    "slices": self.slices[case],
                    "labels": {label_key(label): plain_fields(score) for label, score in row.items()},
                }
                for case, row in self.scores.items()
            },
        } | ({"default": self.default._summary()} if self.default else {})

    @classmethod
    def load(cls, path: Path | str) -> "Result":
        """From the folder that `evaluate` wrote, or its summary.json."""
        path = Path(path)
        path = path / SUMMARY if path.is_dir() else path
        try:
            return cls._from_summary(path.parent, _own_summary(path))
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Run `nnunet-mamba evaluate` again.") from error

    @classmethod
    def _from_summary(cls, folder: Path, summary: dict[str, Any]) -> "Result":
        def score(fields: dict[str, Any]) -> Score:
            return Score(**{name: value for name, value in fields.items() if value is not None})

        cases = dict(sorted(summary["cases"].items()))
        return cls(
            folder,
            PROTOCOLS[summary["protocol"]],
            {parse_label(key): entry["name"] for key, entry in summary["labels"].items()},
            {
                case: {parse_label(key): score(each) for key, each in entry["labels"].items()}
                for case, entry in cases.items()
            },
            {case: entry["patient"] for case, entry in cases.items()},
            {case: entry["slices"] for case, entry in cases.items()},
            summary["units"]["distance"],
            summary["nsd_tolerance"],
            summary["notes"],
            cls._from_summary(folder, summary["default"]) if "default" in summary else None,
        )


def check_output(folder: Path) -> None:
    """Refuse to replace files that are not an earlier evaluation's, such as nnU-Net's own summary.json."""
    if present := [name for name in (SUMMARY, CASES, REPORT) if (folder / name).exists()]:
        try:
            _own_summary(folder / SUMMARY)
        except UserError:
            raise UserError(
                f"{folder / present[0]} exists and is not an evaluation's. Choose another folder with -o."
            ) from None


def figure(metric: str, value: float, sign: str = "") -> str:
    """As the papers print it: overlaps in per cent."""
    return "-" if math.isnan(value) else f"{value * (1 if METRICS[metric].is_distance else 100):{sign}z.2f}"


def interval(metric: str, found: Estimate) -> str:
    return "-" if math.isnan(found.low) else f"{figure(metric, found.low)} to {figure(metric, found.high)}"


def plain_fields(numbers: Score | Estimate) -> dict[str, float | None]:
    return {name: _plain(value) for name, value in numbers._asdict().items()}


def _plain(value: float) -> float | None:
    """JSON and CSV have no NaN."""
    return None if math.isnan(value) else value


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _own_summary(path: Path) -> dict[str, Any]:
    summary = read_json(path) if path.is_file() else None
    if not isinstance(summary, dict) or summary.get("format") != FORMAT:
        raise UserError(f"{path} is not a result of `nnunet-mamba evaluate`. Give the folder that it wrote.")
    return summary
