"""Dice, Jaccard and Tversky losses (the hybrid paper, Eq. 8 to 10), which differ only in the price of an error."""

from typing import Literal

from torch import Tensor

type Overlap = Literal["dice", "jaccard", "tversky"]

# The weights of false negatives and of false positives.
OVERLAPS: dict[Overlap, tuple[float, float]] = {"dice": (0.5, 0.5), "jaccard": (1.0, 1.0), "tversky": (0.4, 0.6)}
SMOOTHING = 1e-5


def overlap_loss(overlap: Overlap, intersection: Tensor, predicted: Tensor, reference: Tensor) -> Tensor:
    """From each class's sums of t·y, y and t, the mean loss over the classes."""
    missed, invented = OVERLAPS[overlap]
    errors = missed * (reference - intersection) + invented * (predicted - intersection)
    return 1 - ((intersection + SMOOTHING) / (intersection + errors + SMOOTHING)).mean()
