"""One loss over all of a network's outputs."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.losses.segmentation import SegmentationLoss


class DeepSupervision(nn.Module):
    """Weights 1, ½, ¼, …, normalised, finest first: unlike nnU-Net's, none is zero, so every head trains.

    CS-MUNet's foreground logits add `foreground_weight` times their mean loss. Of a list of targets only the finest is
    read, and sampled to each output's grid.
    """

    def __init__(self, loss: SegmentationLoss, foreground_weight: float = 0.3) -> None:
        super().__init__()
        self.loss, self.foreground_weight = loss, foreground_weight

    def forward(
        self, outputs: Tensor | Sequence[Tensor], target: Tensor | Sequence[Tensor], foreground: Sequence[Tensor] = ()
    ) -> Tensor:
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        finest = target if isinstance(target, Tensor) else target[0]
        weights = [0.5**index for index in range(len(outputs))]
        terms = [
            weight / sum(weights) * self.loss(logits, _on_grid(finest, logits))
            for weight, logits in zip(weights, outputs, strict=True)
        ]
        terms += [
            self.foreground_weight / len(foreground) * self.loss.foreground(logits, _on_grid(finest, logits))
            for logits in foreground
        ]
        return sum(terms[1:], terms[0])


def _on_grid(target: Tensor, logits: Tensor) -> Tensor:
    if target.shape[2:] == logits.shape[2:]:
        return target
    return F.interpolate(target.float(), logits.shape[2:], mode="nearest-exact").to(target.dtype)
