# mypy: allow-untyped-defs
# Triton reads annotations as types of its own, so only constants have them.
"""The scan's Triton kernels.

A program is one warp. It takes one chunk of one direction token by token, with the states of BLOCK channels in
registers as a (STATE, BLOCK) tile. So all chunks run at once, and `carry` joins them between two passes:

    forward:   advance without OUTPUT → carry → advance with OUTPUT
    backward:  recompute → carry, in reverse → retreat

The gradient of the exponent ΔₜA is gₜ = dhₜ·aₜhₜ₋₁, with a the decay. It seems to need h, which runs forwards, beside
dh, which runs backwards. But gₜ = gₜ₊₁ + Pₜ − Qₜ, where Pₜ = dyₜCₜ·aₜhₜ₋₁ needs only h and Qₜ = aₜ₊₁dhₜ₊₁·ΔₜBₜuₜ only
dh. So `recompute` sums P, `retreat` sums Q, and no token's state is stored. g restarts exactly at each chunk's end.
dA = ΣΔₜgₜ would magnify that difference's rounding by a large step, so it comes from ∂h/∂A, carried along with h.

Sums across programs are atomic. With `private` = 1 each addend has its own copy of the sum, so results repeat exactly.
Parameters and their gradients arrive transposed, as (directions, STATE + 2 + RANK, channels).
"""

import math

import triton
import triton.language as tl

from nnunet_mamba.ops import layout

CHUNK = tl.constexpr(layout.CHUNK)
LOG2_E = tl.constexpr(math.log2(math.e))
CARRY_BLOCK = tl.constexpr(layout.LANES * layout.MIN_STATE)
CARRY_AHEAD = tl.constexpr(16)

# Triton would compile again for a size of 1 or a multiple of 16, and make a 1 a constant of another type.
_VARYING = ["batch", "length", "chunks", "directions", "state", "rank", "stride_1", "stride_2", "private", "backwards"]
_kernel = triton.jit(do_not_specialize=_VARYING)


@triton.jit
def _program(directions, chunks, channels, BLOCK: tl.constexpr):
    """Sample, direction, chunk and channel block. The grid has one axis, because the others end at 65,535."""
    index, blocks = tl.program_id(0), channels // BLOCK
    block, index = index % blocks, index // blocks
    direction, index = index % directions, index // directions
    return (index // chunks).to(tl.int64), direction.to(tl.int64), (index % chunks).to(tl.int64), block.to(tl.int64)


@triton.jit
def _path(sample, direction, chunk, length, stride_1, stride_2, BACKWARDS: tl.constexpr):
    """A chunk's count of tokens, and where they lie: at `origin + sign * position`, with `_step` between positions."""
    stride = tl.where(direction < 2, 1, tl.where(direction < 4, stride_1, stride_2))
    first = (chunk * CHUNK).to(length.dtype)
    count = tl.minimum(length - first, CHUNK)
    flipped = direction % 2
    if BACKWARDS:  # going back along a direction is going forward along its opposite
        first, flipped = length - first - count, 1 - flipped
    lines = length // stride
    origin, sign = sample * length + flipped * (length - 1), 1 - 2 * flipped
    return count, origin, sign, first % lines * stride + first // lines, stride


@triton.jit
def _step(position, stride, length):
    """Down a column of the grid, then to the top of the next."""
    return position + tl.where(position < length - stride, stride, stride + 1 - length)


@triton.jit
def _rows(start, channels, c, COUNT: tl.constexpr):
    return start + tl.arange(0, COUNT)[:, None] * channels.to(tl.int64) + c[None, :]


@triton.jit
def _parameters(parameters, direction, channels, c, STATE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr):
    """A·log₂e, D, the step's bias, and its weight padded to RANKS rows."""
    start = parameters + direction * (STATE + 2 + RANK) * channels
    rest = start + STATE * channels
    used = tl.arange(0, RANKS)[:, None] < RANK
    weight = tl.load(_rows(rest + 2 * channels, channels, c, RANKS), mask=used, other=0.0)
    return tl.load(_rows(start, channels, c, STATE)) * LOG2_E, tl.load(rest + c), tl.load(rest + channels + c), weight


@triton.jit
def _add(pointer, value, mask=None):
    tl.atomic_add(pointer, value, mask=mask, sem="relaxed")


@triton.jit
def _read_token(
    u, delta, record, factors, bias, weight,
    STATE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, HAS_DELTA: tl.constexpr,
):  # fmt: skip
    """u, the step, its derivative by the logit, both factors, the code, B and C. The loads come first, to overlap."""
    n, r = tl.arange(0, STATE), tl.arange(0, RANKS)
    x, scale, gain = tl.load(u).to(tl.float32), tl.load(factors), tl.load(factors + 1)
    code = tl.load(record + r, mask=r < RANK, other=0.0).to(tl.float32)[:, None]
    B = tl.load(record + RANK + n).to(tl.float32)[:, None]
    C = tl.load(record + (RANK + STATE) + n).to(tl.float32)[:, None]
    if HAS_DELTA:
        step = tl.load(delta).to(tl.float32)
        slope = tl.full(step.shape, 1.0, tl.float32)
    else:
        logit = bias + tl.sum(weight * code, 0)
        # Softplus. log(1 + e) would round a small step away, so take the series of 2·artanh(e / (2 + e)).
        e = tl.exp2(tl.abs(logit) * -LOG2_E)
        z = e / (2.0 + e)
        s = z * z
        series = 2.0 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11)))))
        step = tl.maximum(logit, 0.0) + z * series
        slope = tl.exp2((logit - step) * LOG2_E)
    return x, step, slope, scale, gain, code, B, C


