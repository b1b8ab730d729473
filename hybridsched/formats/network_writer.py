"""Writes a contraction and its operands as an .npz network."""

import contextlib
import json
import numbers
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.entries import plain_value
from hybridsched.formats.labels import read_subscripts
from hybridsched.formats.network_file import COMPACT_VERSION, FORMAT_VERSION
from hybridsched.formats.writing import write_npz
from hybridsched.model.dtypes import numeric_dtype
from hybridsched.model.network import Expression, build_expression
from hybridsched.model.subscripts import Subscripts, parse_equation, split_arguments
from hybridsched.storage.files import as_path


def save_network(path: str | os.PathLike[str], *arguments: Any, compact: bool = True) -> None:
    """Write `contract`'s arguments as an .npz network.

    With `compact=False`, block tensors are written as dense arrays with their charges, which
    plain NumPy can use. That keeps their elements and symmetry, but not their sectors or fusions.
    """
    from hybridsched.runtime.arrays import as_operands, is_cupy, on_host

    file = as_path(path)
    if file.suffix.lower() != ".npz":
        raise InputError(f"{file}: save_network writes a file whose name ends in .npz")
    subscripts, values = split_arguments(arguments)
    operands = as_operands(values)
    entries = network_entries(checked_labels(subscripts, operands), operands, compact)
    write_npz(file, ((key, on_host(x) if is_cupy(x) else x) for key, x in entries))


def checked_labels(subscripts: str | Subscripts, operands: Sequence[Any]) -> dict[str, Any]:
    """The entries that name the indices, as a JSON file holds them."""
    for number, operand in enumerate(operands):
        numeric_dtype(operand.dtype, f"operand {number}")
    expression = build_expression(subscripts, [each.shape for each in operands])
    return _label_entries(subscripts, expression)


def network_entries(
    labels: Mapping[str, Any], operands: Sequence[Any], compact: bool
) -> Iterator[tuple[str, Any]]:
    from hybridsched.formats.charged import charged_entries
    from hybridsched.formats.compact import compact_entries
    from hybridsched.runtime.blocks.tensor import BlockTensor

    compact = compact and any(isinstance(each, BlockTensor) for each in operands)
    yield "format_version", COMPACT_VERSION if compact else FORMAT_VERSION
    yield from _as_text(labels).items()
    for number, operand in enumerate(operands):
        if not isinstance(operand, BlockTensor):
            yield f"t{number}", operand
        elif compact:
            yield from compact_entries(operand, f"t{number}_")
        else:
            yield from charged_entries(operand, number)


def _as_text(labels: Mapping[str, Any]) -> dict[str, str]:
    return {key: x if isinstance(x, str) else json.dumps(x) for key, x in labels.items()}


def _label_entries(subscripts: str | Subscripts, expression: Expression) -> dict[str, Any]:
    """The caller's own labels where a file gives them back unchanged, and numbers otherwise."""
    if isinstance(subscripts, str):
        entries, subscripts = {"equation": subscripts}, parse_equation(subscripts)
    else:
        entries = _listed(subscripts, {})
    with contextlib.suppress(InputError):
        values = {key: plain_value(np.array(text)) for key, text in _as_text(entries).items()}
        if read_subscripts(json.loads(json.dumps(values))) == subscripts:
            return entries
    labels = dict.fromkeys(label for term in subscripts.inputs for label in term)
    output = subscripts.output
    if output is None:  # numbers may sort in another order than the labels
        names = [expression.names[label] for label in expression.network.output]
        output = tuple(label for label in (..., *names) if label in labels)
    numbered = {label: number for number, label in enumerate(labels) if label is not ...}
    return _listed(Subscripts(subscripts.inputs, output), numbered)


def _listed(subscripts: Subscripts, numbered: Mapping[Hashable, int]) -> dict[str, Any]:
    def spelled(label: Hashable) -> int | str:
        label = numbered.get(label, label)
        if isinstance(label, numbers.Integral):
            return int(label)
        return "..." if label is ... else str(label)

    entries: dict[str, Any] = {"inputs": [list(map(spelled, x)) for x in subscripts.inputs]}
    if subscripts.output is not None:
        entries["output"] = list(map(spelled, subscripts.output))
    return entries
