"""Regions that 16 bits cannot hold. They live in the network, because nnU-Net's predictor applies its own autocast."""

import torch
from torch import Tensor, nn

from nnunet_mamba.layers.cpu_kernels import channels_last


def full_precision(x: Tensor) -> torch.autocast:
    """Casting is not enough: under autocast, a product of two float32 tensors comes back in 16 bits."""
    return torch.autocast(x.device.type, enabled=False)


def widen(x: Tensor) -> Tensor:
    """To float32; float64 stays as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Stem(nn.Sequential):
    """The layers that see raw intensities, which may be beyond fp16's range until they are normalised."""

    def forward(self, image: Tensor) -> Tensor:
        device = image.device.type
        # Unlike contiguous(), this gives even a single channel the strides by which a convolution chooses its layout.
        image = image.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16):
            return channels_last(super().forward(image))
        with full_precision(image):
            return channels_last(super().forward(image.float()).half())
