"""Checks of arguments that several workloads make."""

import math
import numbers
from typing import Any

from hybridsched.errors import InputError


def whole(value: Any, name: str, least: int, most: float = math.inf) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        span = f"from {least}" + (f" to {most:,}" if most < math.inf else "")
        raise InputError(f"{name} must be an integer {span}, not {value!r:.80}")
    return int(value)
