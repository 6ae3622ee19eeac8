"""Pairs each reference with its prediction. No case is left out unless the splits or the user say so."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_mamba.errors import UserError, listing
from nnunet_mamba.evaluation.masks import ENDINGS, PICTURES
from nnunet_mamba.io.json_files import read_json

_FOLD = re.compile(r"fold_(\d+|all)")


@dataclass(frozen=True)
class Case:
    name: str
    reference: Path
    prediction: Path


@dataclass(frozen=True)
class Selection:
    method: str  # the name of the model's folder, or of the predictions'
    cases: list[Case]
    notes: list[str]  # what a reader of the scores must know about the choice
    dataset_json: Path | None


def select_cases(
    reference: Path,
    predictions: Path,
    *,
    names: Sequence[str] | None = None,
    folds: Sequence[int | str] | None = None,
    splits: Path | None = None,
) -> Selection:
    model, validations = _validation_folders(predictions, folds)
    within = [reference / name for name in (["labelsTr"] if model else ["labelsTs", "labelsTr"])]
    reference = next(filter(Path.is_dir, within), reference)  # a whole raw dataset may be given
    references = list_images(reference)
    if not references:
        raise UserError(f"{reference} holds no masks ({', '.join(ENDINGS)}).")
    if model:
        predicted, notes = _validation_predictions(model, validations, reference, list(references), splits, names)
    else:
        remedy = "To score only some of the references, name them with --cases."
        predicted, notes = _expect(predictions, list(references), names, f"the references in {reference}", remedy), []
    if names:
        if unknown := [name for name in names if name not in predicted]:
            raise UserError(f"{listing(unknown)}: not among the cases that {predictions} should hold.")
        notes.append(f"Only the chosen cases are scored: {listing(predicted)}.")
    if lacking := [name for name in predicted if name not in references]:
        raise UserError(f"{reference} has no reference for {listing(lacking)}.")
    places = (reference, reference.resolve().parent, model or predictions)
    return Selection(
        (model or predictions).resolve().name,
        [Case(name, references[name], predicted[name]) for name in sorted(predicted)],
        notes,
        next((place / "dataset.json" for place in places if (place / "dataset.json").is_file()), None),
    )


def find_images(folder: Path, cases: Sequence[Case]) -> dict[str, Path]:
    """Each case's first channel."""
    files = list_images(folder)
    images = {case.name: path for case in cases if (path := files.get(f"{case.name}_0000") or files.get(case.name))}
    if missing := [case.name for case in cases if case.name not in images]:
        raise UserError(f"{folder} has no image for {listing(missing)}.")
    return images


def list_images(folder: Path) -> dict[str, Path]:
    """Image files by their name without the ending."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    files = [
        (path.name[: -len(ending)], ending, path)
        for path in sorted(folder.iterdir())
        for ending in ENDINGS
        if path.name.lower().endswith(ending) and not path.name.startswith(".")
    ]
    found: dict[str, Path] = {}
    # Among volumes, a picture is a plot or a preview.
    for name, _, path in [file for file in files if file[1] not in PICTURES] or files:
        if found.setdefault(name, path) != path:
            raise UserError(f"{folder} holds {name} twice: {found[name].name} and {path.name}. Remove one.")
    return found


def _expect(
    folder: Path, expected: list[str], chosen: Sequence[str] | None, source: str, remedy: str
) -> dict[str, Path]:
    files = list_images(folder)
    if chosen:
        expected = sorted(set(expected) & set(chosen))
    faults = []
    if missing := [name for name in expected if name not in files]:
        faults.append(f"{folder} has no prediction for {listing(missing)}. {remedy}")
    if not chosen and (extra := sorted(files.keys() - set(expected))):
        faults.append(f"{folder} holds {listing(extra)}, not among {source}.")
    if faults:
        raise UserError("\n".join(faults))
    return {name: files[name] for name in expected}


def _validation_folders(folder: Path, chosen: Sequence[int | str] | None) -> tuple[Path | None, dict[str, Path]]:
    """The model folder and each fold's validation folder, if `folder` is a model, a fold or its validation."""
    whole = folder.resolve()
    fold = whole.parent if whole.name == "validation" else whole
    if _FOLD.fullmatch(fold.name) and (fold / "validation").is_dir():
        model, folds = fold.parent, [fold]
    else:
        model, folds = whole, sorted(path for path in whole.glob("fold_*/") if _FOLD.fullmatch(path.name))
        if not (whole / "plans.json").is_file() and not any((path / "validation").is_dir() for path in folds):
            folds = []
    found = {path.name.removeprefix("fold_"): path / "validation" for path in folds}
    if chosen:
        if lacking := [number for number in chosen if str(number) not in found]:
            raise UserError(f"{folder} has no fold {listing(lacking)}.")
        found = {str(number): found[str(number)] for number in chosen}
    elif len(found) > 1:
        found.pop("all", None)
    return (model if found else None), found


def _validation_predictions(
    model: Path,
    validations: dict[str, Path],
    reference: Path,
    references: list[str],
    splits: Path | None,
    chosen: Sequence[str] | None,
) -> tuple[dict[str, Path], list[str]]:
    remedy = "Finish the fold's training, or repeat its validation with nnUNetv2_train --val."
    if unfinished := [folder for folder in validations.values() if not folder.is_dir()]:
        raise UserError(f"{listing(unfinished)} does not exist. {remedy} --folds chooses other folds.")
    splits = splits or _find_splits(model, reference)
    held_out = {"all": references} | (_read_splits(splits) if splits else {})
    predicted: dict[str, Path] = {}
    for fold, folder in validations.items():
        if splits and fold not in held_out:
            raise UserError(f"{splits} has no fold {fold}, so nothing says which cases {folder} should hold.")
        expected = held_out.get(fold) or sorted(list_images(folder))
        files = _expect(
            folder, expected, chosen, f"the validation cases of fold {fold} ({splits or reference})", remedy
        )
        if twice := sorted(files.keys() & predicted.keys()):
            raise UserError(
                f"Fold {fold} of {model} validates cases that another fold does too: {listing(twice)}. "
                "Choose folds that do not overlap, such as --folds 0 1 2 3 4."
            )
        predicted |= files
    if not splits and not chosen and (missing := [name for name in references if name not in predicted]):
        raise UserError(
            f"{model} has no prediction for {listing(missing)}, and no splits_final.json was found to say which "
            "cases to expect. Set nnUNet_preprocessed, or give the file with --splits."
        )
    if "all" in validations:
        return predicted, ["Fold all was trained on these cases: this is a training score."]
    share = f"{len(predicted)} of {len(references)} references"
    return predicted, [f"Validation cases of fold{'s' * (len(validations) > 1)} {listing(validations)}: {share}."]


def _find_splits(model: Path, reference: Path) -> Path | None:
    """The file that the trainer read, or else the one beside the references."""
    plans = read_json(model / "plans.json") if (model / "plans.json").is_file() else {}
    folders = [reference.resolve().parent]
    if preprocessed := os.environ.get("nnUNet_preprocessed"):  # noqa: SIM112
        folders.insert(0, Path(preprocessed, plans.get("dataset_name", model.parent.name)))
    return next((folder / "splits_final.json" for folder in folders if (folder / "splits_final.json").is_file()), None)


def _read_splits(path: Path) -> dict[str, list[str]]:
    try:
        return {str(fold): list(map(str, split["val"])) for fold, split in enumerate(read_json(path))}
    except (KeyError, TypeError) as error:
        raise UserError(f'{path} must be a list of folds, each with its cases under "val".') from error
