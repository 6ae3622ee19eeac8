import json

import numpy as np
import pytest
from scipy import stats

from nnunet_mamba.evaluation import compare, evaluate

CASES = [f"scan{number:02d}" for number in range(12)]


def method(study, name, shifts, organs=(1, 2), cases=CASES, **options):
    """A result in which case i has Dice 1 - shifts[i] / 8. Consecutive pairs of cases are one patient's."""
    study.predictions = study.root / name
    for case, shift in zip(cases, np.resize(shifts, len(cases)), strict=True):
        study.add(case, prediction=study.organs(*organs, shift=shift))
    options.setdefault("patients", {case: str(number // 2) for number, case in enumerate(CASES)})
    return evaluate(study.reference, study.predictions, cases=cases, **options).folder


def test_differences_are_paired_by_patient_and_corrected(study):
    shifts = np.array([1, 2, 2, 2, 3, 2, 3, 3, 3, 4, 4, 4])
    folders = method(study, "old", shifts), method(study, "new", 1), method(study, "same", shifts)
    output = json.loads(study.run("compare", *folders, "--format", "json"))
    gains = (shifts - 1).reshape(6, 2).mean(axis=1) / 8
    first, *_, last = output["differences"]
    assert (output["baseline"], first["method"], first["metric"], first["label"]) == ("old", "new", "dice", None)
    expected = gains.mean(), *stats.ttest_1samp(gains, 0).confidence_interval()
    assert (first["mean"], first["low"], first["high"]) == pytest.approx(expected)
    assert (first["patients"], first["p"], first["corrected_p"]) == (6, 2 / 2**6, 8 * 2 / 2**6)
    assert (last["method"], last["mean"], last["p"]) == ("same", 0, 1)
    assert compare(folders, patients={case: case for case in CASES}).differences[0].patients == 12


def test_an_invented_organ_counts_against_its_method(study):
    folders = method(study, "right", 0), method(study, "inventive", 0, organs=(1, 2, 3))
    differences = {each.column.heading: each.estimate.mean for each in compare(folders).differences}
    assert differences["label 3"] == -1
    assert differences["Dice %"] == pytest.approx(-1 / 3)
    assert differences["HD95 mm"] > 9


def test_runs_that_share_a_name_are_averaged(study):
    folders = [method(study, f"run{shift}", shift) for shift in (4, 2, 1, 0)]
    comparison = compare(folders, names=["control", "control", "mamba", "mamba"])
    assert [means[0] for means in comparison.means.values()] == [1 - 3 / 8, 1 - 0.5 / 8]
    assert comparison.differences[0].estimate.mean == 2.5 / 8


def test_tables_rank_methods_and_keep_names_as_text(study):
    folders = [method(study, f"run{shift}", shift) for shift in (2, 0, 1)]
    arguments = "compare", *folders, "--names", r"[red]a_b\input{x}", "<b>|&", "50%\n\x1b"
    terminal = study.run(*arguments)
    assert r"[red]a_b\input{x}" in terminal
    assert "\x1b" not in terminal
    markdown = study.run(*arguments, "--format", "markdown")
    assert "| Method | Dice % | HD95 mm | label 1 | label 2 |" in markdown
    assert r"| \<b\>\|\& | **100.00** | **0.00** | **100.00** | **100.00** |" in markdown
    assert "<u>87.50</u>" in markdown
    latex = study.run(*arguments, "--format", "latex")
    assert r"{[}red{]}a\_b\textbackslash{}input\{x\} & 75.00 & 1.60 & 75.00 & 75.00 \\" in latex
    assert r"50\%   & \underline{87.50}" in latex
    assert r"\input" not in latex


def test_a_narrow_terminal_loses_no_figure(study, monkeypatch):
    folders = method(study, "old", 2), method(study, "new", 1)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "26")
    printed = study.run("compare", *folders)
    assert (printed.count("75.00"), printed.count("87.50")) == (3, 3)
    assert max(line.count("─") for line in printed.splitlines()) <= 26


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cases": CASES[1:]}, "different cases (only one has scan00)"),
        ({"protocol": "transunet"}, "different protocols"),
        ({"labels": [1]}, "different labels"),
        ({"tolerance": 1}, "different NSD tolerances"),
        ({"patients": None}, "different patients"),
    ],
)
def test_unlike_results_are_refused(study, options, cause):
    folders = method(study, "old", 2), method(study, "new", 1, **options)
    assert cause in study.run("compare", *folders, "--metric", "nsd", status=1)


def test_other_references_and_foreign_folders_are_refused(study):
    old = method(study, "old", 2)
    study.write(study.reference / "scan03.nii.gz", study.organs(1))
    evaluate(study.reference, study.predictions, study.output, patients=dict.fromkeys(CASES, "x"))
    mapping = study.root / "patients.json"
    mapping.write_text(json.dumps(dict.fromkeys(CASES, 1)))
    assert "references (label 2 in scan03)" in study.run("compare", old, study.output, "--patients", mapping, status=1)
    assert "not a result" in study.run("compare", old, study.predictions, status=1)
    assert "two methods" in study.run("compare", old, status=1)


def test_a_note_names_its_method_unless_all_share_it(study):
    study.add("a")
    results = [
        evaluate(study.reference, study.predictions, study.root / name, cases=["a"], ignore_headers=name == "lax")
        for name in ("strict", "lax")
    ]
    assert compare(results).notes[2:] == [
        "Only the chosen cases are scored: a.",
        "lax: The predictions' headers were not checked.",
    ]
