"""Segments scans with a trained nnU-Net model, ours or any other trainer's."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
import torch
from torch import nn

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.ensemble import Ensemble
from nnunet_mamba.inference.export import Export
from nnunet_mamba.inference.model import Model, find_checkpoints, load_model
from nnunet_mamba.inference.prediction import Prediction
from nnunet_mamba.inference.preprocessing import Preprocessed, preprocess
from nnunet_mamba.inference.scans import Scan, join_channels, read_scan, scan_from_array, scan_from_image
from nnunet_mamba.inference.sliding_window import predict_slices
from nnunet_mamba.precision import autocast_dtype

type Source = str | os.PathLike | sitk.Image | np.ndarray

_CPU = torch.device("cpu")


class Predictor:
    """Load a model once, then segment any number of scans.

    predictor = Predictor.from_folder("nnUNet_results/Dataset027_ACDC/nnUNetTrainerEViM__nnUNetPlans__2d")
    mask = predictor.segment("scan.nii.gz")
    """

    def __init__(
        self,
        model: Model,
        networks: Iterable[nn.Module],
        device: torch.device,
        *,
        mirror: bool = True,
        step_size: float = 0.5,
        float32: bool = False,
        sum_on_device: bool = True,
    ) -> None:
        """Takes over `networks`, one for each fold.

        mirror: average over the mirrorings that the training allows.
        step_size: the distance between tiles, as a share of the patch.
        float32: never compute in 16 bits.
        sum_on_device: sum overlapping tiles on `device` while they fit there.
        """
        if not 0 < step_size <= 1:
            raise UserError(f"The step size must be above 0 and at most 1, not {step_size}.")
        self.model, self.step_size = model, step_size
        self.store = device if sum_on_device else _CPU
        self.ensemble = Ensemble(
            networks,
            (model.network_channels, *model.configuration.patch_size),
            (mirror and model.mirror_axes) or (),
            device,
            None if float32 else autocast_dtype(device),
        )

    @classmethod
    def from_folder(
        cls,
        folder: str | os.PathLike,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = "checkpoint_final.pth",
        device: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """By default all trained folds, on a GPU if there is one. The constructor describes the `options`."""
        chosen = choose_device(device)
        return cls(*load_model(Path(folder), find_checkpoints(Path(folder), folds, checkpoint)), chosen, **options)

    def segment(
        self,
        scan: Source | Sequence[Source],
        spacing: Sequence[float] | None = None,
        previous_stage: Source | None = None,
    ) -> sitk.Image | np.ndarray:
        """The labels on the scan's own grid: an array for an array, else a SimpleITK image.

        A list holds one source for each channel. An array needs `spacing`, in the order of its axes, (z, y, x) or
        (y, x), and is taken to lie as the training scans did. A cascade needs the mask of its `previous_stage`.
        """
        sources = _as_list(scan)
        prediction = self._predict(sources, spacing, previous_stage, with_probabilities=False)
        first = sources[0]
        if isinstance(first, np.ndarray):
            return prediction.labels[0] if spacing is not None and len(spacing) == 2 else prediction.labels
        if isinstance(first, sitk.Image):
            mask = sitk.GetImageFromArray(prediction.labels.reshape(first.GetSize()[::-1]))
            mask.CopyInformation(first)
            return mask
        with tempfile.TemporaryDirectory() as folder:  # only the model's writer knows its reader's geometry
            return sitk.ReadImage(prediction.save(Path(folder), "mask"))

    def probabilities(
        self,
        scan: Source | Sequence[Source],
        spacing: Sequence[float] | None = None,
        previous_stage: Source | None = None,
    ) -> np.ndarray:
        """(classes or regions, z, y, x), as `--save_probabilities` stores them. The arguments are `segment`'s."""
        probabilities = self._predict(_as_list(scan), spacing, previous_stage, with_probabilities=True).probabilities
        assert probabilities is not None
        return probabilities

    def prepare(
        self, sources: Sequence[Source], spacing: Sequence[float] | None = None, previous_stage: Source | None = None
    ) -> Preprocessed:
        """Read, check and preprocess. This may run in other threads while `run` is busy."""
        scan = join_channels([self._load(source, spacing) for source in sources], self.model.image_channels)
        mask = None if previous_stage is None else self._load(previous_stage, spacing, is_mask=True)
        return preprocess(scan, mask, self.model)

    def run(
        self, scan: Preprocessed, exports: Sequence[Export], progress: Callable[[float], object] = lambda _: None
    ) -> None:
        """Give every slice of logits to each export, and the finished share of the scan to `progress`."""
        batch_size = self.ensemble.batch_size
        for store in dict.fromkeys([self.store, _CPU]):
            self.ensemble.batch_size = batch_size  # it was the sums that filled the device
            try:
                for index, logits in enumerate(predict_slices(scan, self.model, self.ensemble, self.step_size, store)):
                    if not logits.sum().isfinite():
                        raise UserError(
                            f"{scan.name}: the network's output is not finite. Its weights are damaged, or these "
                            "intensities overflow 16 bits: try --float32."
                        )
                    for export in exports:
                        export.add(index, logits)
                    progress((index + 1) / scan.data.shape[1])
                return
            except torch.OutOfMemoryError:
                continue
        raise UserError(f"{scan.name}: the GPU has no room for a single tile. Free its memory, or use -device cpu.")

    def _predict(
        self,
        sources: Sequence[Source],
        spacing: Sequence[float] | None,
        previous_stage: Source | None,
        with_probabilities: bool,
    ) -> Prediction:
        scan = self.prepare(sources, spacing, previous_stage)
        prediction = Prediction(scan, self.model, with_probabilities)
        self.run(scan, [prediction.export])
        return prediction

    def _load(self, source: Source, spacing: Sequence[float] | None, is_mask: bool = False) -> Scan:
        if isinstance(source, np.ndarray) and spacing is not None:
            return scan_from_array(source, spacing)
        if isinstance(source, sitk.Image) and spacing is None:
            return scan_from_image(source)
        if isinstance(source, str | os.PathLike) and spacing is None:
            return read_scan(Path(source), self.model.reader, is_mask)
        raise UserError("Pass a NumPy array with its spacing, or a path or a SimpleITK image without one.")


def choose_device(name: str | torch.device | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not torch.get_device_module(device).is_available():
        raise UserError(f"torch finds no {device.type} device here. Use -device cpu, or run `nnunet-mamba doctor`.")
    return device


def _as_list(scan: Source | Sequence[Source]) -> list[Source]:
    return list(scan) if isinstance(scan, Sequence) and not isinstance(scan, str) else [scan]
