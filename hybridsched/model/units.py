"""Bytes and seconds as people write them."""

import math
import numbers
import re

from hybridsched.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: object, name: str = "memory_limit") -> int:
    """A positive number of bytes from a number, or from text such as '2GiB' or '500 MB'."""
    value = math.nan
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgtp".index((match[2] or " ").lower())
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not 1 <= value < math.inf:
        raise InputError(f"{name} must be a positive number of bytes or like '2GiB', not {size!r}")
    return int(value)


def rounded_down(nbytes: int) -> int:
    """To four bits, so that budgets which differ a little share their compiled routines."""
    spare_bits = max(nbytes.bit_length() - 4, 0)
    return nbytes >> spare_bits << spare_bits


def format_bytes(nbytes: int) -> str:
    if nbytes < KIB:
        return f"{nbytes} B"
    power = (int(nbytes).bit_length() - 1) // 10
    if power > 6:
        return f"2^{math.log2(nbytes):.0f} B"
    return f"{nbytes / 1024**power:.4g} {' KMGTPE'[power]}iB"


def format_seconds(seconds: float) -> str:
    scales = ((1e-3, 1e-6, "us"), (1, 1e-3, "ms"), (600, 1, "s"), (7200, 60, "min"))
    for below, scale, unit in (*scales, (172800, 3600, "h"), (6.3e7, 86400, "days")):
        if seconds < below * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 3.156e7:.3g} years"
