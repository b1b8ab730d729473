"""Numbers that a GPU is still summing, which its later kernels use without the host's waiting."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Number: TypeAlias = Any
"""NumPy's, Python's or a `Later`."""


class Factor(NamedTuple):
    is_divisor: bool
    is_conjugate: bool
    serial: int
    """Of the sum."""


class Later:
    """A constant times sums, their inverses and their conjugates. Zero over zero is zero."""

    __slots__ = ("_read", "constant", "factors")
    __array_ufunc__ = None  # so that NumPy's numbers leave the arithmetic to this

    def __init__(self, read: Callable[[int], Any], factors: list[Factor], constant: Any = 1.0):
        self._read, self.factors, self.constant = read, factors, constant

    def conjugate(self) -> "Later":
        factors = [Factor(x.is_divisor, not x.is_conjugate, x.serial) for x in self.factors]
        return Later(self._read, factors, self.constant.conjugate())

    def value(self) -> Any:
        """Waits for the sums."""
        value = np.complex128(self.constant)
        for is_divisor, is_conjugate, serial in self.factors:
            factor = self._read(serial).conjugate() if is_conjugate else self._read(serial)
            value = quotient(value, factor) if is_divisor else value * factor
        return value

    def __truediv__(self, other: Number) -> "Later":
        if not isinstance(other, Later):
            return Later(self._read, self.factors, quotient(self.constant, other))
        inverses = [Factor(not x.is_divisor, x.is_conjugate, x.serial) for x in other.factors]
        constant = quotient(self.constant, other.constant)
        return Later(self._read, sorted(self.factors + inverses), constant)

    def __rtruediv__(self, other: Any) -> "Later":
        return Later(self._read, [], other) / self


def known(number: Number) -> Any:
    return number.value() if isinstance(number, Later) else number


def quotient(above: Number, below: Number) -> Number:
    if isinstance(above, Later) or isinstance(below, Later):
        return above / below
    return np.divide(above, below) if above else above
