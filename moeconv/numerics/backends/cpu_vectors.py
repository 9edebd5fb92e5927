"""Vectors of 16 int32 or float32 lanes for numba. LLVM lowers them to whatever SIMD the CPU has.

Arithmetic, comparisons, `min` and `max` work lane by lane, and a plain number stands for 16 of itself. Nothing is fused
or reordered, so every rounding is as written. Loads and stores check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_INT, _FLOAT = ir.IntType(32), ir.FloatType()


class _Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


_INTS, _FLOATS = _Vector(types.int32), _Vector(types.float32)


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _lanes_of(_FLOAT if vector == _FLOATS else _INT))


def _lanes_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def _holding(number: Any) -> _Vector:
    return _FLOATS if isinstance(number, types.Float) else _INTS


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _Vector)), None)


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: Any) -> Any:
    if kind == vector:
        return value
    empty = context.get_value_type(vector)(None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, vector.element), _INT(0))
    return builder.shuffle_vector(first, empty, _lanes_of(_INT)(None))


def _operation(function: Any, emit: Callable[[Any, bool, Any, Any], Any], result: _Vector | None = None) -> None:
    """`emit` gets the builder, whether the lanes are floats, and both operands."""

    def typer(left: Any, right: Any) -> Any:
        return (vector := _first_vector(left, right)) and (result or vector)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _first_vector(*signature.args)
        operands = (_spread(context, builder, *each, vector) for each in zip(values, signature.args, strict=True))
        return emit(builder, vector == _FLOATS, *operands)

    type_callable(function)(lambda _: typer)
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *kinds)(lower)


def _instruction(for_ints: str, for_floats: str = "") -> Any:
    return lambda builder, floats, *operands: getattr(builder, for_floats if floats else for_ints)(*operands)


def _holds(builder: Any, floats: bool, relation: str, left: Any, right: Any) -> Any:
    return (builder.fcmp_ordered if floats else builder.icmp_signed)(relation, left, right)


def _comparison(relation: str) -> Any:
    return lambda builder, floats, *operands: builder.sext(
        _holds(builder, floats, relation, *operands), _lanes_of(_INT)
    )


def _choice(relation: str) -> Any:
    return lambda builder, floats, *operands: builder.select(_holds(builder, floats, relation, *operands), *operands)


_operation(operator.add, _instruction("add", "fadd"))
_operation(operator.sub, _instruction("sub", "fsub"))
_operation(operator.mul, _instruction("mul", "fmul"))
_operation(operator.truediv, _instruction("", "fdiv"))
_operation(operator.and_, _instruction("and_"))
_operation(operator.or_, _instruction("or_"))
_operation(operator.lshift, _instruction("shl"))
_operation(operator.rshift, _instruction("ashr"))
_operation(operator.lt, _comparison("<"), _INTS)
_operation(min, _choice("<"))
_operation(max, _choice(">"))


@intrinsic
def filled(_typing: Any, number: Any) -> Any:
    vector = _holding(number)
    return vector(number), lambda context, builder, _, values: _spread(context, builder, values[0], number, vector)


@intrinsic
def where(_typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`mask` is a comparison's result."""
    vector = _first_vector(chosen, other)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        options = (_spread(context, builder, values[at], signature.args[at], vector) for at in (1, 2))
        return builder.select(builder.trunc(values[0], _lanes_of(ir.IntType(1))), *options)

    return vector(mask, chosen, other), emit


def _conversion(instruction: str, target: _Vector) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(target))

    return intrinsic(lambda _typing, vector: (target(vector), emit))


from_bits, to_bits = _conversion("bitcast", _FLOATS), _conversion("bitcast", _INTS)
to_floats = _conversion("sitofp", _FLOATS)


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int = LANES) -> Any:
    first = builder.gep(_data(context, builder, kind, array), [at])
    return builder.bitcast(first, _lanes_of(context.get_data_type(kind.dtype), count).as_pointer())


@intrinsic
def load(_typing: Any, array: Any, at: Any) -> Any:
    """`at` counts items from the start of a contiguous array. Narrow integers are widened with zeros."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lanes = builder.load(_address(context, builder, array, *values), align=1)
        return builder.zext(lanes, _lanes_of(_INT)) if array.dtype.bitwidth < 32 else lanes

    return _holding(array.dtype)(array, types.intp), emit


@intrinsic
def store(_typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Narrow integers take each lane's low bits."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, *values[:2])
        narrow = array.dtype.bitwidth < 32
        builder.store(builder.trunc(values[2], address.type.pointee) if narrow else values[2], address, align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_nibbles(_typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Into 8 bytes, with the even lanes low."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, words = _address(context, builder, array, values[0], values[1], LANES // 2), ir.IntType(16)
        pairs = builder.bitcast(builder.trunc(values[2], _lanes_of(ir.IntType(8))), _lanes_of(words, LANES // 2))
        joined = builder.or_(pairs, builder.lshr(pairs, pairs.type(4)))
        builder.store(builder.trunc(joined, address.type.pointee), address, align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def look_up(_typing: Any, table: Any, codes: Any, at: Any) -> Any:
    """The floats that the bytes from `at` stand for. Each item of `table` holds one byte's: one, or two."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        items, data = _data(context, builder, table, values[0]), _data(context, builder, codes, values[1])
        count = LANES * 32 // table.dtype.bitwidth
        result = _lanes_of(context.get_data_type(table.dtype), count)(None)
        for lane in range(count):
            code = builder.load(builder.gep(data, [builder.add(values[2], values[2].type(lane))]))
            item = builder.load(builder.gep(items, [builder.zext(code, _INT)]))
            result = builder.insert_element(result, item, _INT(lane))
        return builder.bitcast(result, _lanes_of(_FLOAT))

    return _FLOATS(table, codes, types.intp), emit


@intrinsic
def largest(_typing: Any, vector: Any) -> Any:
    """Of integer lanes."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(_INT, [values[0].type])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.smax.v16i32"), values
        )

    return types.int32(vector), emit


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    """Of float lanes, in any order."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, values[0].type])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.fadd.v16f32")
        return builder.call(function, [_FLOAT(-0.0), *values], fastmath=("reassoc",))

    return types.float32(vector), emit
