"""The innermost loops of the block kernels, written in this processor's vector registers."""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hybridsched.backends.cpu.intrinsics import constant, emit_prefetch

VECTORS = 3
"""A register tile's width. With its rows that makes 12 or 24 sums, and leaves a few registers."""

_LONG, _INT = ir.IntType(64), ir.IntType(32)


@functools.cache
def _registers() -> tuple[int, int]:
    """A vector's bytes, and the rows of a register tile."""
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:
        features = {}
    if features.get("avx512f"):
        return 64, 8
    if features.get("avx"):
        return 32, 4
    return 16, 8 if binding.get_process_triple().startswith(("aarch64", "arm64")) else 4


class Emitter:
    """Sees complex elements as pairs of real ones; offsets and counts are in those."""

    def __init__(self, context: Any, builder: Any, element: Any) -> None:
        real = getattr(element, "underlying_float", element)
        self.builder, self.parts = builder, element.bitwidth // real.bitwidth
        self.lanes, self._bits = _registers()[0] * 8 // real.bitwidth, real.bitwidth
        self._scalar = context.get_value_type(real)
        self._vector = ir.VectorType(self._scalar, self.lanes)
        self.zero = self._vector(None)

    def at(self, base: Any, *offsets: Any) -> Any:
        base = self.builder.bitcast(base, self._scalar.as_pointer())
        for offset in offsets:
            base = self.builder.gep(base, [_LONG(offset) if isinstance(offset, int) else offset])
        return base

    def times(self, value: Any, factor: int) -> Any:
        return self.builder.mul(value, _LONG(factor))

    def mask(self, count: Any, first: int) -> Any:
        """The lanes of the vector at `first` that lie before `count`."""
        places = ir.VectorType(_INT, self.lanes)([_INT(first + i) for i in range(self.lanes)])
        return self.builder.icmp_signed("<", places, self.spread(self.builder.trunc(count, _INT)))

    def load(self, address: Any, mask: Any = None) -> Any:
        address = self.builder.bitcast(address, self._vector.as_pointer())
        if mask is None:
            return self.builder.load(address, align=4)
        return self._call("masked.load", ".p0", self._vector, address, _INT(4), mask, self.zero)

    def store(self, value: Any, address: Any, mask: Any = None) -> None:
        address = self.builder.bitcast(address, self._vector.as_pointer())
        if mask is None:
            self.builder.store(value, address, align=4)
        else:
            self._call("masked.store", ".p0", ir.VoidType(), value, address, _INT(4), mask)

    def broadcast(self, address: Any) -> Any:
        return self.spread(self.builder.load(address))

    def new_sum(self) -> Any:
        place = cgutils.alloca_once(self.builder, self._vector)
        self.builder.store(self.zero, place)
        return place

    def add_product(self, place: Any, a: Any, b: Any) -> None:
        self.builder.store(self.multiply_add(a, b, self.builder.load(place)), place)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        return self._call("fmuladd", "", self._vector, a, b, total)

    def times_i(self, value: Any) -> Any:
        picks = [_INT(i - 1 if i % 2 else self.lanes + i + 1) for i in range(self.lanes)]
        negated = self.builder.fneg(value)
        return self.builder.shuffle_vector(value, negated, ir.VectorType(_INT, self.lanes)(picks))

    def case(self, value: Any, number: int) -> Any:
        return self.builder.if_then(self.builder.icmp_signed("==", value, _LONG(number)))

    def spread(self, value: Any) -> Any:
        first = self.builder.insert_element(
            ir.VectorType(value.type, self.lanes)(None), value, _INT(0)
        )
        return self.builder.shuffle_vector(first, first, ir.VectorType(_INT, self.lanes)(None))

    def _call(self, name: str, suffix: str, result: Any, *arguments: Any) -> Any:
        shape = ir.FunctionType(result, [each.type for each in arguments])
        name = f"llvm.{name}.v{self.lanes}f{self._bits}{suffix}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, shape, name), arguments
        )


@intrinsic
def tile_rows(_: Any, like: Any) -> Any:
    return constant(_registers()[1], like)


