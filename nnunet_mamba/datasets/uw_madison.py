"""UW-Madison GI Tract: Kaggle's PNG slices and train.csv."""

from collections import defaultdict
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple, Unpack

import imagecodecs
import numpy as np

from nnunet_mamba.datasets import forms
from nnunet_mamba.datasets.dataset import LPI, Case, Dataset, Scan
from nnunet_mamba.datasets.labels import counts_by_slice, looked_up
from nnunet_mamba.datasets.published import UW_MADISON_BAD_SCANS, UW_MADISON_SCANS
from nnunet_mamba.datasets.run_lengths import ORGANS, Masks, decode_runs, read_masks
from nnunet_mamba.datasets.source import Source, SourceFile, open_source
from nnunet_mamba.datasets.summary import note
from nnunet_mamba.datasets.writer import Output, write_dataset
from nnunet_mamba.errors import UserError, listing

_SLICE_DISTANCE = 3.0  # mm; no file says so
_MAX_SIDE = 4096
_BIT = {organ: 1 << index for index, organ in enumerate(ORGANS)}
# The label for each set of bits. By priority, the later organ wins, as it does in nnU-Net's `regions_class_order`.
_BY_PRIORITY = np.array([0, 1, 2, 2, 3, 3, 3, 3])
_AS_REGIONS = np.array([0, 1, 2, 4, 3, 5, 6, 7])


class _Slice(NamedTuple):
    file: SourceFile
    shape: tuple[int, int]  # rows, columns
    spacing: tuple[float, float]


def convert_uw_madison(
    source: str | Path,
    dataset_id: int = 601,
    *,
    regions: bool = False,
    keep_bad_scans: bool = False,
    annotated_only: bool = False,
    **output: Unpack[Output],
) -> Path:
    """Write Dataset601_UWMadison and return its folder.

    Where masks overlap, stomach wins over small bowel over large bowel, unless `regions` keeps them all.
    """
    with open_source(source) as download:
        dataset = _dataset(download, regions, keep_bad_scans, annotated_only)
        return write_dataset(dataset, dataset_id, source=download.root, **output)


def _dataset(source: Source, regions: bool, keep_bad_scans: bool, annotated_only: bool) -> Dataset:
    scans = _find_slices(source)
    if not (table := source.find(forms.UW_MADISON_TABLE, lambda _: None).get(None)):
        raise UserError(f"{source.root} has no train.csv. Name the folder that holds both train.csv and train/.")
    masks = read_masks(table)
    # Some copies keep only the rows that have a mask. In any other, a missing row is a lost one.
    has_empty_rows = any(not mask.runs for rows in masks.values() for mask in rows.values())
    bad = [] if keep_bad_scans else [name for name in UW_MADISON_BAD_SCANS if name in scans]
    kept = {}
    for name in sorted(scans.keys() - bad):
        _check_complete(name, scans[name], masks.get(name, {}), table, has_empty_rows)
        annotated = {number for (number, _), mask in masks[name].items() if mask.runs}
        kept[name] = sorted(annotated if annotated_only else scans[name])
    if not any(kept.values()):
        raise UserError(f"No scan of {source.root} is left: each is excluded as badly labelled, or has no mask.")

    values = _AS_REGIONS if regions else _BY_PRIORITY
    cases = [
        Case(
            name,
            name.partition("_")[0],
            partial(_read, {n: scans[name][n] for n in numbers}, masks[name], table, values),
        )
        for name, numbers in kept.items()
        if numbers
    ]
    gaps = [name for name, numbers in kept.items() if numbers and numbers[-1] - numbers[0] >= len(numbers)]
    overlaps = "kept as regions" if regions else f"resolved as {' over '.join(reversed(ORGANS))}"
    return Dataset(
        "UWMadison",
        "MRI",
        ORGANS,
        cases,
        description=f"MRI of the stomach and bowel for radiotherapy, with overlaps {overlaps}. It has no test set.",
        citation="Lee, Yadav, Li et al., the UW-Madison GI tract dataset, Data in Brief 57, 2024.",
        licence="the rules of Kaggle's competition uw-madison-gi-tract-image-segmentation",
        regions={organ: sorted(values[np.arange(8) & bit > 0].tolist()) for organ, bit in _BIT.items()}
        if regions
        else None,
        notes=[
            *([f"Present: {len(scans)} of Kaggle's {UW_MADISON_SCANS} scans"] if len(scans) < UW_MADISON_SCANS else []),
            *note("Absent, though train.csv lists them", sorted(masks.keys() - scans.keys())),
            *note("Left out as badly labelled, unless --keep-bad-scans", bad),
            *note("Left out for having no mask", [name for name, numbers in kept.items() if not numbers]),
            *note("Fit only for 2D, as slices without a mask were dropped from their middle", gaps),
            *([] if has_empty_rows else ["train.csv has no empty rows, so an organ without a row counts as absent."]),
        ],
        details={"source_slices": {case.name: " ".join(map(str, kept[case.name])) for case in cases}}
        if annotated_only
        else {},
    )


