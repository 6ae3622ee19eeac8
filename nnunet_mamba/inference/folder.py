"""Predicts a folder of scans, reading the next and writing the last while the network works."""

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from tqdm import tqdm

from nnunet_mamba.errors import UserError
from nnunet_mamba.inference.cases import Case, find_cases
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.prediction import Prediction, output_names, remove_partial_files
from nnunet_mamba.inference.predictor import Predictor
from nnunet_mamba.inference.preprocessing import Preprocessed
from nnunet_mamba.inference.threads import submit_ahead
from nnunet_mamba.io.images import check_intact
from nnunet_mamba.io.json_files import write_json

_BAR = "{l_bar}{bar}| {n:.1f}/{total} scans [{elapsed}<{remaining}]"


@dataclass
class FolderJob:
    source: Path  # a folder, or one image
    output: Path
    previous_stage: Path | None = None  # the folder of its masks, for a cascade
    save_probabilities: bool = False
    skip_finished: bool = False
    part: int = 0  # take every `parts`-th case, from this one
    parts: int = 1
    readers: int | None = None  # threads; by default 1 beside a CPU's network and 3 beside a GPU's
    writers: int | None = None
    show_progress: bool = True
    verbose: bool = False


def predict_folder(predictor: Predictor, job: FolderJob) -> dict[str, str | None]:
    """For each case tried: None once it is written, or why it failed. A failed case leaves the others alone."""
    model = predictor.model
    cases = _cases_to_do(job, model)
    job.output.mkdir(parents=True, exist_ok=True)
    remove_partial_files(job.output, (case.name for case in cases), model)
    write_json(job.output / "dataset.json", model.dataset_json)  # for nnU-Net's ensembling and postprocessing
    write_json(job.output / "plans.json", model.plans.plans)
    threads = 1 if predictor.ensemble.device.type == "cpu" else 3
    reader_count, writer_count = job.readers or threads, job.writers or threads
    outcomes: dict[str, str | None] = {}
    writing: deque[tuple[Case, Future[Path]]] = deque()

    @contextmanager
    def failing_alone(case: Case) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a reader or a custom preprocessor raises
            cause = str(error) if isinstance(error, UserError) else f"{case.files[0]}: {type(error).__name__}: {error}"
            outcomes[case.name] = cause
            tqdm.write(f"error: {cause}", file=sys.stderr)

    def read(case: Case) -> Preprocessed:
        case.check_channels(model.image_channels)
        return predictor.prepare(case.files, previous_stage=_previous_mask(case, job, model))

    def finish_writing(leave: int) -> None:
        while len(writing) > leave:
            case, written = writing.popleft()
            with failing_alone(case):
                written.result()
                outcomes[case.name] = None

    def predict(case: Case, scan: Preprocessed, done: int) -> None:
        if job.verbose:
            tqdm.write(
                f"{case.name}: {scan.data.shape} after preprocessing, batches of {predictor.ensemble.batch_size}"
            )
        prediction = Prediction(scan, model, job.save_probabilities, job.output)
        predictor.run(scan, [prediction.export], lambda share: bar.update(done + share - bar.n))
        finish_writing(leave=writer_count - 1)
        writing.append((case, writers.submit(prediction.save, job.output, case.name)))

    with (
        tqdm(total=len(cases), bar_format=_BAR, disable=not (job.show_progress and cases), mininterval=0.5) as bar,
        ThreadPoolExecutor(reader_count) as readers,
        ThreadPoolExecutor(writer_count) as writers,
        closing(submit_ahead(readers, read, cases, reader_count)) as scans,
    ):
        for done, case in enumerate(cases):
            with failing_alone(case):
                predict(case, next(scans).result(), done)
            bar.update(done + 1 - bar.n)
        finish_writing(leave=0)
    return outcomes


def _cases_to_do(job: FolderJob, model: Model) -> list[Case]:
    if not 0 <= job.part < job.parts:
        raise UserError(f"-part_id counts from 0 and must be below -num_parts ({job.parts}), but is {job.part}.")
    model.check_previous_stage(given=job.previous_stage is not None)
    endings = [
        model.file_ending,
        *model.reader.supported_file_endings,
        *[".nii"] * isinstance(model.reader, SimpleITKIO),
    ]
    cases = find_cases(job.source, list(dict.fromkeys(endings)), model.image_channels)
    _protect_inputs(cases, job, model)
    return [case for case in cases[job.part :: job.parts] if not (job.skip_finished and _is_finished(case, job, model))]


def _protect_inputs(cases: list[Case], job: FolderJob, model: Model) -> None:
    """Masks among the scans could replace one, now or on the next run, which would also take them for scans."""
    masks = [mask for case in cases if (mask := _previous_mask(case, job, model))]
    for path in (*(file for case in cases for file in case.files), *masks):
        for folder in (path.parent, path.resolve().parent):  # a link may lead into the output folder
            if job.output.exists() and folder.exists() and folder.samefile(job.output):
                raise UserError(f"The output folder {job.output} holds the input {path}. Choose another with -o.")


def _previous_mask(case: Case, job: FolderJob, model: Model) -> Path | None:
    return job.previous_stage and job.previous_stage / f"{case.name}{model.file_ending}"


def _is_finished(case: Case, job: FolderJob, model: Model) -> bool:
    try:
        for name in output_names(case.name, model, job.save_probabilities):
            check_intact(job.output / name)  # a killed nnUNetv2_predict can leave half a mask
    except UserError:
        return False
    return True
