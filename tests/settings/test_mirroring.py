import pytest
from workspace import edit_json

from nnunet_mamba.settings.mirroring import left_right_pairs


@pytest.mark.parametrize(
    "pair",
    [
        ("left kidney", "right kidney"),
        ("Kidney_L", "Kidney_R"),
        ("kidney (left)", "kidney (right)"),
        ("LeftLung", "RightLung"),
        ("head_of_femur_l", "head_of_femur_r"),
        ("LAG", "RAG"),
        ("left lateral ventricle", "right lateral ventricle"),
    ],
)
def test_paired_organs(pair):
    assert left_right_pairs(["background", "liver", *pair]) == [pair]


@pytest.mark.parametrize(
    "labels",
    [["LV", "RV", "MLV"], ["left ventricle", "right ventricle"], ["LA", "RA"], ["left kidney", "liver", "rectum"]],
)
def test_heart_chambers_and_lone_organs_are_no_pairs(labels):
    assert left_right_pairs(labels) == []


@pytest.mark.parametrize(
    ("names", "setting", "axes"),
    [
        (["kidney_l", "kidney_r"], None, None),
        (["kidney_l", "kidney_r"], "always", (0, 1)),
        (["LV", "RV"], None, (0, 1)),
    ],
)
def test_pairs_turn_mirroring_off_unless_a_setting_says_otherwise(workspace, names, setting, axes):
    labels = {name: index for index, name in enumerate(["background", *names, "other"])}
    edit_json(workspace.preprocessed / "dataset.json", lambda dataset: dataset.update(labels=labels))
    workspace.configure(mirroring=setting, epochs=1)
    assert ("Mirroring is off" in workspace.train().succeeds()) == (axes is None)
    assert workspace.checkpoint()["inference_allowed_mirroring_axes"] == axes
    assert ("MirrorTransform" in (workspace.model() / "fold_0" / "debug.json").read_text()) == (axes is not None)
