import numpy as np
import pytest
from medpy.metric import binary


def test_transunet_ignores_spacing_and_rewards_mistakes(study):
    reference, prediction = study.organs(1, 2), study.organs(1, 3, shift=3)
    study.add("a", reference, prediction)
    study.describe({"found": 1, "missed": 2, "invented": 3, "absent": 4})
    printed = study.evaluate("--protocol", "transunet")
    dice, hd95 = binary.dc(prediction == 1, reference == 1), binary.hd95(prediction == 1, reference == 1)
    assert [(float(row["dice"]), float(row["hd95"])) for row in study.rows] == [(dice, hd95), (0, 0), (1, 0), (0, 0)]
    summary = study.summary
    assert (summary["protocol"], summary["units"]["distance"]) == ("transunet", "voxels")
    assert summary["mean"]["dice"]["mean"] == pytest.approx((dice + 1) / 4)
    assert summary["default"]["mean"]["dice"]["mean"] == pytest.approx(dice / 3)
    assert "transunet protocol" in printed
    assert "Default Dice" in printed
    mean_row = next(line for line in printed.splitlines() if line.startswith("Mean")).split()
    assert {f"{100 * (dice + 1) / 4:.2f}", f"{100 * dice / 3:.2f}"} <= set(mean_row)


def test_slice_wise_counts_empty_slices_as_perfect_and_pools_all_slices(study):
    pairs = {
        "short": (study.organs(1, 2), np.roll(study.organs(1, shift=2), 1, axis=0)),
        "long": (np.vstack([study.organs(1), study.organs()]), np.vstack([study.organs(), study.organs()])),
    }
    for case, pair in pairs.items():
        study.add(case, *pair)
    study.describe({"one": 1, "two": 2, "both": [1, 2]})
    assert "slice-wise protocol" in study.evaluate("--protocol", "slice-wise")
    for key, labels in {"1": 1, "2": 2, "1+2": [1, 2]}.items():
        slices = [np.isin(each, labels) for pair in pairs.values() for each in zip(*pair, strict=True)]
        for metric, oracle in {"dice": binary.dc, "iou": binary.jc}.items():
            expected = np.mean([oracle(*each) if each.any() else 1 for each in slices])
            assert study.summary["labels"][key][metric]["mean"] == pytest.approx(expected)
    assert study.summary["default"]["labels"]["2"]["dice"]["mean"] == 0


@pytest.mark.parametrize(("protocol", "dice"), [("default", ""), ("transunet", "0.0"), ("slice-wise", "1.0")])
def test_without_dataset_json_an_organ_of_other_cases_is_absent(study, protocol, dice):
    study.add("a")
    study.add("empty", study.organs(), study.organs())
    study.evaluate("--protocol", protocol)
    assert [row["dice"] for row in study.rows if row["case"] == "empty"] == [dice, dice]
