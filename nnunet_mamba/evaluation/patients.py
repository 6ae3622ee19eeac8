"""Which scans belong to one patient."""

import csv
import re
from collections.abc import Iterable, Mapping
from itertools import dropwhile
from pathlib import Path

from nnunet_mamba.errors import UserError, listing
from nnunet_mamba.io.json_files import read_json

type Patients = Mapping[str, str] | Path | str

# ACDC and UW-Madison cases keep these names in other people's conversions too, which record no patients.
_PATIENT_IN_NAME = re.compile(r"patient\d+(?=_frame\d)|case\d+(?=_day\d)")


def assign_patients(cases: Iterable[str], given: Patients | None, recorded: Mapping[str, str]) -> dict[str, str]:
    """Each case's patient: as the user gives it, as the dataset records it, or from its name."""
    if given is None:
        return {case: recorded.get(case) or _from_name(case) for case in cases}
    mapping = given if isinstance(given, Mapping) else _read(Path(given))
    patients = {case: mapping.get(case) for case in cases}
    if missing := [case for case, patient in patients.items() if patient in (None, "")]:
        raise UserError(f"{'The mapping' if mapping is given else given} gives no patient for {listing(missing)}.")
    return {case: str(patient) for case, patient in patients.items()}


def _from_name(case: str) -> str:
    return found[0] if (found := _PATIENT_IN_NAME.match(case)) else case


def _precedes_header(line: str) -> bool:
    return not {"case", "patient"} <= {cell.strip() for cell in re.split(r'[",;\t|]', line.lower())}


def _read(path: Path) -> dict[str, str]:
    if path.suffix.lower() == ".json":
        if not isinstance(content := read_json(path), dict):
            raise UserError(f'{path} must map cases to patients: {{"scan_1": "patient_a"}}.')
        return content
    mapping: dict[str, str] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(dropwhile(_precedes_header, file))
            delimiter = csv.Sniffer().sniff(lines[0], ",;\t|").delimiter
            for cells in csv.DictReader(lines, restval="", delimiter=delimiter, skipinitialspace=True):
                row = {name.strip().lower(): text.strip() for name, text in cells.items() if name}
                if mapping.setdefault(row["case"], row["patient"]) != row["patient"]:
                    raise UserError(f"{path} gives two patients for {row['case']}.")
    except (LookupError, UnicodeError, csv.Error) as error:
        raise UserError(f"{path} must be a UTF-8 CSV file with the columns case,patient.") from error
    return mapping
