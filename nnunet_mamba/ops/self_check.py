"""Compare the Triton kernels with the torch version: `python -m nnunet_mamba.ops.self_check cuda:0`.

This changes torch's global settings, so it is a program of its own.
"""

import os
import sys

import torch
from torch import Tensor

from nnunet_mamba.ops.backends import VARIABLE
from nnunet_mamba.ops.examples import CHECKED_ON_A_CARD, Named, example, largest_error, output_and_gradients
from nnunet_mamba.ops.verdict import AGREES, DISAGREES


def _run(backend: str, deterministic: bool, inputs: Named, dy: Tensor) -> Named:
    os.environ[VARIABLE] = backend
    torch.use_deterministic_algorithms(deterministic)
    return output_and_gradients(inputs, dy)


def check(device: torch.device) -> str:
    torch.set_float32_matmul_precision("highest")  # some CUDA images turn TF32 on, which would blur the reference
    for case in CHECKED_ON_A_CARD:
        inputs, dy = example(*case, device=device)
        expected = _run("torch", False, inputs, dy)
        for deterministic in False, True:
            if not (error := largest_error(_run("triton", deterministic, inputs, dy), expected)) < 1e-4:
                return f"{DISAGREES}, by {error:.1e} on an input of shape {tuple(dy.shape)}"
    return AGREES


if __name__ == "__main__":
    print(check(torch.device(sys.argv[1])))
