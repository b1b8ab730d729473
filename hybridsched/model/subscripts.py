"""Reads the two ways of writing a contraction: an equation, or operands between label lists."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from hybridsched.errors import InputError, InputTypeError

Labels = tuple[Hashable, ...]

# Only these: generated equations use every code point as a label, exotic spaces included.
_SPACES = str.maketrans("", "", " \t\r\n\u00a0")


@dataclass(frozen=True)
class Subscripts:
    """The caller's labels. `...` stands for an ellipsis, and an output of None is implicit."""

    inputs: tuple[Labels, ...]
    output: Labels | None


def parse_equation(equation: str) -> Subscripts:
    left, arrow, right = equation.translate(_SPACES).partition("->")
    inputs = tuple(_parse_term(term) for term in left.split(","))
    return Subscripts(inputs, _parse_term(right) if arrow else None)


def split_arguments(arguments: Sequence[Any]) -> tuple[str | Subscripts, Sequence[Any]]:
    """Separate the operands from a hashable form of the subscripts."""
    if len(arguments) < 2:
        raise InputError(
            "give an equation and its operands, or each operand followed by a list of its labels"
        )
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    paired = len(arguments) // 2 * 2
    inputs = tuple(
        _label_list(labels, f"operand {i}") for i, labels in enumerate(arguments[1:paired:2])
    )
    output = _label_list(arguments[-1], "the output") if len(arguments) > paired else None
    return Subscripts(inputs, output), arguments[:paired:2]


def _parse_term(term: str) -> Labels:
    before, dots, after = term.partition("...")
    for character in before + after:
        if character == ".":
            raise InputError(f"the term {term!r} has a '.' that is not part of a single '...'")
        if character.isascii() and not character.isalpha():
            raise InputError(
                f"the term {term!r} has {character!r} where a letter should be; "
                "an equation looks like 'ab,bc->ac'"
            )
    return (*before, ..., *after) if dots else tuple(before)


def _label_list(labels: Any, owner: str) -> Labels:
    try:
        result = tuple(labels.tolist() if hasattr(labels, "tolist") else labels)
        hash(result)
    except TypeError:
        raise InputTypeError(
            f"the labels of {owner} must be a list of hashable values, not {labels!r:.80}"
        ) from None
    if sum(label is ... for label in result) > 1:
        raise InputError(f"the labels of {owner} have more than one ellipsis")
    return result
