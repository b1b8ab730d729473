"""A network of numbered labels, checked against the shapes of its operands."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.subscripts import Labels, Subscripts, parse_equation

Term = tuple[int, ...]
Shape = tuple[int, ...]

BROADCAST = -1
"""In place of a label: an axis of extent 1 whose label is longer in another operand."""

MAX_AXES = 64  # NumPy's limit


@dataclass(frozen=True)
class Network:
    """Labels index `sizes`, and none occurs twice in a term."""

    inputs: tuple[Term, ...]
    output: Term
    sizes: Shape

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.output)

    @property
    def is_empty(self) -> bool:
        """Whether some extent is zero, so that the result holds only zeros or nothing."""
        return 0 in self.sizes


@dataclass(frozen=True)
class Expression:
    """A network and how the caller's operands map onto it."""

    network: Network
    names: Labels
    shapes: tuple[Shape, ...]
    axes: tuple[Term, ...]
    """The label of each axis of each operand. Diagonals repeat a label."""

    @cached_property
    def folded(self) -> tuple[int, ...]:
        """The operands with a diagonal or a broadcast axis."""
        terms = zip(self.axes, self.network.inputs)
        return tuple(i for i, (axes, term) in enumerate(terms) if axes != term)


@dataclass(frozen=True)
class _EllipsisAxis:
    from_end: int

    def __repr__(self) -> str:
        return f"...[{-self.from_end}]"


def build_expression(subscripts: str | Subscripts, shapes: Sequence[Shape]) -> Expression:
    """Apply `numpy.einsum`'s rules to the labels, or say which of them is broken."""
    if isinstance(subscripts, str):
        subscripts = parse_equation(subscripts)
    if len(subscripts.inputs) != len(shapes):
        raise InputError(
            f"the equation has terms for {len(subscripts.inputs)} operands "
            f"but {len(shapes)} were given"
        )
    terms = [_expand(labels, shapes[i], i) for i, labels in enumerate(subscripts.inputs)]
    sizes = _extents(terms, shapes)
    number = {name: label for label, name in enumerate(sizes)}
    axes = tuple(
        tuple(number[name] if n == sizes[name] else BROADCAST for name, n in zip(term, shape))
        for term, shape in zip(terms, shapes)
    )
    inputs = tuple(tuple(x for x in dict.fromkeys(term) if x != BROADCAST) for term in axes)
    output = tuple(number[name] for name in _output(subscripts.output, terms))
    if len(output) > MAX_AXES:
        raise InputError(f"the result would have {len(output)} axes; NumPy allows {MAX_AXES}")
    network = Network(inputs, output, tuple(sizes.values()))
    return Expression(network, tuple(sizes), tuple(shapes), axes)


def fold(axes: Term, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The shape and strides of the view of an operand that has one axis for each of its labels."""
    extents: dict[int, int] = {}
    merged: dict[int, int] = {}
    for label, extent, stride in zip(axes, shape, strides):
        if label != BROADCAST:
            extents[label], merged[label] = extent, merged.get(label, 0) + stride
    return tuple(extents.values()), tuple(merged.values())


def volume(term: Sequence[int], sizes: Sequence[int]) -> int:
    return math.prod([sizes[label] for label in term])


def dense_strides(shape: Sequence[int]) -> Shape:
    """C-order strides, in elements."""
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(reversed(strides))


def _expand(labels: Labels, shape: Shape, operand: int) -> Labels:
    at = next((i for i, label in enumerate(labels) if label is ...), None)
    named = len(labels) - (at is not None)
    if named > len(shape) or (at is None and named != len(shape)):
        raise InputError(
            f"operand {operand} has shape {shape}, so {len(shape)} axes, "
            f"but {named} labels: {list(labels)}"
        )
    if at is None:
        return labels
    hidden = (_EllipsisAxis(i) for i in range(len(shape) - named, 0, -1))
    return (*labels[:at], *hidden, *labels[at + 1 :])


def _extents(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    seen_in: dict[Hashable, int] = {}
    for operand, (term, shape) in enumerate(zip(terms, shapes)):
        own: dict[Hashable, int] = {}
        for name, extent in zip(term, shape):
            if not 0 <= extent < 2**63:
                raise InputError(
                    f"index {name!r} of operand {operand} needs a size from 0 to 2^63 - 1"
                )
            if own.setdefault(name, extent) != extent:
                raise InputError(
                    f"index {name!r} has sizes {own[name]} and {extent} in operand {operand}; "
                    "a diagonal needs equal sizes"
                )
            if sizes.get(name, 1) == 1:
                sizes[name], seen_in[name] = extent, operand
            elif extent not in (1, sizes[name]):
                raise InputError(
                    f"index {name!r} has size {sizes[name]} in operand {seen_in[name]} "
                    f"but size {extent} in operand {operand}"
                )
    return sizes


def _output(given: Labels | None, terms: Sequence[Labels]) -> Labels:
    counts = Counter(name for term in terms for name in term)
    rank = sum(isinstance(name, _EllipsisAxis) for name in counts)
    hidden = tuple(_EllipsisAxis(i) for i in range(rank, 0, -1))
    if given is None:
        once: list[Any] = [name for name, n in counts.items() if n == 1 and name not in hidden]
        try:
            return (*hidden, *sorted(once))
        except TypeError:
            raise InputError(
                f"the open labels {once!r:.200} cannot be sorted; give the output's labels"
            ) from None
    if hidden and ... not in given:
        raise InputError(
            f"'...' stands for {rank} axes in the operands, so the output needs it too"
        )
    for name, count in Counter(given).items():
        if count > 1:
            raise InputError(f"index {name!r} occurs {count} times in the output")
        if name is not ... and name not in counts:
            raise InputError(f"index {name!r} is in the output but in no operand")
    return tuple(x for name in given for x in (hidden if name is ... else (name,)))
