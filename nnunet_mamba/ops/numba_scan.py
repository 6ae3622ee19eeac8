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
from nnunet_mamba.ops.numba_kernels import JOB, compile_worker, workspace_rows
from nnunet_mamba.ops.simd import ROW_BYTES, ROWS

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
        copies = (split.direction_groups - 1) / totals[0] + (split.channel_groups - 1) / totals[1]
        first_pass = 0.6 * (split.segments > 1)
        return -(-sizes.batch * math.prod(split) // threads) * task * (1 + 0.2 * copies + first_pass)

    splits = [Split(*parts) for parts in product(*(range(1, min(total, threads) + 1) for total in totals))]
    # Segments of different directions cover the same tokens, so they must not share a copy of the output.
    return min((split for split in splits if split.segments == 1 or split.direction_groups == totals[0]), key=time)


@cache
def _openmp_parallel() -> Any:
    """The entry to the OpenMP pool that torch is linked to, if it has this one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _run_on_threads(job: np.ndarray, threads: int) -> None:
    # torch's own threads spin between operators, so a second pool would compete with them for the cores.
    worker, address = _worker(), ctypes.c_void_p(job.ctypes.data)
    if parallel := _openmp_parallel():
        parallel(ctypes.c_void_p(worker.address), address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(worker.ctypes, [address] * threads))


def _empty(*shape: int) -> Tensor:
    """NumPy asks Linux for huge pages, which are much cheaper to touch for the first time."""
    count = math.prod(shape)
    if count * 4 < _HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + LANES, np.float32)
    start = -memory.ctypes.data % ROW_BYTES // memory.itemsize
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def _copies(count: int, like: Tensor) -> Tensor:
    return _empty(count, *like.shape) if count > 1 else _empty(*like.shape)


def _total(copies: Tensor, like: Tensor) -> Tensor:
    return copies.sum(0) if copies.ndim > like.ndim else copies


def _readable(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype == torch.bfloat16 else tensor.float()).contiguous()


def _parameter_rows(sizes: Sizes) -> int:
    return sizes.state + 2 + sizes.rank + -sizes.rank % ROWS


def _launch(operands: Operands, split: Split, threads: int, **tensors: Tensor) -> None:
    sizes = operands.sizes
    blocks, threads = sizes.channels // LANES, min(threads, sizes.batch * math.prod(split))
    columns = operands.parameters.reshape(sizes.directions, blocks, LANES, -1).mT
    parameters = columns.new_zeros(sizes.directions, blocks, _parameter_rows(sizes), LANES)
    parameters[:, :, : columns.shape[2]] = columns
    tensors |= {
        "u": _readable(operands.u),
        "delta": operands.delta.float().contiguous(),
        "coefficients": _readable(operands.coefficients),
        "modulation": operands.modulation.contiguous(),
        "parameters": parameters,
        "workspaces": parameters.new_zeros(threads, workspace_rows(sizes), LANES),
    }
    fields = sizes._asdict() | split._asdict() | {f"stride_{j}": stride for j, stride in enumerate(operands.strides)}
    fields |= {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor.numel()}
    fields |= {
        "u_bytes": tensors["u"].itemsize,
        "coefficient_bytes": tensors["coefficients"].itemsize,
        "parameter_rows": _parameter_rows(sizes),
        "workspace_bytes": workspace_rows(sizes) * ROW_BYTES,
    }
    passes = [fields]
    if split.segments > 1:  # a first pass, without output, finds what each segment hands on to the next
        summaries = parameters.new_zeros(sizes.batch, sizes.directions, split.segments, sizes.channels, sizes.state + 1)
        fields["summaries"] = summaries.data_ptr()
        passes.insert(0, fields | {"result": 0, "states": 0})
    for values in passes:
        _run_on_threads(np.array([values.get(name, 0) for name in JOB.names or ()], np.int64), threads)


def forward(operands: Operands, save: bool) -> tuple[Tensor, Tensor]:
    threads = torch.get_num_threads()
    split = plan(operands.sizes, threads)
    y, states = _copies(split.direction_groups, operands.u), _empty(*operands.states_shape(save))
    _launch(operands, split, threads, result=y, states=states)
    return _total(y, operands.u), states


def backward(operands: Operands, states: Tensor, dy: Tensor) -> Operands:
    sizes, threads = operands.sizes, torch.get_num_threads()
    split = plan(sizes, threads)
    blocked = sizes.directions, sizes.channels // LANES, _parameter_rows(sizes), LANES
    copies = {
        "result": _copies(split.direction_groups, operands.u),
        "d_delta": _empty(*operands.delta.shape),
        "d_coefficients": _copies(split.channel_groups, operands.coefficients),
        "d_modulation": _copies(split.channel_groups * sizes.directions, operands.modulation),
        "d_parameters": states.new_zeros(sizes.batch * split.segments, *blocked),
    }
    _launch(operands, split, threads, states=states.contiguous(), dy=dy.contiguous(), **copies)
    d_parameters = copies.pop("d_parameters").sum(0).mT[..., : operands.parameters.shape[-1]]
    return Operands(*map(_total, copies.values(), operands), d_parameters.contiguous().flatten(1, 2))
