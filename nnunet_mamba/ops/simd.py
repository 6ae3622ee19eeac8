"""Explicit float32 vectors for numba, whose own vectoriser cannot keep the scan's states in registers.

A *row* is LANES channels and a *tile* is ROWS rows; LLVM maps either onto whatever registers the CPU has. Arithmetic
broadcasts a number over a vector and a row over a tile. Memory is named by byte addresses, and need not be aligned.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nnunet_mamba.ops.layout import LANES

ROWS = 4
FLOAT_BYTES = 4
ROW_BYTES = LANES * FLOAT_BYTES
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


_ROW, _TILE = Vector(LANES), Vector(ROWS * LANES)


def _shuffle(builder: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _broadcast(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    vectors = []
    for value, kind in zip(arguments, signature.args, strict=True):
        if not isinstance(kind, Vector):
            number = context.cast(builder, value, kind, types.float32)
            value = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), number, _INT(0))
        vectors.append(_shuffle(builder, value, (i % value.type.count for i in range(signature.return_type.width))))
    return vectors


def _define(functions: list[Callable], emit: Callable) -> None:
    def widest(a: Any, b: Any) -> Vector | None:
        return max((kind for kind in (a, b) if isinstance(kind, Vector)), key=lambda kind: kind.width, default=None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_broadcast(context, builder, signature, arguments))

    for function in functions:
        type_callable(function)(lambda context: widest)
        for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *pair)(lower)


_define([operator.add, operator.iadd], lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define([operator.sub], lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define([operator.mul], lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define([operator.truediv], lambda builder, a, b: builder.fdiv(a, b))
_define([max], lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))  # keeps a's NaN


def _primitive(result: Any) -> Callable[[Callable], Any]:
    """Make `emit(builder, *values)` callable from numba, with a result of the given type."""

    def decorate(emit: Callable) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if result == types.none else value

        def resolve(context: Any, *kinds: Any) -> Any:
            return result(types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])), lower

        return intrinsic(resolve)

    return decorate


def _pointer(builder: Any, address: Any, index: Any, size: int, target: Any) -> Any:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(start, [builder.mul(index, index.type(size))]), target.as_pointer())


def _load(builder: Any, address: Any, index: Any, size: int, target: Any) -> Any:
    return builder.load(_pointer(builder, address, index, size, target), align=1)


@_primitive(_ROW)
def row(builder: Any, address: Any, index: Any) -> Any:
    return _load(builder, address, index, ROW_BYTES, ir.VectorType(_FLOAT, LANES))


@_primitive(_TILE)
def tile(builder: Any, address: Any, first_row: Any) -> Any:
    return _load(builder, address, first_row, ROW_BYTES, ir.VectorType(_FLOAT, _TILE.width))


@_primitive(_ROW)
def bfloat16_row(builder: Any, address: Any) -> Any:
    halves = _load(builder, address, address.type(0), 0, ir.VectorType(ir.IntType(16), LANES))
    words = builder.zext(halves, ir.VectorType(_INT, LANES))
    return builder.bitcast(builder.shl(words, words.type([16] * LANES)), ir.VectorType(_FLOAT, LANES))


@_primitive(types.float32)
def number(builder: Any, address: Any, index: Any) -> Any:
    return _load(builder, address, index, FLOAT_BYTES, _FLOAT)


@_primitive(_TILE)
def spread(builder: Any, address: Any, index: Any) -> Any:
    """ROWS consecutive numbers, each filling a row."""
    rows = []
    for i in range(ROWS):  # one by one, so that each becomes a broadcasting load
        value = _load(builder, address, builder.add(index, index.type(i)), FLOAT_BYTES, ir.VectorType(_FLOAT, 1))
        rows.append(_shuffle(builder, value, [0] * LANES))
    while len(rows) > 1:
        rows = [_shuffle(builder, a, range(2 * a.type.count), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


@_primitive(types.none)
def store(builder: Any, address: Any, index: Any, value: Any) -> None:
    """The index counts rows for a vector, and numbers for a number."""
    size = ROW_BYTES if isinstance(value.type, ir.VectorType) else FLOAT_BYTES
    builder.store(value, _pointer(builder, address, index, size, value.type), align=1)


@_primitive(_ROW)
def zero_row(builder: Any) -> Any:
    return ir.VectorType(_FLOAT, LANES)(None)


@_primitive(_ROW)
def add_rows(builder: Any, total: Any, addends: Any) -> Any:
    """A row plus each row of a tile. Where the tile is a product, this is a chain of fused multiply-adds."""
    for i in range(ROWS):
        total = builder.fadd(total, _shuffle(builder, addends, range(i * LANES, (i + 1) * LANES)), flags=["contract"])
    return total


@_primitive(_ROW)
def row_sums(builder: Any, address: Any, first_row: Any) -> Any:
    """The sums of LANES rows. Halving two rows into one takes a third of the work of summing each alone."""
    kind = ir.VectorType(_FLOAT, LANES)
    rows = [_load(builder, address, builder.add(first_row, first_row.type(i)), ROW_BYTES, kind) for i in range(LANES)]
    while half := len(rows) // 2:
        low = [i + LANES - half if i & half else i for i in range(LANES)]
        high = [i + half for i in low]
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.fadd(_shuffle(builder, a, low, b), _shuffle(builder, a, high, b)) for a, b in pairs]
    return rows[0]


@intrinsic
def shift_exponent(context: Any, value: Vector, shift: Vector) -> Any:
    """value·2ⁿ, where the low bits of `shift` hold n."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = ir.VectorType(_INT, value.width)
        bits, n = (builder.bitcast(argument, words) for argument in arguments)
        return builder.bitcast(builder.add(bits, builder.shl(n, words([23] * value.width))), arguments[0].type)

    return value(value, shift), lower


@_primitive(types.none)
def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])


@_primitive(types.int64)
def take_ticket(builder: Any, counters: Any, index: Any) -> Any:
    """Raise one of the int64 counters at a pointer atomically, and return its value before."""
    counter = builder.gep(builder.bitcast(counters, index.type.as_pointer()), [index])
    return builder.atomic_rmw("add", counter, index.type(1), "monotonic")
