"""Numbers and tensors that are written out in a text file."""

import cmath
import re
import reprlib
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.network import MAX_AXES

_WORDS = {"true": True, "false": False, ".nan": np.nan}
_WORDS |= {".inf": np.inf, "+.inf": np.inf, "-.inf": -np.inf}


def parse_number(value: Any) -> complex | None:
    """The bool, int, float or complex that `value` is or spells, if any."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    text = value.strip().lower().replace("\u2212", "-")
    if text in _WORDS:
        return _WORDS[text]
    kind: type[complex] = int if text.lstrip("+-").isdecimal() else float
    if text.endswith(("i", "j", ")")) and text.lstrip("+-") not in ("i", "j"):
        kind, text = complex, re.sub(r"i(?=\)?$)", "j", re.sub(r" ?([+-]) ?", r"\1", text))
    try:
        number = kind(text)
    except ValueError:
        return None
    if kind is not int and cmath.isinf(number) and "inf" not in text:
        raise InputError(f"{value:.40} is too large for float64")
    return number


def parse_count(value: Any, owner: str) -> int:
    number = parse_number(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if type(number) is not int or not 0 <= number < 2**63:
        raise InputError(f"{owner} must be a whole number, 0 or more, not {reprlib.repr(value)}")
    return number


def parse_tensor(nested: Any) -> np.ndarray:
    shape: list[int] = []
    level = [nested]
    while any(isinstance(item, list) for item in level):
        if len({len(item) if isinstance(item, list) else None for item in level}) > 1:
            raise InputError(f"the lists are ragged: their lengths differ along axis {len(shape)}")
        if len(shape) == MAX_AXES:
            raise InputError(f"the lists are nested too deeply; NumPy allows {MAX_AXES} axes")
        shape.append(len(level[0]))
        level = [element for item in level for element in item]
    numbers = [parse_number(element) for element in level]
    if None in numbers:
        at = numbers.index(None)
        index = [int(i) for i in np.unravel_index(at, shape)]
        place = f" at {index}" if index else ""
        raise InputError(f"{reprlib.repr(level[at])}{place} is not a number")
    kinds = set(map(type, numbers))
    if bool in kinds and len(kinds) > 1:
        raise InputError("true and false are mixed with numbers")
    dtype = np.result_type(*kinds or [float])
    try:
        return np.array(numbers, dtype).reshape(shape)
    except OverflowError:
        raise InputError(f"an integer is too large for {dtype}") from None
