"""A vector of eight floats that kernels hold in a register, with arithmetic on it.

Attention over a few rows has loops too short for the compiler to vectorise. With a lane for each
head, every operation is one instruction, or two where vectors are narrower.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from maskrl.kernels.simd_math import LEAST_EXPONENT, TAYLOR

LANES = 8
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_MAY_FUSE = ("contract",)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("maskrl.lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def typer(_: Any) -> Callable[..., Any]:
        return lambda left, right: _LANES if left == right == _LANES else None

    def lower(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=_MAY_FUSE)

    type_callable(function)(typer)
    lower_builtin(function, _LanesType, _LanesType)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _load(_: Any, array: Any, offset: Any) -> Any:
    """Return the floats from an offset on, which counts through the whole array in C order."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return (_LANES(array, numba.intp), lower) if _is_flat(array) else None


def _store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector where `load` reads one."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return (numba.void(array, numba.intp, _LANES), lower) if _is_flat(array) else None


def _splat(_: Any, value: Any) -> Any:
    """Return a number in every lane."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, _FLOATS(None), _INTEGERS(None))

    return _LANES(numba.float32), lower


def _maximum(_: Any, left: Any, right: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _LANES(_LANES, _LANES), lower


def _exp(_: Any, vector: Any) -> Any:
    """Do as `simd_math.exp`, for values up to 0. NaN stays NaN."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (values,) = arguments
        least = _constant(LEAST_EXPONENT)
        values = builder.select(builder.fcmp_ordered("<", values, least), least, values)
        power = builder.fmul(values, _constant(1 / math.log(2)))
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        rint = cgutils.get_or_insert_function(builder.module, kind, f"llvm.rint.v{LANES}f32")
        whole = builder.call(rint, [power])
        rest = builder.fsub(power, whole)
        series = _constant(TAYLOR[1])
        for coefficient in TAYLOR[2:]:
            product = builder.fmul(series, rest, flags=_MAY_FUSE)
            series = builder.fadd(product, _constant(coefficient), flags=_MAY_FUSE)
        # Adding 1.5 * 2 ** 23 leaves a whole number in the lowest bits, and is defined for NaN.
        bits = builder.bitcast(builder.fadd(whole, _constant(1.5 * 2**23 + 127)), _INTEGERS)
        scale = builder.bitcast(builder.shl(bits, _INTEGERS([23] * LANES)), _FLOATS)
        return builder.fmul(series, scale)

    return _LANES(_LANES), lower


def _constant(value: Any) -> Any:
    return _FLOATS([float(value)] * LANES)


def _is_flat(array: Any) -> bool:
    return array.dtype == numba.float32 and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _FLOATS.as_pointer())


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
splat: Any = intrinsic(_splat)
maximum: Any = intrinsic(_maximum)
exp: Any = intrinsic(_exp)
