"""Rates, times and prices as datasheets write them. Errors start with the entry's name."""

import numbers
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from hybridsched.errors import InputError

_QUANTITY = re.compile(r"\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)\s*(.*)", re.DOTALL)
_PREFIXES = {prefix: 1000.0**power for power, prefix in enumerate(("", *"kmgtp"))}
_BYTES = {
    **{f"{prefix}b": scale for prefix, scale in _PREFIXES.items()},
    **{f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgtp", 1)},
}
_BYTE_RATES = {
    **{unit + per: scale for unit, scale in _BYTES.items() for per in ("/s", "ps")},
    **{f"{prefix}bit/s": scale / 8 for prefix, scale in _PREFIXES.items()},
}
_FLOPS = {x + unit: scale for x, scale in _PREFIXES.items() for unit in ("flop/s", "flops")}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6}
_IN_BITS = re.compile(r"(?<=[KMGT])b(ps|/s)\s*$")


def parse_size(value: Any, name: str) -> int:
    return int(_quantity(value, name, _BYTES, (2**20, 2**60), "a size like '80 GiB', from 1 MiB"))


def parse_byte_rate(value: Any, name: str) -> float:
    """'100 Gb/s' is in bits, and '100 GB/s' in bytes."""
    value = _IN_BITS.sub("bit/s", value) if isinstance(value, str) else value
    return _quantity(value, name, _BYTE_RATES, (1e5, 1e18), "a rate like '25 GB/s', from 100 kB/s")


def parse_flops(value: Any, name: str) -> float:
    return _quantity(value, name, _FLOPS, (1e6, 1e20), "a rate like '60 TFLOP/s', from 1 MFLOP/s")


def parse_seconds(value: Any, name: str) -> float:
    return _quantity(value, name, _SECONDS, (0, 0.999), "a time like '2 ms', below a second")


def parse_price(value: Any, name: str) -> float:
    """In any currency."""
    value = value.strip().strip("$€£¥") if isinstance(value, str) else value
    return _quantity(value, name, {}, (0, 1e12), "a number like 2.5, from 0")


def _quantity(
    value: Any, name: str, units: Mapping[str, float], bounds: tuple[float, float], wanted: str
) -> float:
    """The bounds catch a unit that was left out."""
    number: Any = -1.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = value
    elif isinstance(value, str) and (match := _QUANTITY.fullmatch(value.strip())):
        unit = "".join(match[2].split()).lower()
        if not unit or unit in units:
            number = float(match[1]) * units.get(unit, 1.0)
    if not bounds[0] <= number <= bounds[1]:
        raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    return float(number)
