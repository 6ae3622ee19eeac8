"""Cross-entropy weighted with an overlap loss (the hybrid paper, Eq. 6, 7 and 11)."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.float32 import full_precision, widen
from nnunet_mamba.losses.overlap import Overlap, overlap_loss


def boundaries(target: Tensor, counted: Tensor) -> Tensor:
    """The voxels with a counted face neighbour of another label, as a mask (batch, 1, *grid)."""
    found = torch.zeros_like(counted)
    for axis in range(2, target.ndim):
        pairs = target.shape[axis] - 1
        differ = (target.narrow(axis, 0, pairs) != target.narrow(axis, 1, pairs)).any(dim=1, keepdim=True)
        differ &= counted.narrow(axis, 0, pairs) & counted.narrow(axis, 1, pairs)
        for side in (0, 1):
            found.narrow(axis, side, pairs).logical_or_(differ)
    return found


class SegmentationLoss(nn.Module):
    """(1 − w)·cross-entropy + w·overlap, over the whole batch and all classes, in float32.

    Targets are nnU-Net's: labels (batch, 1, *grid), or with `regions` a mask for each output, and one more for ignored
    voxels if there is an `ignore_label`. With `distributed`, the batch is that of all ranks together.
    """

    def __init__(
        self,
        overlap: Overlap = "jaccard",
        overlap_weight: float = 0.6,
        *,
        regions: bool = False,
        ignore_label: int | None = None,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        self.overlap, self.overlap_weight = overlap, overlap_weight
        self.regions, self.ignore_label, self.distributed = regions, ignore_label, distributed

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        with full_precision(logits):
            logits = widen(logits.contiguous()).flatten(2)
            target, counted = self._split(target.flatten(2))
            if self.regions:
                truth, probabilities = target.to(logits.dtype), logits.sigmoid()
                surprise = F.binary_cross_entropy_with_logits(logits, truth, reduction="none") / logits.shape[1]
            else:
                truth = (target == torch.arange(logits.shape[1], device=logits.device)[:, None]).to(logits.dtype)
                log_probabilities = logits.log_softmax(dim=1)
                probabilities, surprise = log_probabilities.exp(), -truth * log_probabilities
            if self.ignore_label is not None:
                truth, probabilities, surprise = truth * counted, probabilities * counted, surprise * counted
            terms = (truth * probabilities, probabilities, truth, surprise, counted)
            sums = torch.stack([term.sum((0, 2), dtype=logits.dtype).expand(logits.shape[1]) for term in terms])
            intersection, predicted, reference, surprise, voxels = self._over_ranks(sums)
            overlap = overlap_loss(self.overlap, intersection, predicted, reference)
            return (surprise.sum() / voxels[0].clamp(min=1)).lerp(overlap, self.overlap_weight)

    def foreground(self, logits: Tensor, target: Tensor) -> Tensor:
        """Binary cross-entropy of the first channel against "any organ", plus that of a second against the boundaries.

        In the second, boundaries, organs' interiors and background count a third each, however few their voxels.
        """
        target, counted = self._split(target)
        logits, organ = widen(logits), (target > 0).any(dim=1, keepdim=True)
        loss = self._mean_surprise(logits[:, :1], organ, counted)
        if logits.shape[1] == 1:
            return loss
        edge = boundaries(target, counted)
        parts = torch.cat([edge, organ & ~edge, ~organ & ~edge], dim=1) & counted
        return loss + self._mean_surprise(logits[:, 1:], edge, parts)

    def _mean_surprise(self, logits: Tensor, truth: Tensor, masks: Tensor) -> Tensor:
        """The mean binary cross-entropy under each channel of `masks`, averaged."""
        surprise = F.binary_cross_entropy_with_logits(logits, truth.to(logits.dtype), reduction="none")
        sums = [term.flatten(2).sum((0, 2), dtype=logits.dtype) for term in (surprise * masks, masks)]
        surprise, voxels = self._over_ranks(torch.stack(sums))
        return (surprise / voxels.clamp(min=1)).mean()

    def _split(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The target without its ignore channel, and the mask of the voxels that count."""
        if self.ignore_label is None:
            return target, torch.ones_like(target[:, :1], dtype=torch.bool)
        if self.regions:
            return target[:, :-1], target[:, -1:] == 0
        return target, target != self.ignore_label

    def _over_ranks(self, sums: Tensor) -> Tensor:
        if not self.distributed:
            return sums
        total = sums.detach().clone()
        dist.all_reduce(total)
        # The value is the total. The gradient is this rank's, enlarged because DDP averages where a sum is due.
        return total + dist.get_world_size() * (sums - sums.detach())
