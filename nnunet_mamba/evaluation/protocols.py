"""The default scoring rules, and two published conventions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnunet_mamba.evaluation.metrics import METRICS, Label, Score, overlap, score_masks
from nnunet_mamba.evaluation.surfaces import crop_together

type Scores = dict[Label, Score]


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str
    empty_masks: str
    metrics: tuple[str, ...]
    absent: Score  # of an organ that neither mask has
    rescore: Callable[[np.ndarray, np.ndarray, Scores], Scores]  # from the reference, prediction and default scores
    uses_spacing: bool = True
    weighs_by_slices: bool = False


def _transunet(reference: np.ndarray, prediction: np.ndarray, default: Scores) -> Scores:
    scores = {}
    for label, score in score_masks(reference, prediction, (1,) * reference.ndim, default, threads=1).items():
        expected, predicted = score.reference_voxels, score.predicted_voxels
        dice, hd95 = (score.dice, score.hd95) if expected and predicted else (float(predicted > 0), 0.0)
        scores[label] = Score(dice=dice, hd95=hd95, reference_voxels=expected, predicted_voxels=predicted)
    return scores


def _slice_wise(reference: np.ndarray, prediction: np.ndarray, default: Scores) -> Scores:
    stacks = crop_together(as_slices(reference), as_slices(prediction))
    scores = {}
    for label, score in default.items():
        shortfall = np.zeros(2)  # from a perfect score, which is what every empty slice gets
        for slices in zip(*stacks, strict=True):
            first, second = (np.isin(each, label, kind="sort") for each in slices)
            counts = [int(np.count_nonzero(mask)) for mask in (first, second, first & second)]
            if any(counts):
                shortfall += np.subtract(1, overlap(*counts))
        dice, iou = (1 - shortfall / len(as_slices(reference))).tolist()
        scores[label] = Score(
            dice, iou, reference_voxels=score.reference_voxels, predicted_voxels=score.predicted_voxels
        )
    return scores


def as_slices(array: np.ndarray) -> np.ndarray:
    """A volume as it is, and a 2D image as a volume of one slice."""
    return array.reshape(-1, *array.shape[-2:])


DEFAULT = Protocol(
    "default",
    "Each organ is scored over the whole image, with its spacing.",
    "A missed or invented organ scores 0, with the image's diagonal as its distance. "
    "An organ absent from both masks is left out of the means.",
    tuple(METRICS),
    Score(),
    lambda reference, prediction, default: default,
)
TRANSUNET = Protocol(
    "transunet",
    "TransUNet's script: each organ is scored over the whole image, without its spacing.",
    "An invented organ gets Dice 1; one that is missed, or absent from both masks, gets Dice 0. All three get HD95 0.",
    ("dice", "hd95"),
    Score(dice=0.0, hd95=0.0),
    _transunet,
    uses_spacing=False,
)
SLICE_WISE = Protocol(
    "slice-wise",
    "Each organ is scored in every slice, and averaged over the slices of all cases.",
    "A slice in which neither mask has the organ scores 1; one in which only one has it scores 0.",
    ("dice", "iou"),
    Score(dice=1.0, iou=1.0),
    _slice_wise,
    weighs_by_slices=True,
)
PROTOCOLS = {protocol.name: protocol for protocol in (DEFAULT, TRANSUNET, SLICE_WISE)}
