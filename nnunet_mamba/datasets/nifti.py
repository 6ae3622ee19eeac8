"""Cases that come as a NIfTI image and a NIfTI label file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_mamba.datasets.dataset import Scan
from nnunet_mamba.datasets.labels import checked_labels
from nnunet_mamba.datasets.published import Grid
from nnunet_mamba.datasets.source import SourceFile
from nnunet_mamba.errors import UserError
from nnunet_mamba.io.images import read_image

orientation = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines


class Pair(NamedTuple):
    image: SourceFile
    labels: SourceFile | None


def paired[Key](files: Mapping[tuple[Key, bool], SourceFile], labels_optional: bool = False) -> dict[Key, Pair]:
    """Pair files that are keyed by case and by whether they hold labels. Optional labels are all there, or none is."""
    unlabelled = labels_optional and not any(is_label for _, is_label in files)
    for (case, is_label), file in files.items():
        if (case, not is_label) not in files and not unlabelled:
            missing = "image" if is_label else "label file"
            raise UserError(f"{file} has no {missing}. Restore it, or remove this file to convert without the case.")
    return {case: Pair(file, files.get((case, True))) for (case, is_label), file in files.items() if not is_label}


def read_pair(pair: Pair, highest_label: int, compare_position: bool = True) -> Scan:
    """The scan in the voxel order of its files."""
    scan = _read(pair.image)
    if not pair.labels:
        return scan
    mask = _read(pair.labels)
    comparisons = [
        ("size", scan.image.shape[::-1], mask.image.shape[::-1], 0),
        ("spacing", scan.spacing, mask.spacing, 1e-3),
    ]
    if compare_position:
        comparisons += [
            ("direction", scan.direction, mask.direction, 1e-3),
            ("origin", scan.origin, mask.origin, min(scan.spacing) / 2),
        ]
    for what, of_image, of_labels, tolerance in comparisons:
        if not np.allclose(of_image, of_labels, rtol=0, atol=tolerance):
            first, second = (np.round(values, 4).tolist() for values in (of_image, of_labels))
            raise UserError(f"{pair.image} and {pair.labels} disagree in {what}: {first} against {second}.")
    return replace(scan, labels=checked_labels(mask.image, highest_label, pair.labels))


def with_true_spacing(scan: Scan, grid: Grid | None) -> Scan:
    """A copy saved through nibabel's affine, or with none, says 1 × 1 × 1 mm."""
    if grid and scan.image.shape == grid.shape and np.allclose(scan.spacing, 1):
        return replace(scan, spacing=grid.spacing, findings={"Cases whose lost spacing was restored": 1})
    return scan


def reoriented(scan: Scan, direction: tuple[float, ...]) -> Scan:
    """The same anatomy, with its axes flipped and swapped to lie nearest to `direction`."""
    if orientation(scan.direction) == (target := orientation(direction)):
        return scan

    def turn(array: np.ndarray) -> Scan:
        image = sitk.GetImageFromArray(array)
        image.SetSpacing(scan.spacing)
        image.SetOrigin(scan.origin)
        image.SetDirection(scan.direction)
        return _as_scan(sitk.DICOMOrient(image, target))

    labels = None if scan.labels is None else turn(scan.labels).image
    return replace(turn(scan.image), labels=labels, findings={**scan.findings, f"Cases turned to {target}": 1})


def _read(file: SourceFile) -> Scan:
    with file.on_disk() as path:
        image = read_image(path)
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
        raise UserError(f"{file} is not a 3D image of one channel: its size is {image.GetSize()}.")
    return _as_scan(image)


def _as_scan(image: sitk.Image) -> Scan:
    return Scan(sitk.GetArrayFromImage(image), None, image.GetSpacing(), image.GetOrigin(), image.GetDirection())
