"""Contractions of lazy arrays."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from hybridsched.cost.profile import Kind
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, result_dtype
from hybridsched.model.network import BROADCAST, Shape, build_expression
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.planning.formulas.formula import Product, product
from hybridsched.planning.tree import pairs_from_path
from hybridsched.runtime.lazy.array import Lazy, interned, lazy
from hybridsched.runtime.request import Options

_REORDERED_OPERANDS = 8


def contracted(
    subscripts: str | Subscripts, values: Sequence[Any], options: Options, out: Any = None
) -> Lazy:
    """An array as `out` is promoted with the operands."""
    inputs = tuple([_operand(value, i) for i, value in enumerate(values)])
    shapes, dtypes = tuple([x.shape for x in inputs]), tuple([x.dtype for x in inputs])
    if isinstance(out, np.ndarray) and options.dtype is None:
        options = replace(options, dtype=result_dtype(dtypes, None, out.dtype))
    what, dtype = _product(subscripts, shapes, dtypes, options)
    network = what.expression.network
    if network.is_empty:
        return lazy(np.broadcast_to(np.zeros((), dtype), network.shape))
    tokens = [each._token for each in inputs]
    key: Hashable = (what, dtype, *tokens)
    if len(inputs) <= _REORDERED_OPERANDS and isinstance(options.optimize, str):
        key = (options, dtype, *_in_any_order(what, tokens))
    return interned(key, what, network.shape, dtype, inputs)


def roots_of(
    arguments: Sequence[Any], options: Options, is_forced: bool = False, out: Any = None
) -> list[Lazy]:
    """The lazy arrays that are given, or their contraction. Without any, none unless forced."""
    if arguments and all(type(each) is Lazy for each in arguments):
        if options.dtype is not None or options.optimize != "auto":
            raise InputError(
                "dtype and optimize belong to the contract call that made a lazy array"
            )
        return list(arguments)
    subscripts, values = split_arguments(arguments)
    if is_forced or any(type(each) is Lazy for each in values):
        return [contracted(subscripts, values, options, out)]
    return []


def scaled(one: Lazy, other: Lazy) -> Lazy:
    if one.shape and other.shape:
        raise InputError(
            "a lazy array can be multiplied by a number or by an array without axes; "
            "use contract for any other product"
        )
    return contracted("...,...->...", (one, other), Options())


def _operand(value: Any, number: int) -> Lazy:
    if type(value) is Lazy:
        return value
    if isinstance(value, str):
        raise InputError(
            f"operand {number} is text; for a file, give hybridsched.lazy({value!r:.80})"
        )
    try:
        return lazy(value)
    except InputError as error:
        raise InputError(f"operand {number}: {error}") from None


@functools.lru_cache(maxsize=4096)
def _product(
    subscripts: str | Subscripts,
    shapes: tuple[Shape, ...],
    dtypes: tuple[DType, ...],
    options: Options,
) -> tuple[Product, DType]:
    expression = build_expression(subscripts, shapes)
    if not isinstance(options.optimize, str):
        pairs_from_path(options.optimize, len(shapes))
    only = None if options.device == "auto" else cast(Kind, options.device)
    nameless = replace(expression, names=tuple(range(len(expression.names))))
    what = product(nameless, options.optimize, only, options.memory_limit)
    return what, result_dtype(dtypes, options.dtype, None)


def _in_any_order(what: Product, tokens: Sequence[str]) -> list[Hashable]:
    """The same for a contraction whose operands are listed in another order."""
    expression, number = what.expression, {BROADCAST: BROADCAST}
    key: list[Hashable] = []
    for token, axes in sorted(zip(tokens, expression.axes)):
        key += token, tuple([number.setdefault(label, len(number)) for label in axes])
    return [*key, tuple([number[label] for label in expression.network.output])]
