"""A scan's labels and probabilities on its own grid, and their files."""

import math
import pickle
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnunet_mamba.inference.export import Export
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.preprocessing import Preprocessed
from nnunet_mamba.io.atomic import PARTIAL_PREFIX, atomic_path

_MAX_BYTES_IN_MEMORY = 2**29


class Prediction:
    """Empty until `export` has had every slice. Large probabilities wait in a nameless file in `scratch`, if given."""

    def __init__(self, scan: Preprocessed, model: Model, with_probabilities: bool, scratch: Path | None = None) -> None:
        self.model, self.properties = model, scan.properties
        forward = model.plans.transpose_forward
        turned_shape = np.take(scan.properties["shape_before_cropping"], model.plans.transpose_backward)
        shape = turned_shape[np.argsort(scan.turn.axes)].tolist()
        crop = [slice(*ends) for ends in scan.properties["bbox_used_for_cropping"]]

        def as_network_sees(array: np.ndarray) -> np.ndarray:
            return scan.turn.view(array).transpose(0, *(axis + 1 for axis in forward))[:, *crop]

        self.labels = np.zeros(shape, label_type(model))
        self.probabilities = None
        if with_probabilities:
            self.probabilities = _zeros((model.labels.num_segmentation_heads, *shape), scratch)
            self.probabilities[0] = not model.labels.has_regions  # background, outside the crop
        spacing = np.take(scan.turn.reorder(scan.properties["spacing"]), forward).tolist()
        self.network_spacing = [spacing[0], *model.configuration.spacing][-3:]  # 2D plans keep the slices
        self.export = Export(
            model,
            scan.data.shape[1:],
            (self.network_spacing, spacing),
            as_network_sees(self.labels[None])[0],
            None if self.probabilities is None else as_network_sees(self.probabilities),
        )

    def save(self, folder: Path, case: str) -> Path:
        """Write the files that nnU-Net would. Each appears whole, the mask last."""
        if self.probabilities is not None:
            # np.savez_compressed has no quick level, and floats gain little from a slow one.
            with (
                atomic_path(folder / f"{case}.npz") as partial,
                zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
                archive.open("probabilities.npy", "w", force_zip64=True) as member,
            ):
                np.lib.format.write_array(member, self.probabilities)
            with atomic_path(folder / f"{case}.pkl") as partial:
                partial.write_bytes(pickle.dumps(self.properties))
        path = folder / f"{case}{self.model.file_ending}"
        with atomic_path(path) as partial:
            self.model.reader.write_seg(self.labels, str(partial), self.properties)
            if (spacing_file := partial.with_suffix(".json")).exists():  # beside a 3D TIFF
                spacing_file.replace(path.with_suffix(".json"))
        return path


def output_names(case: str, model: Model, with_probabilities: bool) -> list[str]:
    return [case + ending for ending in (model.file_ending, *[".npz", ".pkl"] * with_probabilities)]


def remove_partial_files(folder: Path, cases: Iterable[str], model: Model) -> None:
    """What a killed run left of these cases. Those of other cases may belong to a run that is still going."""
    names = {name for case in cases for name in output_names(case, model, with_probabilities=True)}
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        if path.name.removeprefix(PARTIAL_PREFIX).partition("-")[2] in names:
            path.unlink()


def label_type(model: Model) -> np.dtype:
    return np.min_scalar_type(max(model.labels.all_labels))


def _zeros(shape: tuple[int, ...], scratch: Path | None) -> np.ndarray:
    if scratch is None or 4 * math.prod(shape) <= _MAX_BYTES_IN_MEMORY:
        return np.zeros(shape, np.float32)
    with tempfile.TemporaryFile(dir=scratch) as file:
        return np.memmap(file, np.float32, "w+", shape=shape)
