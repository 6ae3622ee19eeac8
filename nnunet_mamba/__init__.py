"""Mamba networks for medical image segmentation, as a plugin for stock nnU-Net v2."""
