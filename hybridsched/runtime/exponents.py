"""Contractions whose values would leave the range of their dtype: a mantissa and an exponent.

The tree runs in segments, between which each intermediate is scaled by a power of two, which is
exact. A segment is as long as its largest possible value allows.
"""

import contextlib
import decimal
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType, compute_dtype, numeric_dtype, result_dtype
from hybridsched.model.network import Expression, Shape, build_expression, volume
from hybridsched.model.routine import Cut, lengths, pieces, resized
from hybridsched.model.subscripts import Subscripts
from hybridsched.model.units import MIB
from hybridsched.planning.outer_cuts import cuts_to_fit
from hybridsched.planning.tapes import Segment, segment, steps_below
from hybridsched.planning.tree import Tree, build_tree
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Blocked, as_operands, delivered, is_cupy
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.conversion import has_blocks, in_blocks
from hybridsched.runtime.foreign.calls import contract_any
from hybridsched.runtime.foreign.dlpack import (
    detached,
    exported,
    first_library,
    imported,
    is_tracked,
)
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.path_cache import find_tree
from hybridsched.runtime.request import Options, check_result_fits
from hybridsched.runtime.segments import arguments_of, part_for

_NEAR_BITS = 4  # an array whose largest value is this close to 1 is not worth a scaled copy
_SHARE_OF_RANGE = 0.4  # the rest is for values far below the largest possible one
_FITS_ANYWHERE_BYTES = 64 * MIB


class Scaled(NamedTuple):
    """The value `mantissa * 10**exponent`. The largest magnitude in `mantissa` is from 1 to 10."""

    mantissa: Any
    exponent: int


class _Value(NamedTuple):
    """`array * 2**shift`."""

    array: Any
    shift: int
    bits: float
    """No element of the array is much above 2**bits: -inf for zeros, inf if any is not finite."""


def contract_scaled(
    subscripts: str | Subscripts, values: Sequence[Any], options: Options, log10: float = 0.0
) -> Scaled:
    """Of the contraction times `10**log10`."""
    library, tracked = first_library(values), is_tracked(values)
    operands = as_operands(detached(values))
    dtype = result_dtype([each.dtype for each in operands], options.dtype, None)
    dtype = compute_dtype(dtype) if dtype.kind in "fc" else np.dtype(float)
    if has_blocks(operands):
        as_operands(values)  # which refuses those that require a gradient
        return _of_blocks(subscripts, in_blocks(subscripts, operands), options, dtype, log10)
    expression = build_expression(subscripts, [each.shape for each in operands])
    network, devices = expression.network, functools.partial(placement.usable_devices, options)
    check_result_fits(network, dtype, this_machine().total_bytes, "this machine")
    tree = find_tree(network, dtype, options, devices, False)
    arrays = [y if is_tracked([y]) else flat.bare(x) for x, y in zip(operands, values)]
    cuts = _cuts(tree, network.sizes, dtype, options)
    mantissa, exponent = _decimal(_summed(expression, tree, arrays, cuts, options, dtype), log10)
    if tracked:
        return Scaled(mantissa, exponent)
    mantissa = delivered(placement.result_home(operands, None), flat.bare(mantissa))
    return Scaled(exported(mantissa, library) if library else mantissa, exponent)


def is_zero(array: Any) -> bool:
    return bool(_largest(array) == 0)


def _of_blocks(
    subscripts: str | Subscripts,
    operands: Sequence[Any],
    options: Options,
    dtype: DType,
    log10: float,
) -> Scaled:
    from hybridsched.model.blocks.structure import Structure
    from hybridsched.runtime.blocks.batch import Batch, make_request
    from hybridsched.runtime.blocks.uncharged import uncharged_operands

    devices = functools.partial(placement.usable_devices, options)
    batch = Batch([make_request(subscripts, operands, options)], options, devices, False)
    network = batch.networks[0]
    tree = build_tree(network.expression.network, batch.paths[0])
    plain = uncharged_operands(batch, operands)
    made, exponent = _decimal(_summed(network.expression, tree, plain, (), options, dtype), log10)
    if not network.result_legs:
        return Scaled(made, exponent)
    structure = Structure(network.result_legs, network.total, made._structure.sectors)
    return Scaled(made._make(structure, made._data), exponent)


