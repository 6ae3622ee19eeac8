"""The papers' input: every slice whole, resized to one size whatever its spacing."""

from typing import Any

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_mamba.errors import UserError


class FixedSizePreprocessor(DefaultPreprocessor):
    """Reads two keys of a 2D configuration: `slice_size`, and optionally `intensity_window`.

    A window clips the intensities and scales them to [0, 1], in place of the planned normalisation.
    """

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: Any,
    ) -> tuple[np.ndarray, np.ndarray, dict]:
        configuration = configuration_manager.configuration
        if len(configuration.get("slice_size", ())) != 2 or len(configuration["spacing"]) != 2:
            raise UserError("FixedSizePreprocessor needs a 2D configuration with a slice_size, such as [224, 224].")
        axes = [0, *(axis + 1 for axis in plans_manager.transpose_forward)]
        data = data.astype(np.float32).transpose(axes)
        labels = np.zeros((1, *data.shape[1:]), np.int8) if seg is None else seg.transpose(axes)
        grid = data.shape[1:]
        properties |= {
            "shape_before_cropping": grid,
            "shape_after_cropping_and_before_resampling": grid,
            "bbox_used_for_cropping": [[0, size] for size in grid],
        }

        if window := configuration.get("intensity_window"):
            data = (data.clip(*window) - window[0]) / (window[1] - window[0])
        else:
            statistics = plans_manager.foreground_intensity_properties_per_channel
            data = self._normalize(data, np.zeros_like(labels), configuration_manager, statistics)

        # A spacing this uneven makes nnU-Net's resamplers take one slice at a time.
        resizing = (grid[0], *configuration["slice_size"]), (999, 1, 1), (999, 1, 1)
        data = configuration_manager.resampling_fn_data(data, *resizing)
        if seg is None:
            return data, np.zeros((1, *data.shape[1:]), np.int8), properties
        labels = configuration_manager.resampling_fn_seg(labels, *resizing).astype(np.int16)
        manager = plans_manager.get_label_manager(dataset_json)
        sampled = list(manager.foreground_regions if manager.has_regions else manager.foreground_labels)
        if manager.has_ignore_label:  # the data loader asks for the annotated voxels under this key
            sampled.append([-1, *manager.all_labels])
        properties["class_locations"] = self._sample_foreground_locations(labels, sampled, verbose=self.verbose)
        return data, labels, properties
