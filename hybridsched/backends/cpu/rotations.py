"""The inner product and the rotation of two rows, in this processor's vector registers.

Rows are as `model/blocks/rows.py` has them. `plane` is the padded count of their real parts.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hybridsched.backends.cpu.vectors import Emitter

_LONG, _INT = ir.IntType(64), ir.IntType(32)


def _vectors(emit: Emitter, plane: Any) -> Any:
    return cgutils.for_range_slice(emit.builder, _LONG(0), plane, _LONG(emit.lanes))


def _total(emit: Emitter, value: Any) -> Any:
    builder, width = emit.builder, emit.lanes
    while width := width // 2:
        halves = (
            builder.shuffle_vector(value, value, ir.VectorType(_INT, width)(list(picks)))
            for picks in (range(width), range(width, 2 * width))
        )
        value = builder.fadd(*halves)
    return builder.extract_element(value, _INT(0))


@intrinsic
def real_dot(_: Any, p: Any, q: Any, plane: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, types.float64)
        total = emit.new_sum()
        with _vectors(emit, arguments[2]) as (at, _):
            emit.add_product(total, *(emit.load(emit.at(row, at)) for row in arguments[:2]))
        return _total(emit, builder.load(total))

    return types.float64(p, q, types.int64), generate


@intrinsic
def complex_dot(_: Any, p: Any, q: Any, plane: Any) -> Any:
    """The two parts of the sum of p times the conjugate of q."""
    result = types.UniTuple(types.float64, 2)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit, plane = Emitter(context, builder, types.float64), arguments[2]
        sums = [emit.new_sum() for _ in range(4)]
        with _vectors(emit, plane) as (at, _):
            a, b, c, d = (emit.load(emit.at(x, at, y)) for x in arguments[:2] for y in (0, plane))
            for place, factors in zip(sums, ((a, c), (b, d), (b, c), (a, d))):
                emit.add_product(place, *factors)
        ac, bd, bc, ad = map(builder.load, sums)
        parts = builder.fadd(ac, bd), builder.fsub(bc, ad)
        return context.make_tuple(builder, result, [_total(emit, each) for each in parts])

    return result(p, q, types.int64), generate


def _rotation(parts: int) -> Any:
    @intrinsic
    def rotate(_: Any, p: Any, q: Any, plane: Any, alpha: Any, real: Any, imaginary: Any) -> Any:
        """p becomes alpha p + beta q, and q becomes alpha q - conj(beta) p."""

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            emit, plane = Emitter(context, builder, types.float64), arguments[2]
            c, x, y = map(emit.spread, arguments[3:])
            minus_x, minus_y = builder.fneg(x), builder.fneg(y)
            # For each result, its other factors and the places of what they multiply.
            terms: list[list[tuple[Any, int]]] = [[(x, 1)], [(minus_x, 0)]]
            if parts == 2:
                terms = [[(x, 2), (minus_y, 3)], [(x, 3), (y, 2)]]
                terms += [[(minus_x, 0), (minus_y, 1)], [(minus_x, 1), (y, 0)]]
            with _vectors(emit, plane) as (at, _):
                places = [emit.at(row, at, z) for row in arguments[:2] for z in (0, plane)[:parts]]
                values = [emit.load(each) for each in places]
                for place, own, others in zip(places, values, terms):
                    total = builder.fmul(c, own)
                    for factor, other in others:
                        total = emit.multiply_add(factor, values[other], total)
                    emit.store(total, place)
            return context.get_dummy_value()

        return types.void(p, q, types.int64, *[types.float64] * 3), generate

    return rotate


rotate_real, rotate_complex = _rotation(1), _rotation(2)
