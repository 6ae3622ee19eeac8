"""The CPU scan's arithmetic on one chunk of tokens and one block of LANES channels, all within a thread's workspace.

Loops take ROWS states at a time through the chunk, so that those states stay in registers.
"""

import math
from typing import Any, NamedTuple

import numba
from numba.extending import register_jitable

from nnunet_mamba.ops.layout import CHUNK, LANES
from nnunet_mamba.ops.simd import ROW_BYTES, ROWS, add_rows, number, row, shift_exponent, spread, store, tile, zero_row

_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined: Any = numba.njit(forceinline=True, error_model="numpy", **_NO_WRAPPERS)
shared = register_jitable(forceinline=True)  # callable from Python too

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which lands in the low bits


class Workspace(NamedTuple):
    """A thread's buffers by address, after the sizes that index them. Unless noted, each has one row per token."""

    state: int
    rank: int
    width: int  # of a token's record: its coefficients, then its step scale and input gain
    records: int  # numbers
    d_records: int  # a row for each number of the records, summed over lanes once all blocks have added to it
    u: int
    logit: int
    step: int
    delta: int
    drive: int
    y: int  # or its gradient
    d_delta: int
    d_drive: int
    decay: int  # a tile per token
    history: int  # a tile per token
    blocks: int  # see block_buffers


@shared
def workspace(address: int, state: int, rank: int) -> Workspace:
    width, size = rank + 2 * state + 2, (CHUNK + 1) * ROW_BYTES  # loops may look one token ahead
    d_records = address + (width // LANES + 1) * size
    at = d_records + width * size
    per_token = at, at + size, at + 2 * size, at + 3 * size, at + 4 * size, at + 5 * size, at + 6 * size, at + 7 * size
    tiles = at + 8 * size, at + (8 + ROWS) * size
    return Workspace(state, rank, width, address, d_records, *per_token, *tiles, at + (8 + 2 * ROWS) * size)


@shared
def block_buffers(w: Workspace, index: int) -> tuple[int, int, int]:
    """A block's parameters and their gradients, each with spare rows to fill a tile; its states or their gradient."""
    size = (w.state + 2 + w.rank + ROWS) * ROW_BYTES
    start = w.blocks + index * (2 * size + w.state * ROW_BYTES)
    return start, start + size, start + 2 * size


def workspace_bytes(state: int, rank: int, blocks: int) -> int:
    return block_buffers(workspace(0, state, rank), blocks)[0]


@inlined
def exp2(x: Any) -> Any:
    """2ˣ for x ≤ 0. The polynomial is exact at 0, so a slow decay's distance from 1 is right to 1.5e-5 of itself."""
    x = max(x, -100)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    slope = 0.693136858 + f * (0.240232523 + f * (0.0558372881 + f * 0.00961810551))
    return shift_exponent(1 + f * slope, rounded)  # type: ignore[call-arg]  # numba supplies the context


@inlined
def softplus(x: Any) -> Any:
    """max(x, 0) + log(1 + e), with e = exp(−|x|), by the series of 2·artanh(e / (2 + e))."""
    e = exp2(max(x, 0 - x) * -_LOG2_E)
    z = e / (2 + e)
    s = z * z
    return max(x, 0) + z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11))))))


@inlined
def rates(parameters: int, n: int) -> Any:
    return tile(parameters, n) * _LOG2_E


@inlined
def compute_steps(w: Workspace, count: int, parameters: int) -> None:
    """The last tile of ranks may run on into B, where it meets weights of zero."""
    for t in range(count):
        store(w.logit, t, row(parameters, w.state + 1))
    for r in range(0, w.rank, ROWS):
        weight = tile(parameters, w.state + 2 + r)
        for t in range(count):
            store(w.logit, t, add_rows(row(w.logit, t), weight * spread(w.records, t * w.width + r)))
    for t in range(0, count, ROWS):
        store(w.step, t, softplus(tile(w.logit, t)))


@inlined
def modulate(w: Workspace, count: int) -> None:
    for t in range(count):
        end = (t + 1) * w.width
        delta = row(w.step, t) * number(w.records, end - 2)
        store(w.delta, t, delta)
        store(w.drive, t, delta * row(w.u, t) * number(w.records, end - 1))


