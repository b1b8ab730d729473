"""Checks of the numbers and shapes that callers give."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.checks import written as written
from hybridsched.errors import InputError

AXES = "xyzt"
Four = tuple[int, ...]


def as_four(value: Any, name: str, least: int = 1) -> Four:
    """Of four integers, or of text like 4x4x4x8."""
    try:
        if isinstance(value, str):
            found = tuple(map(int, value.lower().replace("×", "x").replace(",", "x").split("x")))
        else:
            found = tuple(map(operator.index, value))
    except (TypeError, ValueError):
        found = ()
    if len(found) != 4 or min(found) < least:
        raise InputError(
            f"{name} must be four integers from {least}, for x, y, z and t, not {value!r:.80}"
        )
    return found


def as_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r:.80}")
    return value


def as_complex(value: Any, name: str) -> np.ndarray:
    """Contiguous, finite and in double precision; the array itself if it is all that."""
    try:
        array = np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must be an array of numbers, not {value!r:.80}")
    array = np.asarray(array, np.complex128, order="C")
    if not (is_finite := np.isfinite(array)).all():
        place = [*map(int, np.unravel_index(is_finite.argmin(), array.shape))]
        raise InputError(f"{name} has {array[tuple(place)]} at {place}")
    return array
