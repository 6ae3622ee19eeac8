import pytest
from workspace import CSMUNET, EVIM, edit_json, read_json

from nnunet_mamba.planning.memory import GB, trace_step
from nnunet_mamba.settings import Settings


def pretend_to_be_ct(fingerprint):
    fingerprint |= {"shapes_after_crop": [[150, 512, 512]] * 100, "spacings": [[3.0, 0.8, 0.8]] * 100}


@pytest.mark.parametrize(("name", "budget"), [("EViM", 8), ("CSMUNet", 24)])
def test_a_ct_sized_plan_fills_the_budget(workspace, name, budget):
    edit_json(workspace.preprocessed / "dataset_fingerprint.json", pretend_to_be_ct)
    edit_json(workspace.raw / "dataset.json", lambda dataset: dataset.update(numTraining=100))
    words = "-d", 999, "-pl", f"{name}Planner", "-gpu_memory_target", budget
    workspace.run("nnUNetv2_plan_experiment", *words, CUDA_VISIBLE_DEVICES="").succeeds()
    configurations = read_json(workspace.preprocessed / f"nnUNet{name}Plans.json")["configurations"]
    assert configurations.keys() == {"2d", "3d_lowres", "3d_fullres", "3d_cascade_fullres"}
    for plan in (configurations["2d"], configurations["3d_fullres"]):
        memory = trace_step(Settings.resolve(name.lower(), {}), plan, 1, 4)
        assert 0.6 * budget < memory.peak(plan["batch_size"], plan["patch_size"]) / GB < 0.9 * budget
        assert plan["nnunet_mamba"] == {"memory_gb": budget}
    assert configurations["2d"]["data_identifier"] != "nnUNetPlans_2d"  # that has the phantom's own spacing


@pytest.mark.parametrize(("name", "trainer"), [("EViM", EVIM), ("CSMUNet", CSMUNET)])
def test_our_plans_train_on_the_stock_plans_data(workspace, name, trainer):
    workspace.run("nnUNetv2_plan_experiment", "-d", 999, "-pl", f"{name}Planner").succeeds()
    plans = f"nnUNet{name}Plans"
    workspace.configure(plans=plans, epochs=1, patch_size=None)
    workspace.train("-p", plans, trainer=trainer).succeeds()
    assert len(list(workspace.model(trainer, plans=plans).glob("fold_0/validation/*.nii.gz"))) == 2
    assert [path.name for path in workspace.preprocessed.glob("*Plans_*")] == ["nnUNetPlans_2d"]


def test_a_hopeless_memory_target_is_refused(workspace):
    run = workspace.run("nnUNetv2_plan_experiment", "-d", 999, "-pl", "CSMUNetPlanner", "-gpu_memory_target", 0.5)
    assert "-gpu_memory_target is too small" in run.is_refused()
