"""What a reader hands to the writer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Direction cosines, named for the side of the patient that x, y and z run towards.
LPS = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
LAS = (1.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0)
LPI = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, -1.0)


@dataclass(frozen=True)
class Scan:
    """Arrays are (z, y, x) and geometry is (x, y, z) in mm, as SimpleITK has them."""

    image: np.ndarray
    labels: np.ndarray | None  # uint8
    spacing: Sequence[float]
    origin: Sequence[float] = (0.0, 0.0, 0.0)
    direction: Sequence[float] = LPS
    findings: Mapping[str, int] = field(default_factory=dict)  # counts that the summary adds up over the cases


@dataclass(frozen=True)
class Case:
    name: str
    patient: str
    load: Callable[[], Scan]  # called once, in a worker thread
    part: str = "Tr"  # ends the names of its folders: "Tr" for training and validation, "Ts" for test


@dataclass(frozen=True)
class Dataset:
    name: str  # follows "Dataset027_"
    channel: str  # nnU-Net normalises "CT" over the dataset, anything else case by case
    organs: Sequence[str]  # labels 1, 2, ...
    cases: Sequence[Case]
    description: str
    citation: str = ""
    licence: str = ""
    validation_patients: Collection[str] = ()  # of the published split, which becomes fold 5
    regions: Mapping[str, Sequence[int]] | None = None  # where organs overlap: every label value of each organ
    notes: Sequence[str] = ()  # for the summary: what is absent or left out
    details: Mapping[str, Any] = field(default_factory=dict)  # further keys of dataset.json

    def label_values(self, organ: str) -> Sequence[int]:
        return self.regions[organ] if self.regions else [self.organs.index(organ) + 1]
