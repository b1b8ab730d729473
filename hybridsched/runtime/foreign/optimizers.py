"""Paths from the trees, reports and optimizers of cotengra and opt_einsum."""

import numbers
import string
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.network import Shape, build_expression
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.planning.tree import SlicedPath
from hybridsched.runtime.foreign.quimb_networks import spelled_out
from hybridsched.runtime.recent import Recent

_FIRST_EXOTIC_SYMBOL = 0x4E00
_searched = Recent(256)


def plain_arguments(
    arguments: Sequence[Any], optimize: Any, are_shapes: bool = False
) -> tuple[Sequence[Any], Any]:
    """With a quimb network spelled out, and `as_path`. With `are_shapes`, lists stand for such."""
    arguments = spelled_out(arguments)
    if isinstance(optimize, str | tuple | list | bool | None):
        return arguments, optimize
    subscripts, values = split_arguments(arguments)
    if are_shapes:
        values = [SimpleNamespace(shape=x) if is_shape(x) else x for x in values]
    return arguments, as_path(optimize, subscripts, values)


def as_path(optimize: Any, subscripts: str | Subscripts, values: Sequence[Any]) -> Any:
    """Anything that is none of those comes back as it is. An optimizer runs once for a network."""
    if hasattr(optimize, "get_path"):
        return _of_tree(optimize, len(values))
    if hasattr(optimize, "contraction_list") and hasattr(optimize, "path"):
        return optimize.path
    if not callable(optimize):
        return optimize
    key = id(optimize), subscripts, *(shapes := shapes_of(values))
    if (known := _searched.get(key)) is None:
        known = _searched.remember(key, (optimize, _search(optimize, subscripts, shapes)), 0)
    return known[1]


def shapes_of(values: Sequence[Any]) -> list[Shape]:
    return [tuple(x.shape) if hasattr(x, "shape") else np.shape(x) for x in values]


def is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(x, numbers.Integral) for x in value)


def _of_tree(tree: Any, operands: int) -> SlicedPath:
    if len(tree.inputs) != operands:
        raise InputError(f"the tree is for {len(tree.inputs)} operands, not {operands}")
    if any(getattr(x, "project", None) is not None for x in tree.sliced_inds.values()):
        raise InputError("the tree projects an index, which a path cannot; index the operands")
    places = {name: (i, axis) for i, x in enumerate(tree.inputs) for axis, name in enumerate(x)}
    return SlicedPath.of(tree.get_path(), [places[name] for name in tree.sliced_inds])


def _search(optimizer: Any, subscripts: str | Subscripts, shapes: Sequence[Shape]) -> Any:
    network = build_expression(subscripts, shapes).network
    if len(shapes) <= 2:
        return "auto"
    letters = string.ascii_letters
    symbols = [
        letters[label] if label < len(letters) else chr(_FIRST_EXOTIC_SYMBOL + label)
        for label in range(len(network.sizes))
    ]
    *inputs, output = ([symbols[x] for x in term] for term in (*network.inputs, network.output))
    sizes = dict(zip(symbols, network.sizes))
    if hasattr(optimizer, "search"):
        return _of_tree(optimizer.search([*map(tuple, inputs)], tuple(output), sizes), len(shapes))
    return optimizer([*map(frozenset, inputs)], frozenset(output), sizes, None)
