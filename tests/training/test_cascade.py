import shutil

import SimpleITK as sitk
from workspace import CSMUNET, EVIM, edit_json


def add_cascade(plans):
    configurations = plans["configurations"]
    full = configurations["3d_fullres"]
    coarse = {"spacing": [8, 2, 2], "data_identifier": "coarse", "next_stage": "cascade"}
    configurations["3d_lowres"] = full | coarse
    configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "lowres"}


def test_both_networks_train_and_predict_as_a_3d_cascade(workspace):
    edit_json(workspace.preprocessed / "nnUNetPlans.json", add_cascade)
    workspace.configure("lowres", "3d_lowres", epochs=1, iterations_per_epoch=8, patch_size=[4, 40, 48])
    workspace.configure("cascade", "3d_cascade_fullres", epochs=1, iterations_per_epoch=8, patch_size=[4, 40, 48])
    workspace.run("nnUNetv2_preprocess", "-d", 999, "-c", "3d_lowres", "3d_fullres", "-np", 1).succeeds()
    images = workspace.root / "images"
    images.mkdir()
    shutil.copy(workspace.raw / "imagesTr" / "phantom_000_0000.nii.gz", images)

    for trainer in (EVIM, CSMUNET):
        earlier = []
        for stage in ("lowres", "cascade"):
            workspace.train(trainer=trainer, configuration=stage, fold="all").succeeds()
            output = workspace.root / f"{trainer}_{stage}"
            model = "-d", 999, "-c", stage, "-f", "all", "-tr", trainer, "-device", "cpu", "-npp", 0, "-nps", 0
            workspace.run("nnUNetv2_predict", "-i", images, "-o", output, *model, *earlier).succeeds()
            earlier = ["-prev_stage_predictions", output]
            validation = workspace.model(trainer, stage) / "fold_all" / "validation"
            stock, ours = (sitk.ReadImage(folder / "phantom_000.nii.gz") for folder in (output, validation))
            assert stock.GetSize() == (48, 40, 4)
            assert (sitk.GetArrayFromImage(stock) == sitk.GetArrayFromImage(ours)).mean() > 0.98
        stem = workspace.checkpoint(fold="all", trainer=trainer, configuration="cascade")["network_weights"]
        assert next(iter(stem.values())).shape[1] == 4  # the image, and the first stage's three labels
