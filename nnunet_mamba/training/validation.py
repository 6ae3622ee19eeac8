"""The validation that closes a training: nnU-Net's files and scores, from our predictor."""

import copy
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from torch import distributed, nn
from tqdm import tqdm

from nnunet_mamba.inference.export import Export
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.prediction import Prediction, label_type, remove_partial_files
from nnunet_mamba.inference.predictor import Predictor
from nnunet_mamba.inference.preprocessing import Preprocessed
from nnunet_mamba.io.atomic import atomic_path
from nnunet_mamba.settings.plans import KEY

_WRITERS = 3
_CASES_BETWEEN_BARRIERS = 20  # ranks that drift apart would exceed NCCL's timeout at the end


def validate(trainer: nnUNetTrainer, network: nn.Module, save_probabilities: bool) -> dict:
    """Predict and score the fold's validation cases. Returns nnU-Net's summary on rank 0, and {} elsewhere."""
    model = Model(
        trainer.plans_manager,
        trainer.configuration_manager,
        trainer.dataset_json,
        trainer.inference_allowed_mirroring_axes,
    )
    float32 = model.configuration.configuration.get(KEY, {}).get("precision") == "fp32"
    predictor = Predictor(model, [copy.deepcopy(network)], trainer.device, float32=float32)
    folder = Path(trainer.output_folder, "validation")
    folder.mkdir(parents=True, exist_ok=True)
    references = Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")
    all_cases = sorted(trainer.do_split()[1])
    ranks = distributed.get_world_size() if trainer.is_ddp else 1
    cases = all_cases[trainer.local_rank :: ranks]
    remove_partial_files(folder, cases, model)
    dataset = trainer.dataset_class(
        trainer.preprocessed_dataset_folder, cases, trainer.folder_with_segs_from_previous_stage
    )

    def save_and_score(prediction: Prediction, case: str) -> dict:
        path, labels = prediction.save(folder, case), model.labels
        scored = labels.foreground_regions if labels.has_regions else labels.foreground_labels
        return compute_metrics(str(references / path.name), str(path), model.reader, scored, labels.ignore_label)

    scoring: list[Future[dict]] = []
    hidden = True if trainer.local_rank else None  # None: unless this is a terminal
    with ThreadPoolExecutor(_WRITERS) as writers:
        for count, case in enumerate(tqdm(cases, "Validation", unit="case", leave=False, disable=hidden), 1):
            trainer.print_to_log_file(f"predicting {case}", also_print_to_console=False)
            data, _, previous, properties = dataset.load_case(case)
            scan = Preprocessed(case, data[:], None if previous is None else previous[:], properties)
            prediction = Prediction(scan, model, save_probabilities, folder)
            next_stages = list(_next_stages(trainer, case, label_type(model)))
            spacings = (prediction.network_spacing,) * 2
            exports = [Export(model, data.shape[1:], spacings, labels) for _, _, labels in next_stages]
            predictor.run(scan, [prediction.export, *exports])
            for dataset_class, path, labels in next_stages:
                _save_next_stage(dataset_class, path, labels, model)
            if len(scoring) >= _WRITERS:
                scoring[-_WRITERS].result()
            scoring.append(writers.submit(save_and_score, prediction, case))
            if trainer.is_ddp and count % _CASES_BETWEEN_BARRIERS == 0 and count <= len(all_cases) // ranks:
                distributed.barrier()
    shards = [[future.result() for future in scoring]] * ranks
    if trainer.is_ddp:
        distributed.all_gather_object(shards, shards[0])
    if trainer.local_rank != 0:
        return {}
    summary = _summarise(sorted((case for shard in shards for case in shard), key=lambda case: case["prediction_file"]))
    with atomic_path(folder / "summary.json") as partial:
        save_summary_json(summary, str(partial))
    return summary


def _next_stages(trainer: nnUNetTrainer, case: str, dtype: np.dtype) -> Iterator[tuple[type, Path, np.ndarray]]:
    """For each later stage of a cascade: its dataset class, the path of this case's mask, and that mask, empty."""
    for name in trainer.configuration_manager.next_stage_names or []:
        identifier = trainer.plans_manager.get_configuration(name).data_identifier
        source = str(Path(trainer.preprocessed_dataset_folder_base, identifier))
        if not Path(source, f"{case}.pkl").exists():
            trainer.print_to_log_file(f"{case} has no mask for {name}: preprocess {name}, then run this with --val.")
            continue
        dataset_class = infer_dataset_class(source)
        shape = dataset_class(source, [case]).load_case(case)[0].shape[1:]
        yield (
            dataset_class,
            Path(trainer.output_folder_base, "predicted_next_stage", name, case),
            np.zeros(shape, dtype),
        )


def _save_next_stage(dataset_class: Any, path: Path, labels: np.ndarray, model: Model) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = {}
    if dataset_class is nnUNetDatasetBlosc2:  # the next stage reads it patch by patch
        blocks, chunks = comp_blosc2_params((1, *labels.shape), model.configuration.patch_size, labels.itemsize)
        layout = {"blocks_seg": blocks[1:], "chunks_seg": chunks[1:]}
    dataset_class.save_seg(labels, str(path), **layout)


def _summarise(per_case: list[dict]) -> dict:
    """nnU-Net's own summary would start a pool of processes."""
    mean = {
        label: {name: np.nanmean([case["metrics"][label][name] for case in per_case]) for name in metrics}
        for label, metrics in per_case[0]["metrics"].items()
    }
    foreground = {name: np.mean([metrics[name] for metrics in mean.values()]) for name in next(iter(mean.values()))}
    for part in (*per_case, mean, foreground):
        recursive_fix_for_json_export(part)
    return {"metric_per_case": per_case, "mean": mean, "foreground_mean": foreground}
