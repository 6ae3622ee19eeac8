"""The scan on a CPU: share the work among torch's threads, and hand the kernel its memory."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_mamba.ops.layout import LANES, Operands, Sizes
from nnunet_mamba.ops.numba_chunk import workspace_bytes
from nnunet_mamba.ops.numba_kernels import compile_worker
from nnunet_mamba.ops.numba_traffic import JOB
from nnunet_mamba.ops.simd import FLOAT_BYTES, ROW_BYTES

_worker = cache(compile_worker)
_HUGE_BYTES = 2**22


class Split(NamedTuple):
    direction_groups: int
    channel_groups: int
    segments: int


@lru_cache(256)
def plan(sizes: Sizes, threads: int) -> Split:
    """The split whose busiest thread finishes first."""
    totals = sizes.directions, sizes.channels // LANES, sizes.chunks

    def time(split: Split) -> float:
        task = math.prod(-(-total // parts) for total, parts in zip(totals, split, strict=True))
        # Each group of directions has its own output, and each of channels its own coefficients. Weights are measured.
        outputs = 3 * (split.direction_groups - 1) / sizes.directions
        coefficients = 8 * (split.channel_groups - 1) * (sizes.rank + 2 * sizes.state) / sizes.channels
        copies = (outputs + coefficients) / sizes.state
        first_pass = 0.6 * (split.segments > 1)
        return -(-sizes.batch * math.prod(split) // threads) * task * (1 + copies + first_pass)

    splits = [Split(*parts) for parts in product(*(range(1, min(total, threads) + 1) for total in totals))]
    # Segments of different directions cover the same tokens, so they must not share a copy of the output.
    return min((split for split in splits if split.segments == 1 or split.direction_groups == totals[0]), key=time)


@cache
def _openmp_parallel() -> Any:
    """The entry to the OpenMP pool that torch is linked to, if it has this one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _run_on_threads(fields: dict[str, int], threads: int) -> None:
    values = [fields.get(name, 0) for name in JOB.names or ()]
    job = (ctypes.c_int64 * len(values))(*values)
    # torch's own threads spin between operators, so a second pool would compete with them for the cores.
    worker, address = _worker(), ctypes.byref(job)
    if parallel := _openmp_parallel():
        parallel(ctypes.c_void_p(worker.address), address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(worker.ctypes, [address] * threads))


def _empty(*shape: int) -> Tensor:
    """NumPy asks Linux for huge pages, which are much cheaper to touch for the first time."""
    count = math.prod(shape)
    if count * FLOAT_BYTES < _HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + LANES, np.float32)
    start = -memory.ctypes.data % ROW_BYTES // memory.itemsize
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def _copies(count: int, like: Tensor) -> Tensor:
    return _empty(count, *like.shape) if count > 1 else _empty(*like.shape)


def _total(copies: Tensor, like: Tensor) -> Tensor:
    return torch.sum(copies, 0, out=_empty(*like.shape)) if copies.ndim > like.ndim else copies


def _readable(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype == torch.bfloat16 else tensor.float()).contiguous()


def _launch(operands: Operands, sizes: Sizes, split: Split, **tensors: Tensor) -> None:
    threads = min(torch.get_num_threads(), sizes.batch * math.prod(split))
    workspace = workspace_bytes(sizes.state, sizes.rank, -(-sizes.channels // LANES // split.channel_groups))
    tensors |= {
        "u": _readable(operands.u),
        "coefficients": _readable(operands.coefficients),
        "modulation": operands.modulation.contiguous(),
        "parameters": operands.parameters.contiguous(),
        "workspaces": _empty(threads * workspace // FLOAT_BYTES),
    }
    if operands.has_delta:
        tensors["delta"] = operands.delta.float().contiguous()
    fields = sizes._asdict() | split._asdict() | {f"stride_{j}": stride for j, stride in enumerate(operands.strides)}
    fields |= {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor.numel()}
    fields |= {"u_bytes": tensors["u"].itemsize, "coefficient_bytes": tensors["coefficients"].itemsize}
    fields["workspace_bytes"] = workspace
    if split.segments > 1:  # a first pass, without output, finds what each segment hands on to the next
        summaries = _empty(sizes.batch, sizes.directions, split.segments, sizes.channels, sizes.state + 1).zero_()
        fields["summaries"] = summaries.data_ptr()
        _run_on_threads(fields | {"result": 0, "states": 0}, threads)
    _run_on_threads(fields, threads)


def forward(operands: Operands, save: bool) -> tuple[Tensor, Tensor]:
    sizes = operands.sizes
    split = plan(sizes, torch.get_num_threads())
    y, states = _copies(split.direction_groups, operands.u), _empty(*operands.states_shape(save))
    _launch(operands, sizes, split, result=y, states=states)
    return _total(y, operands.u), states


def backward(operands: Operands, states: Tensor, dy: Tensor) -> Operands:
    sizes = operands.sizes
    split = plan(sizes, torch.get_num_threads())
    copies = {
        "result": _copies(split.direction_groups, operands.u),
        "d_delta": _copies(1, operands.delta),
        "d_coefficients": _copies(split.channel_groups, operands.coefficients),
        "d_modulation": _copies(split.direction_groups * split.channel_groups, operands.modulation).zero_(),
        "d_parameters": _copies(sizes.batch * split.segments, operands.parameters),
    }
    _launch(operands, sizes, split, states=states.contiguous(), dy=dy.contiguous(), **copies)
    return Operands(*map(_total, copies.values(), operands))
