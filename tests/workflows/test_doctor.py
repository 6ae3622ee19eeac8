import shutil


def test_a_sound_installation(workspace):
    output = workspace.run("nnunet-mamba", "doctor", CUDA_VISIBLE_DEVICES="").succeeds()
    assert all(text in output for text in ("through the discovery hook", "numba", "-device cpu", "will be created"))


def test_each_fault_comes_with_its_remedy(workspace):
    shutil.rmtree(workspace.preprocessed)
    faults = {"nnUNet_results": None, "NNUNET_MAMBA_SCAN": "fortran"}
    run = workspace.run("nnunet-mamba", "doctor", **faults)
    assert run.status == 1
    remedies = "export nnUNet_results=", "Unset it", "nnUNetv2_plan_and_preprocess -d 999"
    assert all(remedy in run.output for remedy in remedies), run.output
