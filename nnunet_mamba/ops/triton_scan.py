"""The scan on a GPU: allocate the kernels' memory, and launch them. Nothing is tuned at run time."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from nnunet_mamba.ops import triton_kernels as kernels
from nnunet_mamba.ops.layout import Operands, Sizes

WARP = 32
TILE = 512  # states in a program: 16 to a thread, which leaves registers for the backward pass's six such tiles


def _ranks(sizes: Sizes) -> int:
    return triton.next_power_of_2(max(sizes.rank, 1))


def _block(sizes: Sizes) -> int:
    """The channels that a program takes. The step's weight needs two tiles, so it may be larger than the states."""
    return max(1, min(math.gcd(sizes.channels, WARP), TILE // sizes.state, 2 * TILE // _ranks(sizes)))


def launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # Triton launches on the current card
        kernel[(programs,)](**arguments)


class _Scan:
    """What the launches of one pass share. Each kernel takes the arguments that it names."""

    def __init__(self, operands: Operands) -> None:
        self.sizes = sizes = operands.sizes
        self.private = torch.are_deterministic_algorithms_enabled()
        self.blocks = sizes.channels // _block(sizes)
        self.parameters = operands.parameters.mT.contiguous()
        self.states_shape = operands.states_shape(save=True)
        u = operands.u.contiguous()
        _, stride_1, stride_2, *_ = *operands.strides, 1, 1
        self.arguments = (
            sizes._asdict()
            | {
                "u": u,
                "delta": operands.delta.contiguous() if operands.has_delta else u,  # never read, but a real address
                "coefficients": operands.coefficients.contiguous(),
                "modulation": operands.modulation.contiguous(),
                "parameters": self.parameters,
                "elapsed": self.empty(*self.states_shape[:-1], sizes.channels),
                "chunks": sizes.chunks,
                "stride_1": stride_1,
                "stride_2": stride_2,
                "private": int(self.private),
                "STATE": sizes.state,
                "RANK": sizes.rank,
                "RANKS": _ranks(sizes),
                "BLOCK": _block(sizes),
                "HAS_DELTA": operands.has_delta,
            }
        )

    def empty(self, *shape: int) -> Tensor:
        return self.parameters.new_empty(shape)

    def accumulator(self, like: Tensor, addends: int) -> Tensor:
        return self.parameters.new_zeros((addends, *like.shape) if self.private else like.shape)

    def total(self, accumulator: Tensor) -> Tensor:
        return accumulator.sum(0) if self.private else accumulator

    def over_chunks(self, kernel: Any, **arguments: Any) -> None:
        self._launch(kernel, self.sizes.chunks * self.blocks, 1, arguments)

    def carry(self, states: Tensor, backwards: bool) -> None:
        block, own = kernels.CARRY_BLOCK.value, {"states": states, "backwards": int(backwards)}
        self._launch(kernels.carry, states.shape[-1] // block, block // WARP, own)

    def _launch(self, kernel: Any, per_sequence: int, warps: int, own: dict[str, Any]) -> None:
        known = self.arguments | own
        arguments = {name: known[name] for name in kernel.arg_names}
        programs = self.sizes.batch * self.sizes.directions * per_sequence
        launch(kernel, programs, self.parameters.device, **arguments, num_warps=warps, enable_fp_fusion=True)


def forward(operands: Operands, save: bool) -> tuple[Tensor, Tensor]:
    scan = _Scan(operands)
    y, states = scan.accumulator(operands.u, scan.sizes.directions), scan.empty(*scan.states_shape)
    scan.over_chunks(kernels.advance, states=states, y=y, OUTPUT=False)
    scan.carry(states, backwards=False)
    scan.over_chunks(kernels.advance, states=states, y=y, OUTPUT=True)
    return scan.total(y), states if save else scan.empty(*operands.states_shape(save))


def backward(operands: Operands, states: Tensor, dy: Tensor) -> Operands:
    scan = _Scan(operands)
    sizes = scan.sizes
    du = scan.accumulator(operands.u, sizes.directions)
    d_delta = scan.empty(*operands.delta.shape)
    sums = {
        "d_coefficients": scan.accumulator(operands.coefficients, scan.blocks),
        "d_modulation": scan.accumulator(operands.modulation, scan.blocks * sizes.directions),
        "d_parameters": scan.accumulator(scan.parameters, sizes.batch * sizes.chunks),
    }
    d_states = scan.empty(*states.shape)
    shared = sums | {
        "states": states.contiguous(),
        "dy": dy.contiguous(),
        "d_states": d_states,
        "p_sums": scan.empty(sizes.directions, *operands.u.shape),
        "tangents": scan.empty(*states.shape),
    }
    scan.over_chunks(kernels.recompute, **shared)
    scan.carry(d_states, backwards=True)
    scan.over_chunks(kernels.retreat, **shared, du=du, d_delta=d_delta if operands.has_delta else du)
    d_coefficients, d_modulation, d_parameters = map(scan.total, sums.values())
    return Operands(scan.total(du), d_delta, d_coefficients, d_modulation, d_parameters.mT.contiguous())
