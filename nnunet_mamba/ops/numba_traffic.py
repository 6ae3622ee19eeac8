"""How the CPU scan moves a chunk of tokens between the tensors and a thread's workspace."""

from typing import Any

import numpy as np

from nnunet_mamba.ops.layout import CHUNK, LANES, Sizes
from nnunet_mamba.ops.numba_chunk import Workspace, inlined
from nnunet_mamba.ops.simd import (
    FLOAT_BYTES,
    bfloat16_row,
    number,
    prefetch,
    row,
    row_sums,
    store,
    zero_row,
)

_COUNTERS = ["next_worker", "next_task"]
_SPLIT = ["direction_groups", "channel_groups", "segments"]
_FORMAT = ["u_bytes", "coefficient_bytes", "stride_1", "stride_2", "workspace_bytes"]
_INPUTS = ["u", "delta", "coefficients", "modulation", "parameters", "dy"]
_OUTPUTS = ["result", "states", "d_delta", "d_coefficients", "d_modulation", "d_parameters", "summaries", "workspaces"]
# Tensors are given by address, 0 if absent. `result` is y, or the gradient of u.
JOB = np.dtype([(name, np.int64) for name in (*_COUNTERS, *Sizes._fields, *_SPLIT, *_FORMAT, *_INPUTS, *_OUTPUTS)])

CACHE_LINE = 64


@inlined
def locate(job: Any, tokens: Any, sample: int, direction: int, chunk: int) -> Any:
    """Where the chunk's tokens lie in the batch, written over `tokens`."""
    length = job.length
    stride = 1 if direction < 2 else job.stride_1 if direction < 4 else job.stride_2
    column, line = divmod(chunk * CHUNK, length // stride)
    position, count = line * stride + column, min(CHUNK, length - chunk * CHUNK)
    first, sign = ((sample + 1) * length - 1, -1) if direction % 2 else (sample * length, 1)
    for t in range(count):
        tokens[t] = first + sign * position
        position += stride if position + stride < length else stride + 1 - length
    return tokens[:count]


@inlined
def fetch(start: int, stride: int, size: int, tokens: Any) -> None:
    """Ask for `size` bytes of each token ahead of their use: no hardware prefetcher follows a scan down the columns."""
    for offset in range(0, size + CACHE_LINE - 1 if size > CACHE_LINE else 1, CACHE_LINE):
        for token in tokens:
            prefetch(start + min(offset, size - 1) + token * stride)


@inlined
def gather(source: int, stride: int, item_bytes: int, target: int, target_stride: int, tokens: Any) -> None:
    """Copy a row of each token, in float32 or bfloat16. Strides are in bytes."""
    for t in range(len(tokens)):
        address = source + tokens[t] * stride
        store(target + t * target_stride, 0, row(address, 0) if item_bytes == FLOAT_BYTES else bfloat16_row(address))


@inlined
def scatter(source: int, source_stride: int, target: int, stride: int, add: bool, tokens: Any) -> None:
    for t in range(len(tokens)):
        value, address = row(source + t * source_stride, 0), target + tokens[t] * stride
        store(address, 0, value + row(address, 0) if add else value)


@inlined
def gather_records(job: Any, w: Workspace, tokens: Any, direction: int) -> None:
    width, item, modulation = w.width - 2, job.coefficient_bytes, job.modulation
    for i in range(0, width, LANES):
        i = min(i, width - LANES)  # the last row overlaps its neighbour, so as not to overrun
        source, stride = job.coefficients + (direction * width + i) * item, job.directions * width * item
        gather(source, stride, item, w.records + i * FLOAT_BYTES, w.width * FLOAT_BYTES, tokens)
    for t in range(len(tokens)):
        for i in range(2):
            store(w.records, t * w.width + width + i, number(modulation, 2 * tokens[t] + i))


@inlined
def scatter_records(
    job: Any, w: Workspace, tokens: Any, direction: int, d_coefficients: int, d_modulation: int
) -> None:
    for i in range(0, len(tokens) * w.width, LANES):
        store(w.records, i // LANES, row_sums(w.d_records, i))
        for j in range(LANES):
            store(w.d_records, i + j, zero_row())
    width = w.width - 2
    for i in range(0, width, LANES):
        i = min(i, width - LANES)
        target, stride = d_coefficients + (direction * width + i) * FLOAT_BYTES, job.directions * width * FLOAT_BYTES
        scatter(w.records + i * FLOAT_BYTES, w.width * FLOAT_BYTES, target, stride, False, tokens)
    for t in range(len(tokens)):
        for i in range(2):
            at = 2 * tokens[t] + i
            store(d_modulation, at, number(d_modulation, at) + number(w.records, t * w.width + width + i))


@inlined
def copy_rows(source: int, target: int, count: int) -> None:
    for i in range(count):
        store(target, i, row(source, i))


@inlined
def clear_rows(target: int, count: int) -> None:
    for i in range(count):
        store(target, i, zero_row())


@inlined
def transpose(source: int, target: int, lines: int, columns: int) -> None:
    for i in range(lines):
        for j in range(columns):
            store(target, j * lines + i, number(source, i * columns + j))
