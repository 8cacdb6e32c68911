"""A vector of floats for Numba's kernels, which stays in registers.

LLVM vectorizes a plain loop with half of AVX-512's width, and keeps its sums in memory. These operations compile to
the widest instructions that the processor has. A number may stand for a vector of it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

# Numba's cache of compiled kernels is keyed by these features, so the number of lanes may depend on nothing else.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# A kernel holds four sums at once, which then take half of the registers.
LANES = 64 if "+avx512f" in _FEATURES else 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType(f"float32x{LANES}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _lane_by_lane(emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    """The signature and code of an intrinsic whose arguments are vectors or numbers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vectors = [
            value if kind == _vector else _spread(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(kinds, values, strict=True)
        ]
        return emit(builder, *vectors)

    return _vector(*kinds), generate


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *vectors: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, vectors)

    return emit


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a: _lane_by_lane(emit, a))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: _lane_by_lane(emit, a, b))


def _choose(builder: Any, a: Any, b: Any, if_greater: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), if_greater, otherwise)


def _as_operator(function: Any, operation: Any) -> None:
    @overload(function)
    def implement(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        return (lambda a, b: operation(a, b)) if _vector in (a, b) else None


_as_operator(operator.add, _binary(ir.IRBuilder.fadd))
_as_operator(operator.sub, _binary(ir.IRBuilder.fsub))
_as_operator(operator.mul, _binary(ir.IRBuilder.fmul))
_as_operator(operator.truediv, _binary(ir.IRBuilder.fdiv))

spread = _unary(lambda _, a: a)
rint = _unary(_llvm("rint"))
sqrt = _unary(_llvm("sqrt"))
absolute = _unary(_llvm("fabs"))
# Each gives `b` where `a` is NaN.
maximum = _binary(lambda builder, a, b: _choose(builder, a, b, a, b))
minimum = _binary(lambda builder, a, b: _choose(builder, b, a, a, b))
multiply_add = intrinsic(lambda _, a, b, c: _lane_by_lane(_llvm("fmuladd"), a, b, c))
where_greater = intrinsic(lambda _, a, b, yes, no: _lane_by_lane(_choose, a, b, yes, no))


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Any) -> Any:
    """Of item `values[1]` in the contiguous float32 array `values[0]`. Nothing checks the bounds."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, kind.as_pointer()), [index])


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, array: Any, row: Any) -> Any:
    """From an array [rows, LANES]."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, _VECTOR), align=4)

    return _vector(array, row), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values, _VECTOR), align=4)

    return types.void(array, row, vector), generate


@intrinsic  # type: ignore[untyped-decorator]
def item(_: Any, array: Any, index: Any) -> Any:
    """As `array.flat[index]`, without the test for a negative index, which would slow an inner loop."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, ir.FloatType()))

    return types.float32(array, index), generate
