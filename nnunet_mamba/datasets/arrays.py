"""Cases that come as h5 or npz files with the keys `image` and `label`: one a volume, or one a slice."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping

import h5py
import numpy as np

from nnunet_mamba.datasets.labels import checked_labels
from nnunet_mamba.datasets.source import SourceFile
from nnunet_mamba.errors import UserError, listing

type Pieces = dict[int | None, SourceFile]  # by slice number; None is the whole volume


def by_case[Key](files: Mapping[tuple[Key, str | None], SourceFile]) -> dict[Key, Pieces]:
    """Group files that are keyed by case and by the digits of their slice number."""
    cases: dict[Key, Pieces] = defaultdict(dict)
    for (case, digits), file in files.items():
        cases[case][None if digits is None else int(digits)] = file
    return dict(cases)


def in_order(pieces: Pieces, slices: int, first: int) -> list[SourceFile]:
    """The volume's file if there is one. Otherwise every slice's, or `UserError`."""
    if None in pieces:
        return [pieces[None]]
    numbers = range(first, first + slices)
    if missing := [number for number in numbers if number not in pieces]:
        raise UserError(f"The scan of {next(iter(pieces.values()))} has {slices} slices. Missing: {listing(missing)}.")
    if extra := [file for number, file in pieces.items() if number not in numbers]:
        raise UserError(f"{extra[0]} lies beyond its scan, which has {slices} slices.")
    return [pieces[number] for number in numbers]


def read_stack(
    files: list[SourceFile], shape: tuple[int, ...], highest_label: int, rescale: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Image and labels of `shape`. `rescale` gets the image piece by piece, with values from 0 to 1."""
    expected = shape if len(files) == 1 else shape[1:]
    images: list[np.ndarray] = []
    masks: list[np.ndarray] = []
    for file in files:
        image, labels = _read(file, expected)
        if not (image.min() >= 0 and image.max() <= 1 + 1e-6):
            raise UserError(f"{file} has intensities from {image.min():g} to {image.max():g}, not from 0 to 1.")
        images.extend(map(rescale, image.reshape(-1, *shape[1:])))
        masks.extend(checked_labels(labels, highest_label, file).reshape(-1, *shape[1:]))
    return np.stack(images), np.stack(masks)


def _read(file: SourceFile, shape: tuple[int, ...]) -> list[np.ndarray]:
    with file.on_disk() as path, path.open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream) if path.suffix == ".npz" else h5py.File(stream) as content:
                arrays = []
                for key in ("image", "label"):
                    if key not in content:
                        raise UserError(f"{file} has no `{key}`, only {listing(content)}.")
                    if (array := content[key]).shape != shape:
                        raise UserError(
                            f"{file}: `{key}` has the shape {array.shape}, but this scan's is {shape}. "
                            "The spacing of a resized or cropped copy is unknown: use the official download."
                        )
                    arrays.append(array[...])
                return arrays
        except UserError:
            raise
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{file} is truncated or damaged ({error}). Copy or download it again.") from error
