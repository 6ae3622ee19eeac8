"""Model folders with tiny random networks, scans for them, and stock nnU-Net's prediction as the oracle."""

import json

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage

from nnunet_mamba.settings import FORMAT

LABELS = {"background": 0, "a": 1, "b": 2, "c": 3}
REGIONS = {"labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "tip": 3}, "regions_class_order": [1, 2, 3]}
THREE_D = {"patch_size": [8, 16, 16], "spacing": [2.0, 1.2, 1.2]}


def resampler(kind, name="resample_data_or_seg_to_shape", **options):
    if name == "resample_data_or_seg_to_shape":
        options = {"is_seg": kind == "seg", "order": 1, "order_z": 0, "force_separate_z": None} | options
    return {f"resampling_fn_{kind}": name, f"resampling_fn_{kind}_kwargs": options}


def configuration(channels=1, norm="BatchNorm", **changes):
    dimensions = len(changes.get("patch_size", "2d"))
    architecture = {
        "n_stages": 2,
        "features_per_stage": [8, 8],
        "conv_op": f"torch.nn.Conv{dimensions}d",
        "kernel_sizes": [[3] * dimensions] * 2,
        "strides": [[1] * dimensions, [2] * dimensions],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
        "norm_op": f"torch.nn.{norm}{dimensions}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "data_identifier": "data",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": [24, 32],
        "spacing": [1.2, 1.2],
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        **resampler("data", order=3),
        **resampler("seg"),
        **resampler("probabilities"),
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": architecture,
            "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
        },
    } | changes


def describe(channels=1, plans=None, dataset=None, **changes):
    """The contents of plans.json and dataset.json."""
    plans = {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": [6.0, 1.2, 1.2],
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(channels)},
        "configurations": {"tiny": configuration(channels, **changes)},
    } | (plans or {})
    names = {str(channel): "MRI" for channel in range(channels)}
    return plans, {"channel_names": names, "labels": LABELS, "file_ending": ".nii.gz"} | (dataset or {})


def random_network(plans, dataset, seed=0, name="tiny", trainer="nnUNetTrainer"):
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    torch.manual_seed(seed)
    manager = PlansManager(plans)
    inputs = determine_num_input_channels(manager, name, dataset)
    outputs = manager.get_label_manager(dataset).num_segmentation_heads
    build = recursive_find_trainer_class_by_name(trainer).build_network_architecture
    network = build(manager, manager.get_configuration(name), inputs, outputs, False)
    for _ in range(20):  # running statistics that are worth folding, and that spread the classes
        network(torch.randn(2, inputs, *plans["configurations"][name]["patch_size"]))
    return network.eval()


def write_model(folder, folds=(0,), mirror_axes=(0, 1), trainer="nnUNetTrainer", **description):
    plans, dataset = describe(**description)
    for seed, fold in enumerate(folds):
        (folder / f"fold_{fold}").mkdir(parents=True)
        checkpoint = {
            "network_weights": random_network(plans, dataset, seed, trainer=trainer).state_dict(),
            "logging": {"mean_fg_dice": [np.float64(0.5)], "dice_per_class": [[np.float32(0.5)]]},
            "init_args": {"configuration": "tiny", "device": torch.device("cuda")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror_axes,
        }
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def ours(trainer, **changes):
    """The description of a model with one of this package's networks, at small size."""
    planned = configuration(**changes)["architecture"]
    planned["arch_kwargs"]["strides"] += planned["arch_kwargs"]["strides"][-1:] * 4
    plans = {"nnunet_mamba": {"format": FORMAT, "orientation": "LPS"}}
    return {"trainer": trainer, "plans": plans, "architecture": planned, "nnunet_mamba": {"size": "small"}} | changes


def blobs(shape=(5, 40, 46), spacing=(6.0, 1.0, 1.1), seed=0):
    """A smooth image inside a margin of zeros, for nnU-Net to crop. Shape and spacing are (z, y, x)."""
    array = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5) * 100 + 200
    array[:, :3] = array[:, :, -2:] = 0
    image = sitk.GetImageFromArray(array.astype(np.float32))
    image.SetSpacing(spacing[::-1])
    image.SetOrigin((3, -20, 7))
    return image


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def voxels(source):
    return sitk.GetArrayFromImage(source if isinstance(source, sitk.Image) else sitk.ReadImage(source))


def stock_prediction(folder, files, folds=(0,), previous_stage=None, **options):
    """Labels and probabilities from nnU-Net's own predictor, in this process."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    reader = predictor.plans_manager.image_reader_writer_class()
    data, properties = reader.read_images([str(file) for file in files])
    mask = previous_stage and reader.read_seg(str(previous_stage))[0]
    return predictor.predict_single_npy_array(data, properties, mask, save_or_return_probabilities=True)
