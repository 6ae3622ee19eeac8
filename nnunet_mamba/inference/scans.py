"""A checked scan in memory, as nnU-Net's readers give it, from a file, a SimpleITK image or an array."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.orientation import orientation_code
from nnunet_mamba.io.images import check_intact

_FLAT = 999  # nnU-Net's slice thickness for a 2D image, relative to its pixels


@dataclass
class Scan:
    name: str  # for messages
    data: np.ndarray  # (channels, z, y, x)
    properties: dict  # "spacing" (z, y, x), and the geometry that the reader's `write_seg` needs

    def __post_init__(self) -> None:
        if self.data.size == 0 or self.data.dtype.kind not in "biuf":
            raise UserError(f"{self.name} has no real-valued voxels (shape {self.data.shape}, {self.data.dtype}).")
        spacing = np.asarray(self.properties["spacing"], float)
        if not (np.isfinite(spacing) & (spacing > 0)).all():
            raise UserError(f"{self.name} has the spacing {spacing.tolist()}, which must be positive.")
        check_finite(self.name, self.data)

    def check_same_grid(self, other: "Scan") -> None:
        if (
            self.data.shape[1:] != other.data.shape[1:]
            or not np.allclose(self.properties["spacing"], other.properties["spacing"], rtol=1e-3)
            or orientation_code(self.properties) != orientation_code(other.properties)
        ):
            raise UserError(f"{other.name} ({other._grid()}) does not lie on the grid of {self.name} ({self._grid()}).")

    def _grid(self) -> str:
        shape = "×".join(map(str, self.data.shape[:0:-1]))
        spacing = "×".join(f"{step:.4g}" for step in self.properties["spacing"][::-1])
        return f"{shape} voxels of {spacing} {orientation_code(self.properties) or ''}".strip()


def check_finite(name: str, voxels: np.ndarray) -> None:
    if not np.isfinite([voxels.min(), voxels.max()]).all():
        count = np.count_nonzero(~np.isfinite(voxels))
        raise UserError(f"{name} has NaN or infinite voxels ({count:,}). Replace them with a background value.")


def read_scan(path: Path, reader: BaseReaderWriter, is_mask: bool = False) -> Scan:
    check_intact(path)
    if isinstance(reader, Tiff3DIO) and not is_mask and not re.search(r"_\d{4}$", path.stem):
        raise UserError(f"{path} needs _0000 in its name: nnU-Net finds the spacing file of a 3D TIFF by it.")
    try:
        # ITK turns the NaN voxels of a NIfTI file into zeros, so look at the stored values.
        if path.name.lower().endswith((".nii", ".nii.gz")):
            stored: Any = nibabel.load(path)
            if stored.get_data_dtype().kind == "f":
                check_finite(str(path), stored.dataobj.get_unscaled())
        data, properties = reader.read_seg(str(path)) if is_mask else reader.read_images([str(path)])
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the readers' libraries share no exception type, and nnU-Net itself asserts
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise UserError(f"{path} cannot be read by {type(reader).__name__}: {cause}") from error
    if len(properties.get("sitk_stuff", {}).get("spacing", ())) > 3:
        raise UserError(f"{path} has four dimensions. Save each frame or channel as a file of its own.")
    return Scan(str(path), data, properties)


def scan_from_image(image: sitk.Image) -> Scan:
    if image.GetDimension() > 3:
        raise UserError("The image has four dimensions. Pass each frame alone, or the channels as a list.")
    array = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        array = np.moveaxis(array, -1, 0)
    scan = scan_from_array(array, image.GetSpacing()[::-1], "The image")
    scan.properties["sitk_stuff"] = {"direction": image.GetDirection()}
    return scan


def scan_from_array(array: np.ndarray, spacing: Sequence[float], name: str = "The array") -> Scan:
    """`array` has the axes of `spacing`, (z, y, x) or (y, x), after an optional channel axis."""
    if len(spacing) not in (2, 3) or array.ndim - len(spacing) not in (0, 1):
        raise UserError(f"{name} has the shape {array.shape}, which does not fit the spacing {tuple(spacing)}.")
    data = array if array.ndim > len(spacing) else array[None]
    if len(spacing) == 2:
        data, spacing = data[:, None], [_FLAT * max(spacing), *spacing]
    return Scan(name, data, {"spacing": list(spacing)})


def join_channels(channels: Sequence[Scan], expected: int) -> Scan:
    count = sum(len(channel.data) for channel in channels)
    if count != expected:
        names = ", ".join(channel.name for channel in channels)
        raise UserError(f"{names}: the model takes {expected} input channel(s), but this scan has {count}.")
    first, *others = channels
    for other in others:
        first.check_same_grid(other)
    return Scan(first.name, np.vstack([channel.data for channel in channels]), first.properties) if others else first
