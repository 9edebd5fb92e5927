"""Vectors of 16 int32 or float32 lanes for numba. LLVM lowers them to whatever SIMD the CPU has.

Arithmetic, comparisons, `min` and `max` work lane by lane, and a plain number stands for 16 of itself. Nothing is fused
or reordered, so every rounding is as written. Loads and stores check no bounds.

Numba calls an `@intrinsic` with the types of its arguments, and gets a signature and a function `emit`. It calls that
with the arguments' values, to write the instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_INT = ir.IntType(32)
_FLOAT = ir.FloatType()

# It gets LLVM's builder, whether the lanes are floats, and the two operands.
_EmitOperation = Callable[[Any, bool, Any, Any], Any]


class _VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


_INTS = _VectorType(types.int32)
_FLOATS = _VectorType(types.float32)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _llvm_vector(_FLOAT if vector_type == _FLOATS else _INT))


def _llvm_vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def _vector_type_for(number_type: Any) -> _VectorType:
    return _FLOATS if isinstance(number_type, types.Float) else _INTS


def _first_vector_type(*argument_types: Any) -> Any:
    for argument_type in argument_types:
        if isinstance(argument_type, _VectorType):
            return argument_type
    return None


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Any) -> Any:
    """Copy a number into every lane. A vector is returned as it is."""
    if value_type == vector_type:
        return value
    undefined = context.get_value_type(vector_type)(None)
    number = context.cast(builder, value, value_type, vector_type.element)
    in_first_lane = builder.insert_element(undefined, number, _INT(0))
    return builder.shuffle_vector(in_first_lane, undefined, _llvm_vector(_INT)(None))


def _define_operation(function: Any, emit: _EmitOperation, result_type: _VectorType | None = None) -> None:
    """Teach numba a binary operation on two vectors, or on a vector and a number."""

    def infer_type(left: Any, right: Any) -> Any:
        vector_type = _first_vector_type(left, right)
        if vector_type is None:
            return None
        return result_type or vector_type

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = _first_vector_type(*signature.args)
        left = _broadcast(context, builder, values[0], signature.args[0], vector_type)
        right = _broadcast(context, builder, values[1], signature.args[1], vector_type)
        return emit(builder, vector_type == _FLOATS, left, right)

    type_callable(function)(lambda _context: infer_type)
    lower_builtin(function, _VectorType, _VectorType)(lower)
    lower_builtin(function, _VectorType, types.Number)(lower)
    lower_builtin(function, types.Number, _VectorType)(lower)


def _instruction(for_ints: str = "", for_floats: str = "") -> _EmitOperation:
    """Return an operation that is a single instruction, given by the name of the builder's method."""

    def emit(builder: Any, floats: bool, left: Any, right: Any) -> Any:
        return getattr(builder, for_floats if floats else for_ints)(left, right)

    return emit


def _compare(builder: Any, floats: bool, relation: str, left: Any, right: Any) -> Any:
    if floats:
        return builder.fcmp_ordered(relation, left, right)
    return builder.icmp_signed(relation, left, right)


def _emit_less_than(builder: Any, floats: bool, left: Any, right: Any) -> Any:
    return builder.sext(_compare(builder, floats, "<", left, right), _llvm_vector(_INT))


def _emit_min(builder: Any, floats: bool, left: Any, right: Any) -> Any:
    return builder.select(_compare(builder, floats, "<", left, right), left, right)


def _emit_max(builder: Any, floats: bool, left: Any, right: Any) -> Any:
    return builder.select(_compare(builder, floats, ">", left, right), left, right)


_define_operation(operator.add, _instruction(for_ints="add", for_floats="fadd"))
_define_operation(operator.sub, _instruction(for_ints="sub", for_floats="fsub"))
_define_operation(operator.mul, _instruction(for_ints="mul", for_floats="fmul"))
_define_operation(operator.truediv, _instruction(for_floats="fdiv"))
_define_operation(operator.and_, _instruction(for_ints="and_"))
_define_operation(operator.or_, _instruction(for_ints="or_"))
_define_operation(operator.lshift, _instruction(for_ints="shl"))
_define_operation(operator.rshift, _instruction(for_ints="ashr"))
_define_operation(operator.lt, _emit_less_than, result_type=_INTS)
_define_operation(min, _emit_min)
_define_operation(max, _emit_max)


