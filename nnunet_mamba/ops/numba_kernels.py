"""The CPU scan's tasks: each moves chunks of tokens between the tensors and its thread's workspace.

A task is one sample, a group of directions, a group of channel blocks and a segment of the length. Tasks never write
to the same place: where several contribute to a sum, each has its own copy of it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from nnunet_mamba.ops import numba_chunk as arithmetic
from nnunet_mamba.ops.layout import CHUNK, LANES, Sizes
from nnunet_mamba.ops.numba_chunk import Workspace, inlined
from nnunet_mamba.ops.simd import (
    FLOAT_BYTES,
    ROW_BYTES,
    ROWS,
    bfloat16_row,
    number,
    prefetch,
    row,
    row_sums,
    store,
    take_ticket,
    tile,
    zero_row,
)

_COUNTERS = ["next_worker", "next_task"]
_SPLIT = ["direction_groups", "channel_groups", "segments"]
_FORMAT = ["u_bytes", "coefficient_bytes", "parameter_rows", "workspace_bytes", "stride_1", "stride_2"]
_INPUTS = ["u", "delta", "coefficients", "modulation", "parameters", "dy"]
_OUTPUTS = ["result", "states", "d_delta", "d_coefficients", "d_modulation", "d_parameters", "summaries", "workspaces"]
# Tensors are given by address, 0 if absent. `result` is y, or the gradient of u.
JOB = np.dtype([(name, np.int64) for name in (*_COUNTERS, *Sizes._fields, *_SPLIT, *_FORMAT, *_INPUTS, *_OUTPUTS)])


def workspace_rows(sizes: Sizes) -> int:
    width = sizes.rank + 2 * sizes.state + 2
    return CHUNK * (width + width // LANES + 1 + 8 + 2 * ROWS) + sizes.channels // LANES * sizes.state


@inlined
def _workspace(job: Any, worker: int) -> Workspace:
    width, size = job.rank + 2 * job.state + 2, CHUNK * ROW_BYTES
    records = job.workspaces + worker * job.workspace_bytes
    d_records = records + (width // LANES + 1) * size
    at = d_records + width * size
    per_token = at, at + size, at + 2 * size, at + 3 * size, at + 4 * size, at + 5 * size, at + 6 * size, at + 7 * size
    tiles = at + 8 * size, at + (8 + ROWS) * size, at + (8 + 2 * ROWS) * size
    return Workspace(job.state, job.rank, width, records, d_records, *per_token, *tiles)


@inlined
def _share(total: int, parts: int, part: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@inlined
def _input_row(address: int, index: int, item_bytes: int) -> Any:
    address += index * item_bytes
    return row(address, 0) if item_bytes == FLOAT_BYTES else bfloat16_row(address)


@inlined
def _locate(job: Any, tokens: Any, sample: int, direction: int, chunk: int) -> int:
    """List where the chunk's tokens lie in the batch, and return their number."""
    length = job.length
    stride = 1 if direction < 2 else job.stride_1 if direction < 4 else job.stride_2
    column, line = divmod(chunk * CHUNK, length // stride)
    position, count = line * stride + column, min(CHUNK, length - chunk * CHUNK)
    for t in range(count):
        tokens[t] = sample * length + (length - 1 - position if direction % 2 else position)
        position += stride if position + stride < length else stride + 1 - length
    return count


@inlined
def _gather_records(job: Any, w: Workspace, tokens: Any, count: int, direction: int) -> None:
    width, coefficients, item_bytes = w.width - 2, job.coefficients, job.coefficient_bytes
    for t in range(count):
        record, source = w.records + t * w.width * FLOAT_BYTES, (tokens[t] * job.directions + direction) * width
        for i in range(0, width, LANES):
            i = min(i, width - LANES)  # the last row overlaps its neighbour, so as not to overrun
            store(record + i * FLOAT_BYTES, 0, _input_row(coefficients, source + i, item_bytes))
        store(record, width, number(job.modulation, 2 * tokens[t]))
        store(record, width + 1, number(job.modulation, 2 * tokens[t] + 1))


@inlined
def _scatter_records(job: Any, w: Workspace, tokens: Any, count: int, direction: int, group: int) -> None:
    for i in range(0, count * w.width, LANES):
        store(w.records, i // LANES, row_sums(w.d_records, i))
        for j in range(LANES):
            store(w.d_records, i + j, zero_row())
    width, all_tokens = w.width - 2, job.batch * job.length
    d_modulation = job.d_modulation + (group * job.directions + direction) * all_tokens * 2 * FLOAT_BYTES
    for t in range(count):
        record, target = w.records + t * w.width * FLOAT_BYTES, (group * all_tokens + tokens[t]) * job.directions
        for i in range(0, width, LANES):
            i = min(i, width - LANES)
            store(
                job.d_coefficients + ((target + direction) * width + i) * FLOAT_BYTES,
                0,
                row(record + i * FLOAT_BYTES, 0),
            )
        store(d_modulation, 2 * tokens[t], number(record, width))
        store(d_modulation, 2 * tokens[t] + 1, number(record, width + 1))


@inlined
def _gather(source: int, item_bytes: int, target: int, tokens: Any, count: int, blocks: int, block: int) -> None:
    for t in range(count):
        store(target, t, _input_row(source, (tokens[t] * blocks + block) * LANES, item_bytes))


@inlined
def _scatter(source: int, target: int, add: bool, tokens: Any, count: int, blocks: int, block: int) -> None:
    for t in range(count):
        i = tokens[t] * blocks + block
        store(target, i, row(source, t) + row(target, i) if add else row(source, t))


@inlined
def _summary(job: Any, sample: int, direction: int, segment: int, block: int) -> int:
    """What a segment alone leaves in each state, then the sum of its steps."""
    index = ((sample * job.directions + direction) * job.segments + segment) * (job.channels // LANES) + block
    return job.summaries + index * (job.state + 1) * ROW_BYTES


@inlined
def _run_task(job: Any, w: Workspace, tokens: Any, task: int, backward: bool, summarise: bool) -> None:
    task, segment = divmod(task, job.segments)
    task, channel_group = divmod(task, job.channel_groups)
    sample, direction_group = divmod(task, job.direction_groups)
    chunks, blocks, state = (job.length + CHUNK - 1) // CHUNK, job.channels // LANES, w.state
    first_direction, end_direction = _share(job.directions, job.direction_groups, direction_group)
    first_block, end_block = _share(blocks, job.channel_groups, channel_group)
    first_chunk, end_chunk = _share(chunks, job.segments, segment)
    result = job.result + direction_group * job.batch * job.length * blocks * ROW_BYTES
    parameter_bytes = job.parameter_rows * ROW_BYTES

    for direction in range(first_direction, end_direction):
        for block in range(first_block, end_block):
            parameters = job.parameters + (direction * blocks + block) * parameter_bytes
            for n in range(state):
                store(w.carry, block * state + n, zero_row())
            for i in range(0 if summarise else job.segments - 1 - segment if backward else segment):
                summary = _summary(job, sample, direction, job.segments - 1 - i if backward else i, block)
                for n in range(0, state, ROWS):
                    decay = arithmetic.exp2(arithmetic.rates(parameters, n) * row(summary, state))
                    store(w.carry, block * state + n, decay * tile(w.carry, block * state + n) + tile(summary, n))

        for i in range(end_chunk - first_chunk):
            chunk = end_chunk - 1 - i if backward else first_chunk + i
            count = _locate(job, tokens, sample, direction, chunk)
            _gather_records(job, w, tokens, count, direction)
            for block in range(first_block, end_block):
                where = tokens, count, blocks, block
                parameters = job.parameters + (direction * blocks + block) * parameter_bytes
                carry = w.carry + block * state * ROW_BYTES
                saved = (((sample * job.directions + direction) * chunks + chunk) * blocks + block) * state
                _gather(job.u, job.u_bytes, w.u, *where)
                if job.delta:
                    _gather(job.delta, FLOAT_BYTES, w.step, *where)
                else:
                    arithmetic.compute_steps(w, count, parameters)
                arithmetic.modulate(w, count)
                if backward:
                    _gather(job.dy, FLOAT_BYTES, w.y, *where)
                    if summarise:
                        arithmetic.retreat(w, count, parameters, carry)
                    else:
                        copy = (sample * job.segments + segment) * job.directions + direction
                        d_parameters = job.d_parameters + (copy * blocks + block) * parameter_bytes
                        start = job.states + saved * ROW_BYTES
                        arithmetic.differentiate_states(w, count, parameters, carry, start, d_parameters)
                        arithmetic.differentiate_modulation(w, count, parameters, d_parameters)
                        if job.delta:
                            _scatter(w.d_delta, job.d_delta, False, *where)
                        else:
                            arithmetic.differentiate_steps(w, count, parameters, d_parameters)
                else:
                    if job.states:
                        for n in range(state):
                            store(job.states, saved + n, row(carry, n))
                    arithmetic.advance(w, count, parameters, carry)
                if summarise:
                    summary = _summary(job, sample, direction, segment, block)
                    for n in range(state):
                        store(summary, n, row(carry, n))
                    for t in range(count):
                        store(summary, state, row(summary, state) + row(w.delta, t))
                else:
                    _scatter(w.y, result, direction != first_direction, *where)
            if backward and not summarise:
                _scatter_records(job, w, tokens, count, direction, channel_group)


def _work(pointer: Any) -> None:
    job = numba.carray(pointer, 1, JOB)[0]
    w, tokens = _workspace(job, take_ticket(pointer, 0)), np.empty(CHUNK, np.int64)
    task = take_ticket(pointer, 1)
    while task < job.batch * job.direction_groups * job.channel_groups * job.segments:
        _run_task(job, w, tokens, task, job.dy != 0, job.result == 0)
        task = take_ticket(pointer, 1)


def compile_worker() -> Any:
    """A C function of a JOB's address. Any number of threads may call it; each takes tasks until none is left."""
    try:
        return numba.cfunc("void(voidptr)", cache=True, error_model="numpy")(_work)
    except (RuntimeError, OSError):  # neither the package nor the user's cache folder can be written
        return numba.cfunc("void(voidptr)", error_model="numpy")(_work)