def _cuts(tree: Tree, sizes: Shape, dtype: DType, options: Options) -> tuple[Cut, ...]:
    """What waits between segments gets half of the budget."""
    nbytes = 4 * sum(volume(term, sizes) for term in tree.terms[tree.leaves : -1]) * dtype.itemsize
    if nbytes <= min(options.memory_limit or math.inf, _FITS_ANYWHERE_BYTES):
        return ()
    room = min(device.memory_bytes for device in placement.usable_devices(options))
    return cuts_to_fit(tree, sizes, room / 2 / dtype.itemsize).cuts


def _summed(
    expression: Expression,
    tree: Tree,
    arrays: Sequence[Any],
    cuts: Sequence[Cut],
    options: Options,
    dtype: DType,
) -> _Value:
    if options.memory_limit and len(tree.steps) > 1:
        options = replace(options, memory_limit=max(options.memory_limit // 2, 1))
    network, total, shift = expression.network, None, None
    if not cuts:
        return _Evaluation(expression, tree, network.sizes, options, dtype).run(arrays)
    zeros = []
    for piece in pieces(cuts):
        parts = [part_for(x, axes, cuts, piece) for x, axes in zip(arrays, expression.axes)]
        sizes = resized(network.sizes, cuts, lengths(piece))
        term, own, bits = _Evaluation(expression, tree, sizes, options, dtype).run(parts)
        with _on_its_device(term := flat.bare(term)):
            if total is None:
                total = _zeros(term, network.shape)
            if bits > -math.inf:
                if shift is None or own > shift:
                    total, shift = _shifted(total, 0 if shift is None else shift - own), own
                view = part_for(total := flat.bare(total), network.output, cuts, piece)
                view += _shifted(term, own - shift)
            elif is_tracked([term]):
                zeros.append((piece, term, own))
    for piece, term, own in zeros:  # which add only their gradients, and must not set the scale
        shift = own if shift is None else shift
        view = part_for(total, network.output, cuts, piece)
        view += _shifted(term, own - shift)
    return _normalised(total, shift or 0)


class _Evaluation:
    def __init__(
        self, expression: Expression, tree: Tree, sizes: Shape, options: Options, dtype: DType
    ) -> None:
        self._expression, self._tree, self._sizes = expression, tree, sizes
        self._options, self._dtype, self._limits = options, dtype, np.finfo(dtype)
        self._values: dict[int, _Value] = {}
        self._growth: dict[int, float] = {}
        """For each step's node, the bits by which its sum may exceed its terms."""

    def run(self, arrays: Sequence[Any]) -> _Value:
        tree, values, bound = self._tree, self._values, dict[int, float]()
        distinct = {id(each): each for each in arrays}
        scaled = {key: _normalised(each, 0) for key, each in distinct.items()}
        values.update(enumerate([scaled[id(each)] for each in arrays]))
        if not tree.steps:
            whole = replace(tree, terms=(*tree.terms, tree.output))
            return self._contracted(Segment(1, (0,), ()), whole)[0]
        for step in tree.execution_order(self._sizes):
            node, pair = tree.leaves + step, tree.steps[step]
            summed = set(tree.involved(step)).difference(tree.terms[node])
            self._growth[node] = math.log2(max(volume([*summed], self._sizes), 1))
            for child in (*sorted(pair, key=lambda x: -bound.get(x, 0)), None):
                parts = (max(values[x].bits, 0) if x in values else bound[x] for x in pair)
                bound[node] = self._growth[node] + sum(parts)
                if child is None or bound[node] <= _SHARE_OF_RANGE * self._limits.maxexp:
                    break
                self._make(child)
        return self._make(len(tree.terms) - 1)

    def _make(self, node: int) -> _Value:
        """A segment whose result may have lost digits to underflow runs again, in halves."""
        tree, values, limits = self._tree, self._values, self._limits
        while node not in values:
            part = segment(tree, node, values)
            value, bits = self._contracted(part, tree)
            inner = steps_below(tree, node, values)
            sources = [values[x].bits for x in part.sources]
            # An underflow loses at most the least normal number, times what follows it.
            lost = limits.minexp + sum([self._growth[x] for x in inner])
            lost += sum([max(x, 0) for x in sources])
            is_settled = len(inner) == 1 or not all(map(math.isfinite, sources))
            if is_settled or lost + limits.nmant <= bits < math.inf:
                for source in part.sources:
                    del values[source]
                values[node] = value
            else:
                del value
                self._make(_half_way(tree, inner))
        return values[node]

    def _contracted(self, part: Segment, tree: Tree) -> tuple[_Value, float]:
        """And the bits of the result before it was scaled."""
        subscripts, options = arguments_of(part, self._expression, tree, self._options, self._dtype)
        sources = [self._values[x] for x in part.sources]
        zeros = {i for i, each in enumerate(sources) if each.bits == -math.inf}
        arrays = [_beside_zeros(x.array) if zeros - {i} else x.array for i, x in enumerate(sources)]
        try:
            made = contract_any(_renumbered(subscripts), arrays, options)
        except MemoryLimitError as error:
            raise MemoryLimitError(f"{error}; strip_exponent needs twice that") from None
        shift = sum(each.shift for each in sources)
        value = _normalised(made, shift)
        return value, value.bits + value.shift - shift


def _beside_zeros(array: Any) -> Any:
    """Its gradient is 0 even if the product's own has overflowed, as zeros have no scale."""
    if is_tracked([array]):
        array = array.view_as(array)
        array.register_hook(lambda gradient: gradient.masked_fill(gradient.isnan(), 0))
    return array


def _half_way(tree: Tree, inner: Sequence[int]) -> int:
    """The node that has closest to half of these below it. The first is above all the others."""
    below: dict[int, int] = {}
    for node in reversed(inner):
        below[node] = 1 + sum([below.get(x, 0) for x in tree.steps[node - tree.leaves]])
    return min(inner[1:], key=lambda node: abs(2 * below[node] - len(inner)))


def _renumbered(subscripts: Subscripts) -> Subscripts:
    """So that like segments, as along a chain, share a plan."""
    number: dict[Any, int] = {}
    terms = (*subscripts.inputs, subscripts.output or ())
    *inputs, output = (tuple([number.setdefault(x, len(number)) for x in term]) for term in terms)
    return Subscripts(tuple(inputs), output)


def _normalised(array: Any, shift: int) -> _Value:
    largest = _largest(array)
    if not 0 < largest < math.inf:
        return _Value(array, shift, -math.inf if largest == 0 else math.inf)
    bits = int(np.frexp(largest)[1])
    if abs(bits) <= _NEAR_BITS or _limits_of(array) is None:
        return _Value(array, shift, bits)
    return _Value(_shifted(array, -bits), shift + bits, 0)


def _decimal(value: _Value, log10: float) -> tuple[Any, int]:
    if value.bits == -math.inf and is_tracked([value.array]):  # its gradient has a scale
        bits, fraction = divmod(log10 * math.log2(10), 1)
        return _shifted(value.array * 2**fraction, value.shift + int(bits)), 0
    if not math.isfinite(value.bits):
        return value.array, 0
    with decimal.localcontext(prec=40, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
        factor = decimal.Decimal(2) ** value.shift * decimal.Decimal(10) ** decimal.Decimal(log10)
        exponent = (factor * decimal.Decimal(float(_largest(value.array, True)))).adjusted()
        with _on_its_device(value.array):
            return value.array * float(factor.scaleb(-exponent)), exponent


def _largest(array: Any, is_exact: bool = False) -> Any:
    """Of the real and imaginary parts or, if `is_exact`, of the magnitudes."""
    (array,) = imported(detached([array._data if isinstance(array, Blocked) else array]))
    if not (array := flat.bare(array)).size:
        return 0.0
    with _on_its_device(array):
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        ends = [end for x in ((abs(array),) if is_exact else parts) for end in (x.max(), x.min())]
        return np.abs(np.array([each.item() for each in ends], np.longdouble)).max()


def _limits_of(array: Any) -> Any:
    """None for integers and half precision, which no product of two takes out of range."""
    dtype = numeric_dtype(array.dtype, "an operand")
    return np.finfo(dtype) if dtype.kind in "fc" and dtype.itemsize > 2 else None


def _shifted(array: Any, bits: int) -> Any:
    """Times `2**bits`, by factors that the dtype and Python's floats can hold."""
    limits = _limits_of(array)
    most, bits = min(limits.maxexp, 1024) - 2, max(bits, 3 * limits.minexp)
    with _on_its_device(array):
        while bits:
            step = max(min(bits, most), -most)
            array, bits = array * 2.0**step, bits - step
    return array


def _zeros(like: Any, shape: Shape) -> Any:
    return like.new_zeros(shape) if hasattr(like, "new_zeros") else np.zeros_like(like, shape=shape)


def _on_its_device(array: Any) -> contextlib.AbstractContextManager[Any]:
    return array.device if is_cupy(array) else np.errstate(all="ignore")
