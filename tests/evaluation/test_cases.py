import json
import shutil

import pytest

SPLITS = [{"val": ["a", "b"]}, {"val": ["c"]}, {"val": ["d"]}, {"val": ["a", "d"]}]


@pytest.fixture
def model(study, monkeypatch):
    """Laid out as a stock trainer leaves it, with folds 0 and 1 trained."""
    for case in "abcd":
        study.add(case)
    model = study.root / "results" / "Dataset001_X" / "nnUNetTrainer__nnUNetPlans__2d"
    for fold in (0, 1):
        validate(study, model, fold, SPLITS[fold]["val"])
    (model / "plans.json").write_text('{"dataset_name": "Dataset001_X"}')
    (model / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "spleen": 2}}')
    (study.root / "preprocessed" / "Dataset001_X").mkdir(parents=True)
    (study.root / "preprocessed" / "Dataset001_X" / "splits_final.json").write_text(json.dumps(SPLITS))
    monkeypatch.setenv("nnUNet_preprocessed", str(study.root / "preprocessed"))
    study.predictions = model
    return model


def validate(study, model, fold, cases):
    folder = model / f"fold_{fold}" / "validation"
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text("{}")
    (folder.parent / "progress.png").touch()
    for case in cases:
        shutil.copy(study.reference / f"{case}.nii.gz", folder)


@pytest.mark.parametrize(("inside", "cases"), [("", "abc"), ("fold_0", "ab"), ("fold_1/validation", "c")])
def test_the_splits_say_which_cases_to_expect(study, model, inside, cases):
    study.predictions = model / inside
    assert f"{len(cases)} of 4 references" in study.evaluate()
    assert list(study.summary["cases"]) == list(cases)
    assert study.rows[0]["name"] == "liver"


def test_a_fold_with_a_missing_or_foreign_case_is_refused(study, model):
    (model / "fold_0/validation/b.nii.gz").rename(model / "fold_0/validation/d.nii.gz")
    message = study.refusal()
    assert "no prediction for b" in message
    assert "holds d, not among the validation cases of fold 0" in message


def test_unfinished_overlapping_and_invented_folds_are_refused(study, model):
    (model / "fold_2").mkdir()
    assert "fold_2/validation does not exist" in study.refusal()
    validate(study, model, 3, "ad")
    assert "another fold does too: a" in study.refusal("--folds", "0", "3")
    validate(study, model, 9, "d")
    assert "splits_final.json has no fold 9" in study.refusal("--folds", "9")
    assert "has no fold 7" in study.refusal("--folds", "7")
    assert "folds 1, 3: 3 of 4" in study.evaluate("--folds", "1", "3")


def test_fold_all_is_called_a_training_score_and_never_mixed_in(study, model):
    validate(study, model, "all", "abcd")
    assert "3 of 4" in study.evaluate()
    assert "training score" in study.evaluate("--folds", "all")


def test_without_splits_every_reference_is_expected(study, model, monkeypatch):
    monkeypatch.delenv("nnUNet_preprocessed")
    assert "no prediction for d, and no splits_final.json" in study.refusal()
    study.evaluate("--splits", study.root / "preprocessed/Dataset001_X/splits_final.json")
    (study.reference.parent / "splits_final.json").write_text(json.dumps(SPLITS))
    assert "3 of 4" in study.evaluate()


def test_no_case_of_a_plain_folder_is_dropped_silently(study):
    study.add("kept")
    study.add("lost").rename(study.predictions / "stray.nii.gz")
    message = study.refusal()
    assert "no prediction for lost" in message
    assert "holds stray" in message
    assert "typo: not among" in study.refusal("--cases", "kept", "typo")
    assert "chosen cases" in study.evaluate("--cases", "kept")


def test_other_files_are_passed_over_but_a_doubled_case_is_not(study):
    study.add("a")
    for name in ("._a.nii.gz", "a.npz", "a.pkl", "plot.png", "plans.json"):
        (study.predictions / name).touch()
    study.evaluate()
    study.write(study.predictions / "a.nrrd", study.organs(1))
    assert "holds a twice" in study.evaluate(status=1)