@inlined
def advance(w: Workspace, count: int, parameters: int, carry: int) -> None:
    """Take the states in `carry` through the chunk, and leave the output in w.y."""
    for t in range(count):
        store(w.y, t, row(w.u, t) * row(parameters, w.state))
    for n in range(0, w.state, ROWS):
        rate, h = rates(parameters, n), tile(carry, n)
        upcoming = exp2(row(w.delta, 0) * rate)
        for t in range(count):
            B = t * w.width + w.rank + n
            decay, upcoming = upcoming, exp2(row(w.delta, t + 1) * rate)  # a token ahead, to hide its latency
            h = decay * h + row(w.drive, t) * spread(w.records, B)
            store(w.y, t, add_rows(row(w.y, t), h * spread(w.records, B + w.state)))
        store(carry, n, h)


@inlined
def retreat(w: Workspace, count: int, parameters: int, carry: int) -> None:
    """Take only the states' gradient in `carry` back through the chunk."""
    for n in range(0, w.state, ROWS):
        rate, dh = rates(parameters, n), tile(carry, n)
        for t in range(count - 1, -1, -1):
            dh += row(w.y, t) * spread(w.records, t * w.width + w.rank + w.state + n)
            dh = dh * exp2(row(w.delta, t) * rate)
        store(carry, n, dh)


@inlined
def differentiate_states(w: Workspace, count: int, parameters: int, carry: int, start: int, d_parameters: int) -> None:
    """Recompute the states from `start`, then take their gradient in `carry` back through the chunk."""
    for t in range(count):
        store(w.d_delta, t, zero_row())
        store(w.d_drive, t, zero_row())
    for n in range(0, w.state, ROWS):
        rate, h = rates(parameters, n), tile(start, n)
        upcoming = exp2(row(w.delta, 0) * rate)
        for t in range(count):
            B = t * w.width + w.rank + n
            decay, upcoming = upcoming, exp2(row(w.delta, t + 1) * rate)
            store(w.decay, t * ROWS, decay)
            store(w.history, t * ROWS, h)
            h = decay * h + row(w.drive, t) * spread(w.records, B)
            store(w.d_records, B + w.state, tile(w.d_records, B + w.state) + h * row(w.y, t))
        A, dh = tile(parameters, n), tile(carry, n)
        dA = A * 0
        for t in range(count - 1, -1, -1):
            B = t * w.width + w.rank + n
            dh += row(w.y, t) * spread(w.records, B + w.state)
            store(w.d_records, B, tile(w.d_records, B) + dh * row(w.drive, t))
            store(w.d_drive, t, add_rows(row(w.d_drive, t), dh * spread(w.records, B)))
            dh = dh * tile(w.decay, t * ROWS)
            d_exponent = dh * tile(w.history, t * ROWS)
            store(w.d_delta, t, add_rows(row(w.d_delta, t), d_exponent * A))
            dA += d_exponent * row(w.delta, t)
        store(carry, n, dh)
        store(d_parameters, n, tile(d_parameters, n) + dA)


@inlined
def differentiate_modulation(w: Workspace, count: int, parameters: int, d_parameters: int) -> None:
    """Leaves the gradient of u in w.y, and that of the step in w.d_delta."""
    dD = zero_row()
    for t in range(count):
        scale, gain = (t + 1) * w.width - 2, (t + 1) * w.width - 1
        u, dy, delta, d_drive = row(w.u, t), row(w.y, t), row(w.delta, t), row(w.d_drive, t)
        d_product = d_drive * number(w.records, gain)
        d_delta = row(w.d_delta, t) + d_product * u
        store(w.d_records, scale, row(w.d_records, scale) + d_delta * row(w.step, t))
        store(w.d_records, gain, row(w.d_records, gain) + d_drive * delta * u)
        store(w.d_delta, t, d_delta * number(w.records, scale))
        store(w.y, t, d_product * delta + dy * row(parameters, w.state))
        dD += dy * u
    store(d_parameters, w.state, row(d_parameters, w.state) + dD)


@inlined
def differentiate_steps(w: Workspace, count: int, parameters: int, d_parameters: int) -> None:
    for t in range(0, count, ROWS):  # sigmoid(x) = exp(x − softplus(x))
        store(w.d_delta, t, tile(w.d_delta, t) * exp2((tile(w.logit, t) - tile(w.step, t)) * _LOG2_E))
    d_bias = zero_row()
    for t in range(count):
        d_bias += row(w.d_delta, t)
    store(d_parameters, w.state + 1, row(d_parameters, w.state + 1) + d_bias)
    for r in range(0, w.rank, ROWS):
        weight = tile(parameters, w.state + 2 + r)
        d_weight = weight * 0
        for t in range(count):
            code, d_logit = t * w.width + r, row(w.d_delta, t)
            d_weight += d_logit * spread(w.records, code)
            store(w.d_records, code, tile(w.d_records, code) + d_logit * weight)
        store(d_parameters, w.state + 2 + r, tile(d_parameters, w.state + 2 + r) + d_weight)
