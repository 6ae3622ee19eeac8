"""Published facts that the downloads lack: who is in which split, and the voxel grids of ACDC and BTCV."""

import csv
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple


class Split(NamedTuple):
    """Patient numbers. Whoever is in neither list is for training."""

    validation: frozenset[int]
    test: frozenset[int]


class Grid(NamedTuple):
    shape: tuple[int, ...]  # z, y, x
    spacing: tuple[float, ...]  # x, y, z


def _numbers(text: str) -> frozenset[int]:
    return frozenset(map(int, text.split()))


ACDC_SPLITS = {
    "acdc_mtunet": Split(
        _numbers("19 21 29 33 41 50 61 71 76 80"), _numbers("2 3 8 9 12 14 17 24 42 48 49 53 55 64 67 79 81 88 92 95")
    ),
    "acdc_ssl4mis": Split(
        _numbers("2 19 28 30 39 45 78 82 85 87"), _numbers("1 7 8 11 13 22 24 33 52 59 64 65 66 68 75 80 81 83 84 93")
    ),
    "official": Split(frozenset(), frozenset(range(101, 151))),
}
SYNAPSE_TEST = _numbers("1 2 3 4 8 22 25 29 32 35 36 38")
WORD_PATIENTS = range(1, 151)
WORD_TEST = _numbers("14 16 17 19 21 23 24 33 34 37 43 50 52 54 57 60 69 74 76 77 88 92 97 99 103 110 120 124 129 131")
UW_MADISON_SCANS = 274
UW_MADISON_BAD_SCANS = (
    *("case7_day0", "case9_day27", "case13_day0", "case34_day20", "case43_day18", "case43_day26"),
    *("case61_day14", "case81_day30", "case83_day11", "case124_day19", "case138_day0", "case144_day15"),
)


@cache
def grids(dataset: Literal["acdc", "synapse"]) -> dict[int, Grid]:
    """By patient number, for the patients of the official training set."""
    rows = csv.DictReader(Path(__file__).with_name(f"{dataset}_grids.csv").read_text().splitlines())
    return {
        int(row["patient"]): Grid(
            tuple(int(row[f"n{axis}"]) for axis in "zyx"), tuple(float(row[f"s{axis}"]) for axis in "xyz")
        )
        for row in rows
    }