@_kernel
def advance(
    u, delta, coefficients, modulation, parameters, states, elapsed, y,
    batch, length, chunks, directions, channels, stride_1, stride_2, private,
    STATE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, HAS_DELTA: tl.constexpr,
    OUTPUT: tl.constexpr,
):  # fmt: skip
    """With OUTPUT, add to y from the state at the chunk's start. Without, store what the chunk alone leaves, and ΣΔ."""
    sample, direction, chunk, block = _program(directions, chunks, channels, BLOCK)
    count, origin, sign, position, stride = _path(sample, direction, chunk, length, stride_1, stride_2, False)
    c = block * BLOCK + tl.arange(0, BLOCK)
    rate, D, bias, weight = _parameters(parameters, direction, channels, c, STATE, RANK, RANKS)
    slot = ((sample * directions + direction) * chunks + chunk) * channels
    saved = _rows(states + slot * STATE, channels, c, STATE)
    h = tl.load(saved) if OUTPUT else tl.zeros((STATE, BLOCK), tl.float32)
    time = tl.zeros((BLOCK,), tl.float32)
    y += direction * private * batch * length * channels
    for _ in range(count):
        token = origin + sign * position
        at, row = token * channels + c, (token * directions + direction) * (RANK + 2 * STATE)
        x, step, _slope, scale, gain, _code, B, C = _read_token(
            u + at, delta + at, coefficients + row, modulation + 2 * token, bias, weight, STATE, RANK, RANKS, HAS_DELTA
        )
        dt = step * scale
        h = tl.exp2(rate * dt[None, :]) * h + B * (dt * x * gain)[None, :]
        if OUTPUT:
            _add(y + at, tl.sum(h * C, 0) + D * x)
        time += dt
        position = _step(position, stride, length)
    if not OUTPUT:
        tl.store(saved, h)
        tl.store(elapsed + slot + c, time)


@_kernel
def carry(parameters, states, elapsed, chunks, directions, channels, state, rank, backwards):
    """Replace what each chunk alone leaves by what enters it. A thread follows one state of one channel."""
    size = state * channels
    blocks = size // CARRY_BLOCK
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    i = tl.program_id(0) % blocks * CARRY_BLOCK + tl.arange(0, CARRY_BLOCK)
    rate = tl.load(parameters + sequence % directions * (state + 2 + rank) * channels + i) * LOG2_E
    origin, sign = sequence * chunks + backwards * (chunks - 1), 1 - 2 * backwards
    states, elapsed = states + i, elapsed + i % channels
    h = tl.zeros((CARRY_BLOCK,), tl.float32)
    for first in range(0, chunks, CARRY_AHEAD):
        # A load cannot overtake a store, so several loads go first and wait for memory together.
        ahead = ()
        for j in tl.static_range(CARRY_AHEAD):
            slot = origin + sign * tl.minimum(first + j, chunks - 1)
            ahead = ahead + ((tl.load(states + slot * size), tl.load(elapsed + slot * channels)),)  # noqa: RUF005
        for j in tl.static_range(CARRY_AHEAD):
            if first + j < chunks:
                tl.store(states + (origin + sign * (first + j)) * size, h)
            h = tl.exp2(rate * ahead[j][1]) * h + ahead[j][0]


@_kernel
def recompute(
    u, delta, coefficients, modulation, parameters, states, dy, d_states, elapsed, p_sums, tangents,
    d_coefficients, d_parameters,
    batch, length, chunks, directions, channels, stride_1, stride_2, private,
    STATE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, HAS_DELTA: tl.constexpr,
):  # fmt: skip
    """All that needs h: dC, dA and each token's ⟨A·log₂e, P⟩. Also the dh and ∂h/∂A that the chunk alone leaves."""
    sample, direction, chunk, block = _program(directions, chunks, channels, BLOCK)
    count, origin, sign, position, stride = _path(sample, direction, chunk, length, stride_1, stride_2, False)
    c, n = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, STATE)
    rate, _D, bias, weight = _parameters(parameters, direction, channels, c, STATE, RANK, RANKS)
    slot = ((sample * directions + direction) * chunks + chunk) * channels
    h = tl.load(_rows(states + slot * STATE, channels, c, STATE))
    dh, dA, tangent = tl.zeros_like(h), tl.zeros_like(h), tl.zeros_like(h)
    kept, time = tl.full((STATE, BLOCK), 1.0, tl.float32), tl.zeros((BLOCK,), tl.float32)
    p_sums += direction * batch * length * channels
    d_coefficients += block * private * batch * length * directions * (RANK + 2 * STATE)
    for _ in range(count):
        token = origin + sign * position
        at, row = token * channels + c, (token * directions + direction) * (RANK + 2 * STATE)
        d_output = tl.load(dy + at)
        x, step, _slope, scale, gain, _code, B, C = _read_token(
            u + at, delta + at, coefficients + row, modulation + 2 * token, bias, weight, STATE, RANK, RANKS, HAS_DELTA
        )
        dt, inflow = step * scale, C * d_output[None, :]
        decay = tl.exp2(rate * dt[None, :])
        h, kept, time = h * decay, kept * decay, time + dt
        tangent = tangent * decay + h * dt[None, :]
        dA += inflow * tangent
        dh += inflow * kept
        tl.store(p_sums + at, tl.sum(rate * h * C, 0) * d_output)
        h += B * (dt * x * gain)[None, :]
        _add(d_coefficients + row + RANK + STATE + n, tl.sum(h * d_output[None, :], 1))
        position = _step(position, stride, length)
    tl.store(_rows(d_states + slot * STATE, channels, c, STATE), dh)
    tl.store(_rows(tangents + slot * STATE, channels, c, STATE), tangent)
    tl.store(elapsed + slot + c, time)
    d_parameters += ((sample * chunks + chunk) * private * directions + direction) * (STATE + 2 + RANK) * channels
    _add(_rows(d_parameters, channels, c, STATE), dA)


