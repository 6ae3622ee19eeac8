"""The closing validation writes what a stock trainer's does."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.evaluation.evaluate_predictions import load_summary_json
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tiny_models import LABELS, REGIONS, THREE_D, blobs, configuration, describe, random_network, voxels, write_image

from nnunet_mamba.inference.orientation import shared_orientation
from nnunet_mamba.training.validation import validate

CASES = ["a", "b", "c"]


class InlinePool:
    """Stands in for the stock validation's pools, whose processes each take seconds to start."""

    _pool = ()

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def starmap(self, function, calls):
        self.results = [function(*arguments) for arguments in calls]
        return self.results

    def starmap_async(self, function, calls):
        self.starmap(function, calls)
        return self

    def ready(self):
        return True

    def get(self):
        return self.results


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    monkeypatch.setattr("multiprocessing.context.SpawnContext.Pool", InlinePool)
    base = tmp_path / "preprocessed/Dataset001_Tiny"

    def make(name, dataset=None):
        shared = THREE_D | {"nnunet_mamba": {"precision": "fp32"}}
        coarse = configuration(**shared, next_stage="fine")
        fine = configuration(**shared, previous_stage="coarse") | {"data_identifier": "fine", "spacing": [1.5, 1, 1]}
        plans, dataset = describe(plans={"configurations": {"coarse": coarse, "fine": fine}}, dataset=dataset)
        manager = PlansManager(plans)
        shutil.rmtree(base, ignore_errors=True)
        for seed, case in enumerate(CASES):
            scan = blobs((12, 22, 24), (1.7, 1.0, 1.1), seed)
            image = write_image(tmp_path / f"{case}_0000.nii.gz", scan)
            mask = write_image(base / f"gt_segmentations/{case}.nii.gz", sitk.Cast(scan / 9, sitk.sitkUInt8) % 4)
            for stage in map(manager.get_configuration, ("coarse", "fine")):
                (base / stage.data_identifier).mkdir(exist_ok=True)
                output = str(base / stage.data_identifier / case)
                DefaultPreprocessor(False).run_case_save(output, [str(image)], str(mask), manager, stage, dataset)
        (base / "splits_final.json").write_text(json.dumps([{"train": [], "val": CASES}]))
        trainer = nnUNetTrainer(plans | {"continue_training": False}, name, 0, dataset, torch.device("cpu"))
        trainer.network = random_network(plans, dataset, name=name)
        trainer.dataset_class, trainer.inference_allowed_mirroring_axes = nnUNetDatasetBlosc2, (0, 2)
        return trainer

    return make


@pytest.mark.parametrize("dataset", [REGIONS, {"labels": LABELS | {"ignore": 4}}], ids=["regions", "ignore label"])
def test_both_stages_of_a_cascade_validate_as_in_nnunet(dataset, make_trainer, tmp_path):
    for name in ("coarse", "fine"):
        trainer = make_trainer(name, dataset)
        ours, stock = Path(trainer.output_folder_base), tmp_path / name
        weights = copy.deepcopy(trainer.network.state_dict())
        trainer.perform_actual_validation(save_probabilities=True)
        trainer.set_deep_supervision_enabled(False)
        shutil.copytree(ours, stock)
        for folder in ("fold_0/validation", "predicted_next_stage"):
            shutil.rmtree(ours / folder, ignore_errors=True)

        summary = validate(trainer, trainer.network, save_probabilities=True)

        torch.testing.assert_close(trainer.network.state_dict(), weights, rtol=0, atol=0)
        assert {path.relative_to(ours) for path in ours.rglob("*")} == {p.relative_to(stock) for p in stock.rglob("*")}
        assert summary == load_summary_json(ours / "fold_0/validation/summary.json")
        expected = load_summary_json(stock / "fold_0/validation/summary.json")
        assert summary["foreground_mean"] == pytest.approx(expected["foreground_mean"], abs=5)  # the voxel counts
        assert summary["foreground_mean"]["Dice"] == pytest.approx(expected["foreground_mean"]["Dice"], abs=0.001)
        assert {label: mean["n_ref"] for label, mean in summary["mean"].items()} == {
            label: mean["n_ref"] for label, mean in expected["mean"].items()
        }
        for case in CASES:
            mask, expected_mask = (voxels(root / f"fold_0/validation/{case}.nii.gz") for root in (ours, stock))
            assert (mask == expected_mask).mean() > 0.997
            if name == "coarse":
                source = str(tmp_path / "preprocessed/Dataset001_Tiny/fine")
                mask, expected_mask = (
                    nnUNetDatasetBlosc2(source, [case], str(root / "predicted_next_stage/fine"))[case][2][:]
                    for root in (ours, stock)
                )
                assert np.mean(mask == expected_mask) > 0.997


def test_ranks_share_the_cases_and_rank_0_summarises_them_all(make_trainer, tmp_path, monkeypatch):
    trainer = make_trainer("coarse")
    alone = validate(trainer, trainer.network, save_probabilities=False)
    shutil.rmtree(Path(trainer.output_folder, "validation"))
    gathered = []

    def all_gather_object(shards, own):  # rank 1 runs first
        gathered.insert(0, own)
        shards[: len(gathered)] = gathered

    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_gather_object", all_gather_object)
    trainer.is_ddp, trainer.local_rank = True, 1
    assert validate(trainer, trainer.network, save_probabilities=False) == {}
    assert [path.name for path in Path(trainer.output_folder, "validation").iterdir()] == ["b.nii.gz"]
    trainer.local_rank = 0
    assert validate(trainer, trainer.network, save_probabilities=False) == alone


def test_a_training_in_float32_validates_in_float32(make_trainer, monkeypatch):
    monkeypatch.setattr("nnunet_mamba.inference.predictor.autocast_dtype", lambda _: torch.bfloat16)
    trainer, types = make_trainer("coarse"), set()
    trainer.network.register_forward_hook(lambda *call: types.add(call[-1].dtype))
    validate(trainer, trainer.network, save_probabilities=False)
    assert types == {torch.float32}


def test_the_training_orientation_comes_from_the_preprocessed_cases(make_trainer):
    assert shared_orientation(Path(make_trainer("coarse").preprocessed_dataset_folder), CASES) == "LPS"
