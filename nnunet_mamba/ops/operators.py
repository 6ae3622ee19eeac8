"""The scan as a pair of custom operators: torch.compile and fake tensors see shapes, and never load a kernel."""

from typing import Any

import torch
from torch import Tensor

from nnunet_mamba.ops.backends import load_backend, scan_backend
from nnunet_mamba.ops.layout import Operands


def _float32(like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    return like.new_empty(like.shape if shape is None else shape, dtype=torch.float32)


@torch.library.custom_op("nnunet_mamba::scan", mutates_args=())
def scan(
    u: Tensor, delta: Tensor, coefficients: Tensor, modulation: Tensor, parameters: Tensor, save: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the states from which the backward pass restarts (none unless `save`)."""
    operands = Operands(u, delta, coefficients, modulation, parameters)
    if u.numel() == 0:
        return _scan_shapes(*operands, save)
    return load_backend(scan_backend(u.device)).forward(operands, save)


@torch.library.custom_op("nnunet_mamba::scan_backward", mutates_args=())
def scan_backward(
    u: Tensor, delta: Tensor, coefficients: Tensor, modulation: Tensor, parameters: Tensor, states: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The operands' gradients in float32. Autograd casts each to its operand's type."""
    operands = Operands(u, delta, coefficients, modulation, parameters)
    if u.numel() == 0:
        return Operands(*(_float32(operand).zero_() for operand in operands))[:]
    return load_backend(scan_backend(u.device)).backward(operands, states, dy)[:]


def _scan_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, save = Operands(*arguments[:-1]), arguments[-1]
    return _float32(operands.u), _float32(operands.u, operands.states_shape(save))


def _keep_for_backward(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return (None,) * 6 if dy is None else (*scan_backward(*ctx.saved_tensors, dy), None)


scan.register_fake(_scan_shapes)
scan_backward.register_fake(lambda *arguments: tuple(_float32(operand) for operand in arguments[:-2]))
scan.register_autograd(_differentiate, setup_context=_keep_for_backward)
