"""UW-Madison's train.csv: one row for each slice and organ, with its mask as run lengths."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnunet_mamba.datasets.source import SourceFile
from nnunet_mamba.errors import UserError

ORGANS = ("large_bowel", "small_bowel", "stomach")

_COLUMNS = ("id", "class", "segmentation")
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_SLICE_ID = re.compile(r"(case\d+_day\d+)_slice_(\d{1,9})")
_NO_MASK = {"nan", "na", "n/a", "#n/a", "null", "none"}  # an empty field, after pandas, R or a spreadsheet


class Mask(NamedTuple):
    runs: str
    line: int


type Masks = dict[tuple[int, str], Mask]  # of one scan, by slice number and organ


def read_masks(file: SourceFile) -> dict[str, Masks]:
    """By scan, such as `case123_day20`."""
    scans: dict[str, Masks] = defaultdict(dict)
    for line, name, organ, runs in _rows(file):
        if not (match := _SLICE_ID.fullmatch(name)):
            raise UserError(f"{file}, line {line}: {name[:60]!r} is not an id such as case123_day20_slice_0065.")
        if organ not in ORGANS:
            raise UserError(f"{file}, line {line}: the class {organ[:60]!r} is none of {', '.join(ORGANS)}.")
        mask = Mask("" if runs in _NO_MASK else runs, line)
        if (first := scans[match[1]].setdefault((int(match[2]), organ), mask)).runs != mask.runs:
            raise UserError(f"{file}, lines {first.line} and {line}: two different masks for the {organ} of {name}.")
    return dict(scans)


def decode_runs(runs: str, pixels: int) -> np.ndarray:
    """The flat, row-major indices that "start length start length ..." covers. Starts count from 1.

    Kaggle's page says column-major, but the organiser's decoder and the masks are row-major.
    """
    try:
        starts, lengths = np.array(runs.split(), np.int32).astype(np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError) as error:
        raise UserError(f"{runs[:60]!r} is not pairs of whole numbers, a start and a length") from error
    if (outside := (starts < 1) | (lengths < 0) | (starts - 1 + lengths > pixels)).any():
        run = outside.argmax()
        raise UserError(f"the run {starts[run]} {lengths[run]} lies beyond the slice's {pixels:,} pixels")
    if (total := lengths.sum()) > pixels:
        raise UserError(f"the runs cover more than the slice's {pixels:,} pixels")
    return np.repeat(starts - 1 - (np.cumsum(lengths) - lengths), lengths) + np.arange(total)


def _rows(file: SourceFile) -> Iterator[tuple[int, str, str, str]]:
    """The line number, then id, class and segmentation in lower case."""
    lines = file.read_bytes().decode("utf-8-sig", "replace").splitlines()
    try:
        start, delimiter, columns = _header(file, lines)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            name, organ, runs = (cells[column].strip().lower() if column < len(cells) else "" for column in columns)
            if (name or organ or runs) and (name, organ, runs) != _COLUMNS:
                yield start + reader.line_num, name, organ, runs
    except csv.Error as error:
        raise UserError(f"{file} is not a well-formed CSV file: {error}.") from error


def _header(file: SourceFile, lines: list[str]) -> tuple[int, str, list[int]]:
    """The header's line, the delimiter that makes it one, and the places of the three columns."""
    for index, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        for delimiter in _DELIMITERS:
            names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
            if set(_COLUMNS) <= set(names):
                return index, delimiter, [names.index(column) for column in _COLUMNS]
    raise UserError(f"{file} has no header with the columns id, class and segmentation. Save it as CSV in UTF-8.")
