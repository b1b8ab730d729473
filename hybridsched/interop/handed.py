"""Runs networks that come with their paths, many of them small and met only once."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.network import Expression, build_expression, volume
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tree import Pairs, build_tree, path_from_pairs
from hybridsched.runtime.arrays import is_cupy
from hybridsched.runtime.calls import bind, layout_of
from hybridsched.runtime.contracting import contract_other
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import parse_options

Runner = Callable[[Sequence[Any]], Any]

# Planning, for a network and for each step; and NumPy on one core, which is all that is sure.
_PLAN_S, _PLAN_STEP_S = 1e-3, 1.5e-4
_MULTIPLY_ADDS_PER_S, _ELEMENTS_PER_S = 2e10, 3e8
_UNPLANNED_MULTIPLY_ADDS = 2**17  # a plan saves a product this small less than it costs to call

_plain_types: set[type] = {np.ndarray}
_runners = Recent(8192)


class Handed(NamedTuple):
    subscripts: Subscripts
    pairs: Pairs
    in_numpy: Runner
    """How its owner would have run it."""


def known_runner(name: Hashable, arrays: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """What `run_handed` has used for this name and layout, or None. This runs in every call."""
    if _plain_types.issuperset(map(type, arrays)):
        return _runners.get((name, layout_of(arrays, None)[1], *options.values()))
    return None


def run_handed(
    name: Hashable,
    network: Handed,
    arrays: Sequence[Any],
    options: Mapping[str, Any],
    strips: bool = False,
) -> Any:
    """NumPy runs a small network until a plan would have paid for itself."""
    parsed = parse_options(None, path_from_pairs(network.pairs), **options)
    _plain_types.update([type(each) for each in arrays if is_cupy(each)])
    if strips or not _plain_types.issuperset(map(type, arrays)):
        made = contract_other(network.subscripts, arrays, parsed, None, strips)
        return (_array(made.mantissa), float(made.exponent)) if strips else _array(made)
    key = name, layout_of(arrays, None)[1], *options.values()

    def planned(values: Sequence[Any]) -> Any:
        call = bind(network.subscripts, parsed, values, None)[0]
        return _runners.remember(key, lambda x: _array(call(x, None)), 0)(values)

    dtype, is_free = arrays[0].dtype, parsed.device != "gpu" and not parsed.memory_limit
    is_alike = all(type(each) is np.ndarray and each.dtype == dtype for each in arrays)
    if not (is_free and is_alike and dtype in BLAS_DTYPES):
        return planned(arrays)
    expression = build_expression(network.subscripts, [each.shape for each in arrays])
    runner = _one_product(expression) or _until_repaid(expression, network, planned)
    return _runners.remember(key, runner, 0)(arrays)


def _until_repaid(expression: Expression, network: Handed, planned: Runner) -> Runner:
    tree, sizes = build_tree(expression.network, network.pairs), expression.network.sizes
    left_s = (_PLAN_S + _PLAN_STEP_S * len(network.pairs)) / 2
    elements = sum(volume(term, sizes) for term in tree.terms)
    if (
        tree.multiply_adds(sizes) > left_s * _MULTIPLY_ADDS_PER_S
        or elements > left_s * _ELEMENTS_PER_S
    ):
        return planned

    def run(arrays: Sequence[Any]) -> Any:
        nonlocal left_s
        if left_s <= 0:
            return planned(arrays)
        start_s = perf_counter()
        made = network.in_numpy(arrays)
        left_s -= perf_counter() - start_s
        return made

    return run


def _one_product(expression: Expression) -> Runner | None:
    """For two small operands of which each label is summed between them or is the result's."""
    inputs, output, sizes = (
        expression.network.inputs,
        expression.network.output,
        expression.network.sizes,
    )
    if len(inputs) != 2 or expression.folded or math.prod(sizes) > _UNPLANNED_MULTIPLY_ADDS:
        return None
    left, right = inputs
    if {*left} ^ {*right} != {*output}:
        return None
    rows, columns = ([label for label in term if label in output] for term in inputs)
    summed = [label for label in left if label in right]
    first, second = (*map(left.index, rows + summed),), (*map(right.index, summed + columns),)
    m, k, n = (volume(each, sizes) for each in (rows, summed, columns))
    shape, order = [sizes[x] for x in rows + columns], (*map((rows + columns).index, output),)

    def run(arrays: Sequence[Any]) -> Any:
        a, b = arrays
        made = a.transpose(first).reshape(m, k).dot(b.transpose(second).reshape(k, n))
        return made.reshape(shape).transpose(order)

    return run


def _array(result: Any) -> Any:
    """As `numpy.tensordot` gives a result without axes."""
    return np.asarray(result) if isinstance(result, np.generic) else result
