"""Reads the entries that name indices: equation, inputs, output and sizes."""

import re
import reprlib
from collections.abc import Hashable, Mapping
from typing import Any

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.literals import parse_count
from hybridsched.formats.text import unique_keys
from hybridsched.model.network import Shape
from hybridsched.model.subscripts import Labels, Subscripts, parse_equation

LABEL_KEYS = ("equation", "inputs", "output")

# Not every Unicode space: generated labels use the exotic ones.
_SPACES = " \t\r\n\u00a0"
_WORD = re.compile(f"[^,{_SPACES}]+")


def read_subscripts(entries: Mapping[str, Any], allowance: Allowance | None = None) -> Subscripts:
    equation, listed, written = map(entries.get, LABEL_KEYS)
    if allowance:
        allowance.count(equation.count(",") + 1 if isinstance(equation, str) else 0)
        allowance.count(len(listed) if isinstance(listed, list) else 0)
    if equation is None:
        if listed is None:
            raise InputError("has neither 'equation' nor 'inputs'")
        subscripts = Subscripts(_inputs(listed), None)
    elif isinstance(equation, str):
        subscripts = parse_equation(equation)
        if listed is not None and _inputs(listed) != subscripts.inputs:
            raise InputError("'equation' and 'inputs' disagree; keep one of them")
    else:
        raise InputError(f"'equation' must be text like 'ab,bc->ac', not {reprlib.repr(equation)}")
    known: dict[str, Hashable] = {}
    for label in (label for term in subscripts.inputs for label in term):
        if known.setdefault(str(label), label) != label:
            raise InputError(f"the label {label} is written both as a number and as text")
    if written is None:
        return subscripts
    output = tuple(known.get(str(label), label) for label in _output(written, known))
    if subscripts.output not in (None, output):
        raise InputError("'equation' and 'output' disagree; keep one of them")
    return Subscripts(subscripts.inputs, output)


def read_shapes(sizes: Any, subscripts: Subscripts) -> tuple[Shape, ...]:
    if not isinstance(sizes, dict):
        raise InputError(f"'sizes' must map each label to its extent, not {reprlib.repr(sizes)}")
    extents = unique_keys(
        (key.strip(_SPACES), parse_count(extent, f"the size of {key!r}"))
        for key, extent in sizes.items()
    )
    for label in (label for term in subscripts.inputs for label in term):
        if label is ...:
            raise InputError("'sizes' cannot give the extents of '...'; name every axis")
        if str(label) not in extents:
            raise InputError(f"'sizes' has no extent for index {label!r}")
    return tuple(tuple(extents[str(label)] for label in term) for term in subscripts.inputs)


def _inputs(listed: Any) -> tuple[Labels, ...]:
    if not isinstance(listed, list) or not listed:
        raise InputError(f"'inputs' must be a list of label lists, not {reprlib.repr(listed)}")
    return tuple(_term(term, f"input {i}") for i, term in enumerate(listed))


def _output(written: Any, known: Mapping[str, Hashable]) -> Labels:
    if type(written) is int:
        return (written,)
    if isinstance(written, str) and (name := written.strip(_SPACES)) in known:
        if len(name) > 1 and not name.isdecimal() and all(letter in known for letter in name):
            raise InputError(f"the output {name!r} could be one label or several; write a list")
        return (name,)
    return _term(written, "the output")


def _term(term: Any, owner: str) -> Labels:
    if isinstance(term, str):
        words = _WORD.findall(term)
        term = words if len(words) != 1 or "->" in term else [*parse_equation(words[0]).inputs[0]]
    if not isinstance(term, list):
        raise InputError(f"{owner} must be a list of labels, not {reprlib.repr(term)}")
    labels = tuple(_label(label, owner) for label in term)
    if labels.count(...) > 1:
        raise InputError(f"{owner} has more than one '...'")
    return labels


def _label(label: Any, owner: str) -> Hashable:
    if label is ... or type(label) is int:
        return label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if isinstance(label, str) and (name := label.strip(_SPACES)):
        return ... if name == "..." else name
    raise InputError(f"{owner} has the label {reprlib.repr(label)}; labels are text or integers")
