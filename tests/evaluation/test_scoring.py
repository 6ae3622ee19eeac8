import json
import subprocess
import sys

import numpy as np
import pytest

from nnunet_mamba.evaluation import Result, evaluate, score_masks


def test_the_command_writes_its_files_and_never_imports_torch(study):
    study.add("a.1")
    command = [sys.executable, "-X", "importtime", "-m", "nnunet_mamba", "evaluate", study.reference, study.predictions]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr.split()
    assert "75.00" in done.stdout
    lines = (study.predictions / "evaluation" / "cases.csv").read_text().splitlines()
    assert lines[0] == "case,label,name,dice,iou,hd95,assd,nsd"
    assert lines[1].startswith("a.1,1,label 1,0.75,0.6,1.6")


def test_means_count_misses_and_inventions_and_leave_out_the_absent(study):
    study.add("found", study.organs(1, 2), study.organs(1, 2))
    study.add("missed", study.organs(1, 2), study.organs(1))
    study.add("invented", study.organs(1), study.organs(1, 2))
    study.add("absent", study.organs(1), study.organs(1))
    study.describe({"liver": 1, "gallbladder": 2, "never": 3})
    result = evaluate(study.reference.parent, study.predictions, study.output)
    summary = study.summary
    gallbladder = summary["labels"]["2"]
    assert [gallbladder[key] for key in ("name", "scored", "missed", "invented")] == ["gallbladder", 3, 1, 1]
    assert gallbladder["hd95"]["mean"] == pytest.approx(2 / 3 * np.hypot(18, np.hypot(16, 16)))
    assert summary["labels"]["3"]["dice"]["mean"] is None
    assert result.mean_dice == summary["mean"]["dice"]["mean"] == pytest.approx((1 + 1 / 3) / 2)
    assert summary["units"]["distance"] == "mm"
    assert "diagonal" in summary["empty_masks"]
    assert result.report.is_file()
    assert Result.load(study.output).table() == result.table()


def test_regions_and_the_ignore_label(study):
    reference, prediction = study.organs(1, 2), study.organs(1, 2, shift=2)
    expected = score_masks(reference[:3] > 0, prediction[:3] > 0, study.spacing)[1]
    reference[3:], prediction[3:] = 3, 1
    study.add("a", reference, prediction)
    study.describe({"whole": [1, 2], "core": [2], "ignore": 3}, regions_class_order=[1, 2])
    study.evaluate()
    assert [(row["label"], row["name"]) for row in study.rows] == [("1+2", "whole"), ("2", "core")]
    assert [float(study.rows[0][metric]) for metric in ("dice", "iou", "hd95", "assd", "nsd")] == pytest.approx(
        expected[:5]
    )


def test_dataset_json_beside_the_predictions_given_or_in_the_old_form(study):
    study.add("a")
    (study.predictions / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "x", "2": "y"}}))
    study.evaluate()
    assert [row["name"] for row in study.rows] == ["x", "y"]
    (study.root / "own.json").write_text(json.dumps({"labels": {"background": "0", "v": "2", "w": "1"}}), "utf-8-sig")
    study.evaluate("--dataset-json", study.root / "own.json")
    assert [row["name"] for row in study.rows] == ["v", "w"]


def test_an_undeclared_label_is_refused_unless_the_labels_are_chosen(study):
    study.add("odd", prediction=study.organs(1, 2, 4))
    study.describe({"liver": 1, "spleen": 2})
    assert "Case odd: The prediction holds label 4" in study.refusal()
    study.evaluate("--labels", "2", "1+2")
    assert [(row["label"], row["name"]) for row in study.rows] == [("2", "spleen"), ("1+2", "label 1+2")]


@pytest.mark.parametrize(
    "content", ["[]", "{}", "{", '{"labels": {"liver": "big"}}', '{"labels": {"a": 1}, "patients": 3}']
)
def test_a_bad_dataset_json_is_named(study, content):
    study.add("a")
    (study.reference.parent / "dataset.json").write_text(content)
    assert "dataset.json" in study.refusal()


def test_masks_of_only_background_are_refused(study):
    study.add("a", study.organs(), study.organs())
    assert "nothing but background" in study.refusal()


def test_only_an_earlier_evaluation_is_replaced(study):
    study.add("a")
    study.evaluate()
    study.evaluate("--tolerance", "0.5")
    assert study.summary["nsd_tolerance"] == 0.5
    (study.output / "summary.json").write_text('{"foreground_mean": {}}')
    assert "summary.json exists" in study.evaluate(status=1)
    assert study.summary == {"foreground_mean": {}}


def test_names_are_not_formulas_in_the_csv(study):
    study.add("=1+1")
    study.describe({'@SUM(A1),"x"': 1, "lóbulo": 2})
    study.evaluate()
    assert [(row["case"], row["name"]) for row in study.rows] == [("'=1+1", '\'@SUM(A1),"x"'), ("'=1+1", "lóbulo")]
    assert list(Result.load(study.output).scores) == ["=1+1"]


def test_patients_are_given_recorded_or_in_the_name(study):
    def patients():
        return [case["patient"] for case in study.summary["cases"].values()]

    cases = ["a", "b", "patient001_frame01", "patient001_frame12"]
    for case in cases:
        study.add(case)
    assert "4 cases of 3 patients" in study.evaluate()
    study.describe({"x": 1, "y": 2}, patients={"a": "p", "b": "p"})
    study.evaluate()
    assert patients() == ["p", "p", "patient001", "patient001"]
    mapping = study.root / "patients.csv"
    table = (
        "Each case and patient\r\n\r\nCase, Patient\r\n" + "".join(f"{case}, 007\r\n" for case in cases) + ",\r\n\r\n"
    )
    for delimiter in ",;\t":
        mapping.write_text(table.replace(",", delimiter), "utf-8-sig")
        study.evaluate("--patients", mapping)
        assert patients() == ["007"] * 4
    for content, cause in {
        "case,patient\na,1": "no patient for b",
        "scan,patient\na,1": "with the columns",
        "": "with the columns",
        "case,patient\na,1\na,2": "two",
    }.items():
        mapping.write_text(content)
        assert cause in study.evaluate("--patients", mapping, status=1)