@_kernel
def retreat(
    u, delta, coefficients, modulation, parameters, states, dy, d_states, p_sums, tangents,
    du, d_delta, d_coefficients, d_modulation, d_parameters,
    batch, length, chunks, directions, channels, stride_1, stride_2, private,
    STATE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr, HAS_DELTA: tl.constexpr,
):  # fmt: skip
    """Take dh back through the chunk, and finish every gradient. `g` is the module's g without its P terms."""
    sample, direction, chunk, block = _program(directions, chunks, channels, BLOCK)
    count, origin, sign, position, stride = _path(sample, direction, chunk, length, stride_1, stride_2, True)
    c, n, r = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, STATE), tl.arange(0, RANKS)
    rate, D, bias, weight = _parameters(parameters, direction, channels, c, STATE, RANK, RANKS)
    slot = ((sample * directions + direction) * chunks + chunk) * channels
    dh = tl.load(_rows(d_states + slot * STATE, channels, c, STATE))
    following = slot + tl.where(chunk + 1 < chunks, channels, 0)  # no state follows the last chunk, but its dh is 0
    g = dh * tl.load(_rows(states + following * STATE, channels, c, STATE))
    d_parameters += ((sample * chunks + chunk) * private * directions + direction) * (STATE + 2 + RANK) * channels
    tangent = tl.load(_rows(tangents + slot * STATE, channels, c, STATE))
    _add(_rows(d_parameters, channels, c, STATE), dh * tangent)  # A's effect through all later chunks
    p, dD, d_bias, d_weight = tl.zeros_like(D), tl.zeros_like(D), tl.zeros_like(D), tl.zeros_like(weight)
    p_sums += direction * batch * length * channels
    du += direction * private * batch * length * channels
    d_coefficients += block * private * batch * length * directions * (RANK + 2 * STATE)
    d_modulation += (block * directions + direction) * private * batch * length * 2
    for _ in range(count):
        token = origin + sign * position
        at, row = token * channels + c, (token * directions + direction) * (RANK + 2 * STATE)
        d_output = tl.load(dy + at)
        p += tl.load(p_sums + at)
        x, step, slope, scale, gain, code, B, C = _read_token(
            u + at, delta + at, coefficients + row, modulation + 2 * token, bias, weight, STATE, RANK, RANKS, HAS_DELTA
        )
        dt = step * scale
        drive = (dt * x * gain)[None, :]
        g -= dh * B * drive
        dh += C * d_output[None, :]
        dB, d_drive = tl.sum(dh * drive, 1), tl.sum(dh * B, 0)
        dh *= tl.exp2(rate * dt[None, :])
        d_dt = (p + tl.sum(rate * g, 0)) * (1 / LOG2_E) + d_drive * x * gain
        d_logit = d_dt * scale * slope
        dD += d_output * x
        _add(du + at, d_drive * dt * gain + d_output * D)
        _add(d_coefficients + row + RANK + n, dB)
        if HAS_DELTA:  # the plain scan has one direction, and no modulation
            tl.store(d_delta + at, d_logit)
        else:
            d_bias += d_logit
            d_weight += code * d_logit[None, :]
            _add(d_coefficients + row + r, tl.sum(weight * d_logit[None, :], 1), r < RANK)
            _add(d_modulation + 2 * token, tl.sum(d_dt * step, 0))
            _add(d_modulation + 2 * token + 1, tl.sum(d_drive * dt * x, 0))
        position = _step(position, stride, length)
    rest = d_parameters + STATE * channels
    _add(rest + c, dD)
    _add(rest + channels + c, d_bias)
    used = (r[:, None] < RANK) & (c[None, :] < channels)  # in full: Triton 3.6's interpreter misreads a broadcast mask
    _add(_rows(rest + 2 * channels, channels, c, RANKS), d_weight, used)
