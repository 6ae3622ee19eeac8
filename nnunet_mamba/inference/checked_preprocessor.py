"""Makes stock `nnUNetv2_predict` stop at a scan that it would segment wrongly. `stock.py` puts it in place."""

from pathlib import Path

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.orientation import Reorientation, orientation_code, reorientation
from nnunet_mamba.inference.preprocessing import planned_preprocessor
from nnunet_mamba.inference.scans import check_finite, join_channels, read_scan


class CheckedPreprocessor(DefaultPreprocessor):
    """Checks the input, and leaves the work to the preprocessor that the plans name."""

    def run_case(
        self,
        image_files: list[str],
        seg_file: str | None,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict | str,
    ) -> tuple:
        if not image_files:
            raise UserError("A file lacks _0000 in its name. Rename it, or use `nnunet-mamba predict`.")
        reader = plans_manager.image_reader_writer_class()
        channels = len(configuration_manager.normalization_schemes)
        scan = join_channels([read_scan(Path(file), reader) for file in image_files], channels)
        if reorientation(scan.properties, plans_manager.plans) != Reorientation():
            raise UserError(
                f"{scan.name} is stored as {orientation_code(scan.properties)}, unlike the training scans, so its mask "
                "could have left and right swapped. Use `nnunet-mamba predict`, which reorients it."
            )
        mask = read_scan(Path(seg_file), reader, is_mask=True).data if seg_file else None
        planned = planned_preprocessor(configuration_manager)
        if type(planned).run_case is not DefaultPreprocessor.run_case:  # it reads the files in its own way
            return planned.run_case(image_files, seg_file, plans_manager, configuration_manager, dataset_json)
        return planned.run_case_npy(
            scan.data, mask, scan.properties, plans_manager, configuration_manager, dataset_json
        )

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict | str,
    ) -> tuple:
        check_finite("The array", data)
        planned = planned_preprocessor(configuration_manager)
        return planned.run_case_npy(data, seg, properties, plans_manager, configuration_manager, dataset_json)
