"""Which labels and regions a dataset has, and their names."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation.metrics import HIGHEST_LABEL, Label, members
from nnunet_mamba.io.json_files import read_json


@dataclass(frozen=True)
class Dataset:
    """What a dataset.json says. `Dataset()` stands for none."""

    path: Path | None = None
    names: dict[Label, str] = field(default_factory=dict)
    ignore: int | None = None
    declared: frozenset[int] = frozenset()
    patients: dict[str, str] = field(default_factory=dict)

    def name(self, label: Label) -> str:
        return self.names.get(label, f"label {label_key(label)}")


def read_dataset(path: Path) -> Dataset:
    content = read_json(path)
    try:
        entries = dict(content["labels"])
        if all(key.isdecimal() and isinstance(value, str) for key, value in entries.items()):
            pairs = [(name, number) for number, name in entries.items()]  # nnU-Net v1 and the Decathlon
        else:
            pairs = list(entries.items())
        ignore = next((int(value) for name, value in pairs if name == "ignore"), None)
        names = {parse_label(value): name for name, value in pairs if name != "ignore" and value not in (0, "0", [0])}
        declared = {number for label in names for number in members(label)}
        declared.update(map(int, content.get("regions_class_order") or ()))
        patients = {case: str(patient) for case, patient in content.get("patients", {}).items()}
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'{path} is not an nnU-Net dataset.json: "labels" must map names to integers, '
            'and "patients", if present, cases to patients.'
        ) from error
    return Dataset(path, names, ignore, frozenset(declared), patients)


def parse_label(value: Any) -> Label:
    """From an integer, a list of them, or text such as "3" or "1+2"."""
    parts = [str(part) for part in value] if isinstance(value, list | tuple) else str(value).split("+")
    if not parts or not all(part.isdecimal() and 0 < int(part) <= HIGHEST_LABEL for part in parts):
        raise UserError(f"{value!r} is neither a label from 1 to {HIGHEST_LABEL} nor a region of such labels.")
    numbers = tuple(dict.fromkeys(map(int, parts)))
    return numbers if len(numbers) > 1 else numbers[0]


def label_key(label: Label) -> str:
    return "+".join(map(str, members(label)))
