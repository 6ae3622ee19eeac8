"""`nnunet-mamba predict`: the flags of `nnUNetv2_predict` and of `nnUNetv2_predict_from_modelfolder`."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_mamba.allocator import keep_freed_memory
from nnunet_mamba.errors import UserError
from nnunet_mamba.io.folders import dataset_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", type=Path, required=True, metavar="INPUT", help="a folder of scans, or one scan")
    add("-o", type=Path, required=True, metavar="OUTPUT", help="the folder for the masks")
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("-m", type=Path, metavar="MODEL_FOLDER", help="a folder with plans.json and fold_N folders")
    model.add_argument("-d", metavar="DATASET", help="or a dataset's number or name in nnUNet_results, with -c")
    add("-c", metavar="CONFIGURATION", help="such as 2d or 3d_fullres")
    add("-tr", default="nnUNetTrainer", metavar="TRAINER", help="default: %(default)s")
    add("-p", default="nnUNetPlans", metavar="PLANS", help="default: %(default)s")
    add("-f", nargs="+", metavar="FOLD", help="folds to average; default: every trained one")
    add("-chk", default="checkpoint_final.pth", metavar="CHECKPOINT", help="default: %(default)s")
    add("-step_size", type=float, default=0.5, help="between tiles, as a share of the patch; default: %(default)s")
    add("--disable_tta", action="store_true", help="do not average over mirrored copies")
    add("--save_probabilities", action="store_true", help="also write the .npz files that ensembling needs")
    add("--continue_prediction", "--c", action="store_true", help="skip the cases that are already written")
    add("-prev_stage_predictions", type=Path, metavar="FOLDER", help="the previous stage's masks, for a cascade")
    add("-num_parts", type=int, default=1, help="how many commands share the input folder")
    add("-part_id", type=int, default=0, help="which of them this is, from 0")
    add("-device", choices=["cuda", "cpu", "mps"], help="default: cuda if there is a GPU, else cpu")
    add("--float32", action="store_true", help="never compute in 16 bits")
    add("--not_on_device", action="store_true", help="sum overlapping tiles in main memory from the start")
    for flag, work in (("npp", "read and preprocess"), ("nps", "write")):
        default = os.environ.get(f"nnUNet_{flag}") or None
        add(f"-{flag}", type=_count, default=default, help=f"threads that {work}; default: 1 on CPU, 3 on GPU")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true", help="print each scan's size and the batch size")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.m or _model_folder(arguments)
    if not arguments.i.exists():
        raise UserError(f"{arguments.i} does not exist.")

    with _quick_start():
        from nnunet_mamba.inference.folder import FolderJob, predict_folder
        from nnunet_mamba.inference.predictor import Predictor

        predictor = Predictor.from_folder(
            folder,
            arguments.f,
            arguments.chk,
            arguments.device,
            mirror=not arguments.disable_tta,
            step_size=arguments.step_size,
            float32=arguments.float32,
            sum_on_device=not arguments.not_on_device,
        )
    if predictor.ensemble.device.type == "cpu":
        keep_freed_memory()  # it changes the whole process, so the Python interface leaves it to its caller
    print(f"Predicting with {folder.name}: {predictor.ensemble}", flush=True)
    job = FolderJob(
        arguments.i,
        arguments.o,
        arguments.prev_stage_predictions,
        save_probabilities=arguments.save_probabilities,
        skip_finished=arguments.continue_prediction,
        part=arguments.part_id,
        parts=arguments.num_parts,
        readers=arguments.npp,
        writers=arguments.nps,
        show_progress=not arguments.disable_progress_bar,
        verbose=arguments.verbose,
    )
    outcomes = predict_folder(predictor, job)
    failed = sorted(case for case, cause in outcomes.items() if cause)
    print(f"Wrote {len(outcomes) - len(failed)} mask(s) to {arguments.o}")
    if failed:
        print(f"error: {len(failed)} scan(s) failed, as said above: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


@contextmanager
def _quick_start() -> Iterator[None]:
    """Importing makes a million lasting objects. Searching them for garbage, now and at exit, takes over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _model_folder(arguments: argparse.Namespace) -> Path:
    dataset = dataset_folder("nnUNet_results", arguments.d)
    folder = dataset / f"{arguments.tr}__{arguments.p}__{arguments.c}"
    if not folder.is_dir():
        names = [path.name.split("__") for path in sorted(dataset.glob("*__*__*"))]
        choices = "".join("\n  -tr {} -p {} -c {}".format(*name) for name in names if len(name) == 3)
        wanted = f"{dataset} has no model {folder.name}" if arguments.c else "-d needs -c"
        raise UserError(f"{wanted}. Trained models:{choices or ' none'}")
    return folder


def _count(text: str) -> int:
    """nnU-Net takes 0 workers to mean none in the background; one thread is the least here."""
    return max(1, int(text))
