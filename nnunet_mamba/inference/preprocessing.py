"""Runs the planned preprocessor on a scan, turned to the training orientation and with faster resampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.orientation import Reorientation, reorientation
from nnunet_mamba.inference.scans import Scan
from nnunet_mamba.inference.spline import resample_cubic
from nnunet_mamba.inference.stock import SCIPY_RESAMPLER, unguarded

MAX_VOXELS = 2**32  # after resampling: 16 GB, or a body of 2 m at 0.5 mm


@dataclass
class Preprocessed:
    name: str
    data: np.ndarray  # (channels, z, y, x) on the network's grid
    previous_stage: np.ndarray | None  # (z, y, x) labels, in a cascade
    properties: dict  # the reader's, and the preprocessor's record of cropping
    turn: Reorientation = field(default_factory=Reorientation)


def preprocess(scan: Scan, previous_stage: Scan | None, model: Model) -> Preprocessed:
    model.check_previous_stage(given=previous_stage is not None)
    turn = reorientation(scan.properties, model.plans.plans)
    mask = None
    if previous_stage is not None:
        scan.check_same_grid(previous_stage)
        mask = turn.view(previous_stage.data).astype(np.int16)
    configuration = _FastConfiguration(model.configuration, scan.name, has_mask=mask is not None)
    properties = {**scan.properties, "spacing": turn.reorder(scan.properties["spacing"])}
    data, resampled_mask, properties = configuration.preprocessor.run_case_npy(
        turn.view(scan.data), mask, properties, model.plans, configuration, model.dataset_json
    )
    previous = None if mask is None else resampled_mask[0]
    return Preprocessed(scan.name, data, previous, properties | scan.properties, turn)


def planned_preprocessor(configuration: ConfigurationManager) -> DefaultPreprocessor:
    planned = ConfigurationManager(unguarded(configuration.configuration))
    if planned.preprocessor_name == "DefaultPreprocessor":  # spares a search that imports other modules
        return DefaultPreprocessor(verbose=False)
    if planned.preprocessor_class is None:
        raise UserError(f"The model's preprocessor, {planned.preprocessor_name}, is not installed.")
    return planned.preprocessor_class(verbose=False)


class _FastConfiguration(ConfigurationManager):
    """The planned configuration for one scan, with equivalent resamplers."""

    def __init__(self, planned: ConfigurationManager, scan_name: str, has_mask: bool) -> None:
        super().__init__(unguarded(planned.configuration))
        self.planned, self.scan_name, self.has_mask = planned, scan_name, has_mask
        self.preprocessor = planned_preprocessor(planned)

    def resampling_fn_data(
        self, data: np.ndarray, shape: Sequence[int], spacing: Sequence[float], new_spacing: Sequence[float]
    ) -> np.ndarray:
        shape = tuple(map(int, shape))
        if not 0 < math.prod(shape) <= MAX_VOXELS:
            raise UserError(
                f"{self.scan_name} would have {'×'.join(map(str, shape))} voxels at the model's spacing, "
                f"{np.round(new_spacing, 4).tolist()}. Is its own, {np.round(spacing, 4).tolist()}, in the same unit?"
            )
        options = self.configuration["resampling_fn_data_kwargs"]
        method = (options.get("order", 3), options.get("order_z", 0), options.get("is_seg", False))
        if self.configuration["resampling_fn_data"] != SCIPY_RESAMPLER or method != (3, 0, False):
            return self.planned.resampling_fn_data(data, shape, spacing, new_spacing)
        if shape == data.shape[1:]:
            return data
        threshold = options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD)
        _, axis = determine_do_sep_z_and_axis(options.get("force_separate_z", False), spacing, new_spacing, threshold)
        return resample_cubic(data, shape, axis)

    @property
    def resampling_fn_seg(self) -> Callable[..., np.ndarray]:
        # Without a previous stage this is the mask of non-zero voxels, which the stock preprocessor is done with.
        if not self.has_mask and type(self.preprocessor) is DefaultPreprocessor:
            return lambda mask, *_: mask
        return self.planned.resampling_fn_seg