@intrinsic
def lanes(_: Any, like: Any) -> Any:
    """The elements in a vector."""
    return constant(_registers()[0] * 8 // like.dtype.bitwidth, like)


@intrinsic
def copy_vector(_: Any, target: Any, source: Any, count: Any) -> Any:
    """One whole vector is written, with zeros after the first `count` elements."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, target.dtype)
        mask = emit.mask(emit.times(arguments[2], emit.parts), 0)
        emit.store(emit.load(arguments[1], mask), arguments[0])
        return context.get_dummy_value()

    return types.void(target, source, types.int64), generate


@intrinsic
def turn_vector(_: Any, target: Any, source: Any) -> Any:
    """One vector of complex elements times i."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, target.dtype)
        emit.store(emit.times_i(emit.load(arguments[1])), arguments[0])
        return context.get_dummy_value()

    return types.void(target, source), generate


@intrinsic
def multiply_panels(_: Any, factors: Any, sizes: Any, out: Any, rows: Any, adds: Any) -> Any:
    """One register tile of a product, written or added to the `rows`, offsets from `out`.

    `factors` are a left strip, a right panel, and the place of the next strip, which is brought to
    the second cache meanwhile. `sizes` are the strip's pitch, the depth and the columns. A panel's
    rows are whole vectors, end to end, and a complex one is followed by i times itself. The last of
    the `rows` may repeat.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit, height = Emitter(context, builder, out.dtype), _registers()[1]
        left, right, ahead = cgutils.unpack_tuple(builder, arguments[0])
        pitch, depth, columns = (
            emit.times(x, emit.parts) for x in cgutils.unpack_tuple(builder, arguments[1])
        )

        def tile(vectors: int) -> None:
            sums = [[emit.new_sum() for _ in range(vectors)] for _ in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                emit_prefetch(builder, emit.at(ahead, emit.times(loop.index, height)), level=2)
                line = emit.times(loop.index, vectors * emit.lanes)
                panel = [emit.load(emit.at(right, line, j * emit.lanes)) for j in range(vectors)]
                for row, own in enumerate(sums):
                    value = emit.broadcast(emit.at(left, emit.times(pitch, row), loop.index))
                    for place, factor in zip(own, panel):
                        emit.add_product(place, value, factor)
            masks = [*[None] * (vectors - 1), emit.mask(columns, (vectors - 1) * emit.lanes)]
            starts = [builder.load(builder.gep(arguments[3], [_LONG(i)])) for i in range(height)]
            cells = [
                (place, emit.at(arguments[2], emit.times(start, emit.parts), j * emit.lanes), mask)
                for start, own in zip(starts, sums)
                for j, (place, mask) in enumerate(zip(own, masks))
            ]
            with builder.if_then(arguments[4]):
                for place, address, mask in cells:
                    builder.store(
                        builder.fadd(builder.load(place), emit.load(address, mask)), place
                    )
            is_whole = builder.icmp_signed("==", columns, _LONG(vectors * emit.lanes))
            with builder.if_else(is_whole) as branches:  # some processors mask stores slowly
                for branch, uses_masks in zip(branches, (False, True)):
                    with branch:
                        for place, address, mask in cells:
                            emit.store(builder.load(place), address, mask if uses_masks else None)

        width = builder.udiv(builder.add(columns, _LONG(emit.lanes - 1)), _LONG(emit.lanes))
        for vectors in range(1, VECTORS + 1):
            with emit.case(width, vectors):
                tile(vectors)
        return context.get_dummy_value()

    return types.void(factors, types.UniTuple(types.int64, 3), out, rows, types.boolean), generate


@intrinsic
def sum_lines(_: Any, targets: Any, lines: Any, weights: Any, sizes: Any) -> Any:
    """targets[j][i] = the sum over k of lines[k][first + i] * weights[k][j], for one or two j.

    `lines` holds addresses. `sizes` are the number of targets, the pitch of `weights`, the number
    of lines, `first`, and the count of i.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, weights.dtype)
        outs = cgutils.unpack_tuple(builder, arguments[0])
        columns, pitch, depth, *places = cgutils.unpack_tuple(builder, arguments[3])
        pitch, first, count = (emit.times(x, emit.parts) for x in (pitch, *places))
        vectors = 4 // emit.parts

        def group(outs: Sequence[Any], at: Any, masks: Sequence[Any]) -> None:
            sums = [[[emit.new_sum() for _ in range(emit.parts)] for _ in masks] for _ in outs]
            with cgutils.for_range(builder, depth) as loop:
                line = builder.load(builder.gep(arguments[1], [loop.index]))
                line = emit.at(builder.inttoptr(line, arguments[2].type), first, at)
                values = [emit.load(emit.at(line, v * emit.lanes), x) for v, x in enumerate(masks)]
                row = emit.at(arguments[2], builder.mul(loop.index, pitch))
                for j, own in enumerate(sums):
                    for part in range(emit.parts):
                        weight = emit.broadcast(emit.at(row, j * emit.parts + part))
                        for each, value in zip(own, values):
                            emit.add_product(each[part], value, weight)
            for out, own in zip(outs, sums):
                for v, (each, mask) in enumerate(zip(own, masks)):
                    total = builder.load(each[0])
                    if emit.parts == 2:
                        total = builder.fadd(total, emit.times_i(builder.load(each[1])))
                    emit.store(total, emit.at(out, at, v * emit.lanes), mask)

        step = vectors * emit.lanes
        groups, rest = builder.udiv(count, _LONG(step)), builder.urem(count, _LONG(step))
        for number in (1, 2):
            with emit.case(columns, number):
                with cgutils.for_range(builder, groups) as outer:
                    group(outs[:number], emit.times(outer.index, step), [None] * vectors)
                with builder.if_then(builder.icmp_signed("!=", rest, _LONG(0))):
                    masks = [emit.mask(rest, v * emit.lanes) for v in range(vectors)]
                    group(outs[:number], emit.times(groups, step), masks)
        return context.get_dummy_value()

    return types.void(targets, lines, weights, types.UniTuple(types.int64, 5)), generate
