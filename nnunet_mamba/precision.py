"""Which 16-bit type pays on a device."""

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """fp16 on CUDA, as in nnU-Net. bf16 on a CPU with instructions for it: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None