@intrinsic
def filled(_typing: Any, number: Any) -> Any:
    """Return a vector with the number in every lane."""
    vector_type = _vector_type_for(number)

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[0], number, vector_type)

    return vector_type(number), emit


@intrinsic
def where(_typing: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane. `mask` is the result of a comparison, and at least one of the choices is a vector."""
    vector_type = _first_vector_type(if_true, if_false)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        condition = builder.trunc(values[0], _llvm_vector(ir.IntType(1)))
        true_lanes = _broadcast(context, builder, values[1], signature.args[1], vector_type)
        false_lanes = _broadcast(context, builder, values[2], signature.args[2], vector_type)
        return builder.select(condition, true_lanes, false_lanes)

    return vector_type(mask, if_true, if_false), emit


def _conversion(instruction: str, result_type: _VectorType) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(result_type))

    return intrinsic(lambda _typing, vector: (result_type(vector), emit))


from_bits = _conversion("bitcast", _FLOATS)
to_bits = _conversion("bitcast", _INTS)
to_floats = _conversion("sitofp", _FLOATS)


def _data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def _vector_pointer(context: Any, builder: Any, array_type: Any, values: Any, count: int = LANES) -> Any:
    """Return a pointer to `count` items. `values` begins with the array and the index of the first."""
    array, index = values[:2]
    first_item = builder.gep(_data_pointer(context, builder, array_type, array), [index])
    return builder.bitcast(first_item, _llvm_vector(context.get_data_type(array_type.dtype), count).as_pointer())


@intrinsic
def load(_typing: Any, array: Any, index: Any) -> Any:
    """Load 16 items, counting `index` from the start of a contiguous array. Narrow integers are widened with zeros."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        lanes = builder.load(_vector_pointer(context, builder, array, values), align=1)
        if array.dtype.bitwidth < 32:
            return builder.zext(lanes, _llvm_vector(_INT))
        return lanes

    return _vector_type_for(array.dtype)(array, types.intp), emit


@intrinsic
def store(_typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store 16 items. An array of narrow integers takes each lane's low bits."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        pointer = _vector_pointer(context, builder, array, values)
        lanes = values[2]
        if array.dtype.bitwidth < 32:
            lanes = builder.trunc(lanes, pointer.type.pointee)
        builder.store(lanes, pointer, align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_nibbles(_typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store 16 codes of 4 bits in 8 bytes, with the even lanes in the low halves."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        pointer = _vector_pointer(context, builder, array, values, LANES // 2)
        lane_bytes = builder.trunc(values[2], _llvm_vector(ir.IntType(8)))
        pairs = builder.bitcast(lane_bytes, _llvm_vector(ir.IntType(16), LANES // 2))
        joined = builder.or_(pairs, builder.lshr(pairs, pairs.type(4)))
        builder.store(builder.trunc(joined, pointer.type.pointee), pointer, align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def look_up(_typing: Any, table: Any, codes: Any, index: Any) -> Any:
    """Return the 16 floats that the bytes from `index` on stand for. An item of `table` holds one byte's one or two."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        table_pointer = _data_pointer(context, builder, table, values[0])
        codes_pointer = _data_pointer(context, builder, codes, values[1])
        first_byte = values[2]
        byte_count = LANES * 32 // table.dtype.bitwidth
        items = _llvm_vector(context.get_data_type(table.dtype), byte_count)(None)
        for lane in range(byte_count):
            byte = builder.load(builder.gep(codes_pointer, [builder.add(first_byte, first_byte.type(lane))]))
            item = builder.load(builder.gep(table_pointer, [builder.zext(byte, _INT)]))
            items = builder.insert_element(items, item, _INT(lane))
        return builder.bitcast(items, _llvm_vector(_FLOAT))

    return _FLOATS(table, codes, types.intp), emit


@intrinsic
def largest(_typing: Any, vector: Any) -> Any:
    """Return the largest of 16 integer lanes."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(_INT, [values[0].type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.vector.reduce.smax.v16i32")
        return builder.call(function, values)

    return types.int32(vector), emit


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    """Return the sum of 16 float lanes, added in any order."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(_FLOAT, [_FLOAT, values[0].type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.vector.reduce.fadd.v16f32")
        return builder.call(function, [_FLOAT(-0.0), *values], fastmath=("reassoc",))

    return types.float32(vector), emit
