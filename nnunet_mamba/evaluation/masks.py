"""Reads the formats that nnU-Net writes, and checks that two files lie on one grid."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_mamba.errors import UserError
from nnunet_mamba.evaluation.metrics import as_labels
from nnunet_mamba.io.images import read_image
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.resources import allowed_cpus, available_memory

PICTURES = (".png", ".bmp")
_TIFF = (".tif", ".tiff")
ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".gipl", *_TIFF, *PICTURES)
_MEMORY_PER_CASE = 2 * 2**30


@dataclass(frozen=True)
class Volume:
    """Voxels, and geometry in the order of their axes. None is what the format does not record."""

    path: Path
    array: np.ndarray
    spacing: np.ndarray | None = None
    directions: np.ndarray | None = None  # a row for each axis
    origin: np.ndarray | None = None

    @property
    def steps(self) -> tuple[float, ...]:
        """The spacing to measure with."""
        return (1.0,) * self.array.ndim if self.spacing is None else tuple(self.spacing.tolist())

    @property
    def unit(self) -> str:
        return "mm" if self.spacing is not None else "pixels" if self.array.ndim == 2 else "voxels"


def parallel_cases() -> int:
    """How many cases to hold and work on at once."""
    return max(1, min(allowed_cpus(), available_memory() // _MEMORY_PER_CASE))


def read_pair(reference_path: Path, prediction_path: Path, ignore: int | None, headers: bool) -> tuple[Volume, Volume]:
    """Two label maps on one grid, both emptied where the reference has the ignore label."""
    reference, prediction = (read_volume(path, mask=True) for path in (reference_path, prediction_path))
    check_shape(reference, prediction)
    if headers:
        _check_geometry(reference, prediction)
    if ignore is None:
        return reference, prediction
    counted = reference.array != ignore
    return replace(reference, array=reference.array * counted), replace(prediction, array=prediction.array * counted)


def read_volume(path: Path, *, mask: bool) -> Volume:
    """A label map, or a grey image. A volume of one slice becomes 2D: each of its voxels would count as surface."""
    spacing = directions = origin = None
    if path.suffix.lower() in (*PICTURES, *_TIFF):
        array, coloured = _read_picture(path)
        if path.suffix.lower() in _TIFF and array.ndim - coloured == 3 and path.with_suffix(".json").is_file():
            spacing = _read_tiff_spacing(path.with_suffix(".json"))
    else:
        image = read_image(path)
        array, coloured = sitk.GetArrayViewFromImage(image), image.GetNumberOfComponentsPerPixel() > 1
        rank = image.GetDimension()
        spacing = np.array(image.GetSpacing()[::-1])
        directions = np.pad(np.reshape(image.GetDirection(), (rank, rank)).T[::-1], ((0, 0), (0, 1)))[:, :3]
        origin = np.array([*image.GetOrigin(), 0][:3])
    if coloured:
        channels = array[..., : 3 if array.shape[-1] > 2 else 1]  # without opacity
        if mask and (channels != channels[..., :1]).any():
            raise UserError(f"{path} has several channels or colours. Save it as one channel of integer labels.")
        array = channels[..., 0] if mask else channels.mean(axis=-1)
    kept = [axis for axis, size in enumerate(array.shape) if size > 1]
    if 2 <= len(kept) < array.ndim:
        array = array.squeeze()
        spacing, directions = (None if each is None else each[kept] for each in (spacing, directions))
    return Volume(path, as_labels(array, path) if mask else array, spacing, directions, origin)


def check_shape(reference: Volume, other: Volume) -> None:
    if other.array.shape != reference.array.shape:
        raise UserError(
            f"{other.path} has shape {other.array.shape[::-1]}, its reference {reference.array.shape[::-1]}."
        )


def _check_geometry(reference: Volume, prediction: Volume) -> None:
    # Wide enough for a header's single precision, and for an origin that was rounded.
    for name, expected, found, tolerance in (
        ("spacing", reference.spacing, prediction.spacing, 1e-3 * np.array(reference.steps)),
        ("orientation", reference.directions, prediction.directions, 1e-3),
        ("origin", reference.origin, prediction.origin, min(reference.steps) / 2),
    ):
        if expected is not None and found is not None and (abs(found - expected) > tolerance).any():
            order = slice(None, None, 1 if name == "origin" else -1)  # as the header has them
            found, expected = ((each[order].round(4) + 0.0).tolist() for each in (found, expected))
            raise UserError(
                f"{prediction.path} has {name} {found}, its reference {expected}. Save it on the reference's grid; "
                "or, if the voxels match and only the header is wrong, pass --ignore-headers."
            )


def _read_picture(path: Path) -> tuple[np.ndarray, bool]:
    """The pixels, and whether their last axis is colour. Unlike SimpleITK, these readers keep a palette's indices."""
    try:
        if path.suffix.lower() in _TIFF:
            import tifffile

            with tifffile.TiffFile(path) as file:
                series = file.series[0]
                # tifffile saves a volume that is 3 or 4 wide as colour. nnU-Net writes a .json only beside volumes.
                return series.asarray(), series.axes.endswith("S") and not path.with_suffix(".json").is_file()
        from PIL import Image

        with Image.open(path) as picture:
            array = np.asarray(picture)
        return array, array.ndim == 3
    except Exception as error:  # each codec has exceptions of its own
        raise UserError(f"{path} is truncated, damaged or not an image: {error}") from error


def _read_tiff_spacing(path: Path) -> np.ndarray:
    match read_json(path):
        case {"spacing": [_, _, _] as sizes} if all(
            type(size) in (int, float) and 0 < size < math.inf for size in sizes
        ):
            return np.array(sizes, float)
    raise UserError(f'{path} must give three positive numbers as "spacing".')
