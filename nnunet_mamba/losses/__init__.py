"""Losses for labels and regions, with or without an ignore label."""

from nnunet_mamba.losses.deep_supervision import DeepSupervision
from nnunet_mamba.losses.overlap import OVERLAPS, Overlap, overlap_loss
from nnunet_mamba.losses.segmentation import SegmentationLoss

__all__ = ["OVERLAPS", "DeepSupervision", "Overlap", "SegmentationLoss", "overlap_loss"]
