"""The CPU scan's tasks.

A task is one sample, a group of directions, a group of channel blocks and a segment of the length. Tasks never write
to the same place: where several contribute to a sum, each has its own copy of it.
"""

from typing import Any, NamedTuple
from unittest import mock

import numba
import numpy as np
from numba.core import config

from nnunet_mamba.ops import numba_chunk as arithmetic
from nnunet_mamba.ops import numba_traffic as traffic
from nnunet_mamba.ops.caches import cache_folder, source_digest
from nnunet_mamba.ops.layout import CHUNK, LANES
from nnunet_mamba.ops.numba_chunk import Workspace, inlined
from nnunet_mamba.ops.simd import FLOAT_BYTES, ROW_BYTES, ROWS, prefetch, row, store, take_ticket, tile

# numba optimises a function again inside each caller, so large ones are merged into theirs before compilation.
_merged = numba.njit(inline="always")


class Sweep(NamedTuple):
    """One direction of a task. The addresses are those of the task's copies."""

    sample: int
    direction: int
    segment: int
    first_block: int
    end_block: int
    add: bool  # whether an earlier direction has written `result`
    result: int
    d_coefficients: int
    d_modulation: int


@inlined
def _share(total: int, parts: int, part: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@inlined
def _chunks(job: Any) -> int:
    return (job.length + CHUNK - 1) // CHUNK


@inlined
def _saved_states(job: Any, s: Sweep, chunk: int, block: int) -> int:
    index = ((s.sample * job.directions + s.direction) * _chunks(job) + chunk) * job.channels + block * LANES
    return job.states + index * job.state * FLOAT_BYTES


@inlined
def _summary(job: Any, s: Sweep, segment: int, block: int) -> int:
    """What a segment alone leaves in each state, then the sum of its steps."""
    index = ((s.sample * job.directions + s.direction) * job.segments + segment) * job.channels + block * LANES
    return job.summaries + index * (job.state + 1) * FLOAT_BYTES


@inlined
def _begin_block(job: Any, w: Workspace, s: Sweep, block: int) -> None:
    """Turn the block's parameters into rows, and find the states (or their gradient) that enter the segment."""
    parameters, d_parameters, carry = arithmetic.block_buffers(w, block - s.first_block)
    columns = w.state + 2 + w.rank
    source = job.parameters + (s.direction * job.channels + block * LANES) * columns * FLOAT_BYTES
    traffic.transpose(source, parameters, LANES, columns)
    traffic.clear_rows(d_parameters, columns)
    traffic.clear_rows(carry, w.state)
    if job.result:
        for segment in range(job.segments - 1, s.segment, -1) if job.dy else range(s.segment):
            summary = _summary(job, s, segment, block)
            for n in range(0, w.state, ROWS):
                decay = arithmetic.exp2(arithmetic.rates(parameters, n) * row(summary, w.state))
                store(carry, n, decay * tile(carry, n) + tile(summary, n))


@inlined
def _end_block(job: Any, w: Workspace, s: Sweep, block: int) -> None:
    _, d_parameters, carry = arithmetic.block_buffers(w, block - s.first_block)
    if not job.result:
        traffic.copy_rows(carry, _summary(job, s, s.segment, block), w.state)
    elif job.dy:
        columns = w.state + 2 + w.rank
        index = ((s.sample * job.segments + s.segment) * job.directions + s.direction) * job.channels + block * LANES
        traffic.transpose(d_parameters, job.d_parameters + index * columns * FLOAT_BYTES, columns, LANES)


@inlined
def _fetch_block(job: Any, s: Sweep, tokens: Any, chunk: int, block: int) -> None:
    traffic.fetch(job.u + block * LANES * job.u_bytes, job.channels * job.u_bytes, 1, tokens)
    for tensor in job.delta, job.dy, s.result, job.d_delta:
        if tensor:
            traffic.fetch(tensor + block * ROW_BYTES, job.channels * FLOAT_BYTES, 1, tokens)
    if job.states:
        for n in range(job.state):
            prefetch(_saved_states(job, s, chunk, block) + n * ROW_BYTES)
    if block == s.first_block:
        width = job.rank + 2 * job.state
        for tensor, size in (job.coefficients, width * job.coefficient_bytes), (s.d_coefficients, width * FLOAT_BYTES):
            if tensor:
                traffic.fetch(tensor + s.direction * size, job.directions * size, size, tokens)


@_merged
def _scan_block(job: Any, w: Workspace, s: Sweep, tokens: Any, chunk: int, block: int) -> None:
    parameters, d_parameters, carry = arithmetic.block_buffers(w, block - s.first_block)
    count, offset, stride = len(tokens), block * ROW_BYTES, job.channels * FLOAT_BYTES
    traffic.gather(job.u + block * LANES * job.u_bytes, job.channels * job.u_bytes, job.u_bytes, w.u, ROW_BYTES, tokens)
    if job.delta:
        traffic.gather(job.delta + offset, stride, FLOAT_BYTES, w.step, ROW_BYTES, tokens)
    else:
        arithmetic.compute_steps(w, count, parameters)
    arithmetic.modulate(w, count)

    if not job.dy:
        if job.states:
            traffic.copy_rows(carry, _saved_states(job, s, chunk, block), w.state)
        arithmetic.advance(w, count, parameters, carry)
    else:
        traffic.gather(job.dy + offset, stride, FLOAT_BYTES, w.y, ROW_BYTES, tokens)
        if not job.result:
            arithmetic.retreat(w, count, parameters, carry)
        else:
            start = _saved_states(job, s, chunk, block)
            arithmetic.differentiate_states(w, count, parameters, carry, start, d_parameters)
            arithmetic.differentiate_modulation(w, count, parameters, d_parameters)
            if job.delta:
                traffic.scatter(w.d_delta, ROW_BYTES, job.d_delta + offset, stride, False, tokens)
            else:
                arithmetic.differentiate_steps(w, count, parameters, d_parameters)

    if job.result:
        traffic.scatter(w.y, ROW_BYTES, s.result + offset, stride, s.add, tokens)
    else:
        summary = _summary(job, s, s.segment, block)
        for t in range(count):
            store(summary, w.state, row(summary, w.state) + row(w.delta, t))


@_merged
def _sweep(job: Any, w: Workspace, s: Sweep, lists: Any) -> None:
    first, end = _share(_chunks(job), job.segments, s.segment)
    start, stop, step = (end - 1, first - 1, -1) if job.dy else (first, end, 1)
    for block in range(s.first_block, s.end_block):
        _begin_block(job, w, s, block)
    upcoming = traffic.locate(job, lists[start % 2], s.sample, s.direction, start)
    for chunk in range(start, stop, step):
        tokens, following = upcoming, chunk + step
        traffic.gather_records(job, w, tokens, s.direction)
        for block in range(s.first_block, s.end_block):
            if block + 1 < s.end_block:
                _fetch_block(job, s, tokens, chunk, block + 1)
            elif following != stop:
                upcoming = traffic.locate(job, lists[following % 2], s.sample, s.direction, following)
                _fetch_block(job, s, upcoming, following, s.first_block)
            _scan_block(job, w, s, tokens, chunk, block)
        if job.dy and job.result:
            traffic.scatter_records(job, w, tokens, s.direction, s.d_coefficients, s.d_modulation)
    for block in range(s.first_block, s.end_block):
        _end_block(job, w, s, block)


@inlined
def _copy(tensor: int, job: Any, index: int, per_token: int) -> int:
    return tensor + index * job.batch * job.length * per_token * FLOAT_BYTES if tensor else 0


def _work(pointer: Any) -> None:
    job, lists = numba.carray(pointer, 1, traffic.JOB)[0], np.empty((2, CHUNK), np.int64)
    w = arithmetic.workspace(job.workspaces + take_ticket(pointer, 0) * job.workspace_bytes, job.state, job.rank)
    traffic.clear_rows(w.records, job.workspace_bytes // ROW_BYTES)
    task = take_ticket(pointer, 1)
    while task < job.batch * job.direction_groups * job.channel_groups * job.segments:
        task, segment = divmod(task, job.segments)
        task, channel_group = divmod(task, job.channel_groups)
        sample, direction_group = divmod(task, job.direction_groups)
        first, end = _share(job.directions, job.direction_groups, direction_group)
        low, high = _share(job.channels // LANES, job.channel_groups, channel_group)
        copies = (
            _copy(job.result, job, direction_group, job.channels),
            _copy(job.d_coefficients, job, channel_group, job.directions * (job.rank + 2 * job.state)),
            _copy(job.d_modulation, job, direction_group * job.channel_groups + channel_group, 2),
        )
        for direction in range(first, end):
            _sweep(job, w, Sweep(sample, direction, segment, low, high, direction > first, *copies), lists)
        task = take_ticket(pointer, 1)


def compile_worker() -> Any:
    """A C function of a JOB's address. Any number of threads may call it; each takes tasks until none is left."""
    # numba's cache watches only this file, but it files a function under its name.
    _work.__qualname__ = f"_work_{source_digest('layout.py', 'simd.py', 'numba_*.py')}"
    try:
        with mock.patch.object(config, "CACHE_DIR", vars(config)["CACHE_DIR"] or str(cache_folder())):
            return numba.cfunc("void(voidptr)", cache=True, error_model="numpy")(_work)
    except (RuntimeError, OSError):  # neither the package nor the user's cache folder can be written
        return numba.cfunc("void(voidptr)", error_model="numpy")(_work)