def _find_slices(source: Source) -> dict[str, dict[int, _Slice]]:
    scans: dict[str, dict[int, _Slice]] = defaultdict(dict)
    files = source.find(forms.UW_MADISON_SLICE, lambda match: match.groups())
    for (name, digits, width, height, sx, sy), file in files.items():
        found = _Slice(file, (int(height), int(width)), (float(sx), float(sy)))
        first = next(iter(scans[name].values()), found)
        if (first.shape, first.spacing) != (found.shape, found.spacing):
            raise UserError(f"{first.file} and {file} are of one scan, but disagree in size or spacing.")
        if max(found.shape) > _MAX_SIDE or not all(found.spacing):
            raise UserError(f"{file} is named with a spacing of 0, or a side past the limit of {_MAX_SIDE} pixels.")
        scans[name][int(digits)] = found
    if not scans:
        raise source.wrong_download("Kaggle's train.csv and train/ (train/case123/case123_day20/scans/slice_*.png)")
    return dict(scans)


def _check_complete(name: str, slices: dict[int, _Slice], masks: Masks, table: SourceFile, every_row: bool) -> None:
    folder = Path(next(iter(slices.values())).file.path).parent
    in_table = {number for number, _ in masks}
    if missing := sorted({*in_table, *range(1, max(slices))} - slices.keys()):
        raise UserError(f"{folder} lacks slices. Missing: {listing(missing)}.")
    if not masks:
        raise UserError(f"{table} has no row for {name}. Restore its rows, or remove {folder.parent}.")
    if every_row and (lost := set(product(slices, ORGANS)) - masks.keys()):
        number, organ = min(lost)
        raise UserError(f"{table} has no row for the {organ} of {name}_slice_{number:04d}. Was it cut short?")


def _read(slices: dict[int, _Slice], masks: Masks, table: SourceFile, values: np.ndarray) -> Scan:
    _, shape, spacing = next(iter(slices.values()))
    image = np.empty((len(slices), *shape), np.uint16)
    bits = np.zeros(image.shape, np.uint8)
    for index, (number, found) in enumerate(slices.items()):
        _decode_png(found.file, image[index])
        plane = bits[index].reshape(-1)
        for organ, bit in _BIT.items():
            if (mask := masks.get((number, organ))) and mask.runs:
                try:
                    plane[decode_runs(mask.runs, plane.size)] |= bit
                except UserError as error:
                    raise UserError(f"{table}, line {mask.line}: {error}.") from error
    spacing_3d = (*spacing, _SLICE_DISTANCE)
    origin = (0, 0, _SLICE_DISTANCE * (1 - min(slices)))  # slice 1 is at the head
    return Scan(image, looked_up(bits, values), spacing_3d, origin, LPI, _overlaps(bits))


def _decode_png(file: SourceFile, target: np.ndarray) -> None:
    content = file.read_bytes()
    rows, columns = target.shape
    if not imagecodecs.png_check(content) or content[-8:-4] != b"IEND":
        raise UserError(f"{file} is truncated, or not a PNG file. Copy or download it again.")
    if content[16:26] != columns.to_bytes(4) + rows.to_bytes(4) + bytes([16, 0]):  # width, height, depth, colours
        raise UserError(f"{file} is not a 16-bit grey image, {columns} wide and {rows} high, as its name says.")
    try:
        imagecodecs.png_decode(content, out=target)
    except (imagecodecs.PngError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from error


def _overlaps(bits: np.ndarray) -> dict[str, int]:
    counts = counts_by_slice(bits)
    findings = {"Voxels with a mask": int(counts.sum())}
    for first, second in combinations(ORGANS, 2):
        both = _BIT[first] | _BIT[second]
        findings[f"Voxels where {first} and {second} overlap"] = int(counts[:, np.arange(256) & both == both].sum())
    several = np.bitwise_count(np.arange(256)) > 1
    return findings | {"Slices with an overlap": int(counts[:, several].any(axis=1).sum())}
