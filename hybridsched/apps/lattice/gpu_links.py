"""How a GPU stores links: without the column that the others give, and in 16 bits if asked."""

import math
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.lattice.gauge import third_row
from hybridsched.apps.lattice.geometry import FACES, TILE
from hybridsched.apps.lattice.kernels import DOUBLE, is_half, tiled

_ROUNDINGS = 16  # by which a third column may differ from the one that two others give
_SITES_AT_ONCE = 2**16
_CELL_BYTES, _ZERO, _UNIT_BITS = 16, 2**15, 12  # see cells.cu


class Stored(NamedTuple):
    values: Any
    columns: int
    third: float
    """The third column is this, or minus this, times the conjugate cross product of the others."""
    unit: float
    """Of 16-bit values."""


class Links:
    """Of one reach, by site, face, column and row."""

    def __init__(self, xp: Any, links: Any) -> None:
        self._xp, self._links = xp, links
        self._size = size = float(xp.sqrt((abs(links[0, 0, 0]) ** 2).sum())) or 1.0
        self.is_negative = xp.zeros((len(links), len(FACES)), np.int32)
        """Whether each is nearer to minus a multiple of an SU(3) matrix."""
        self._error = self._largest = 0.0
        for start in range(0, len(links), _SITES_AT_ONCE):
            some = links[start : start + _SITES_AT_ONCE]
            made, third = third_row(some[:, :, 0], some[:, :, 1]) / size, some[:, :, 2]
            flips = (made.conj() * third).real.sum(2) < 0
            self.is_negative[start : start + _SITES_AT_ONCE] = flips
            errors = abs(made * (1.0 - 2.0 * flips)[:, :, None] - third)
            self._error = max(self._error, float(errors.max()))
            self._largest = max(self._largest, float(abs(some.view(np.float64)).max()))

    def stored(self, dtype: np.dtype[Any]) -> Stored:
        """Two columns, if all links are one size of SU(3) matrix or of minus one, to rounding."""
        rounding = _ROUNDINGS * 2.0 ** (-52 if dtype == DOUBLE else -23)
        columns = 2 if self._error <= rounding * self._size else 3
        links, third = self._links[:, :, :columns], 1 / self._size
        if not is_half(dtype):
            values = tiled(links, TILE, dtype, _CELL_BYTES // dtype.itemsize)
            return Stored(values, columns, third, 0.0)
        mantissa, exponent = math.frexp((self._largest or 1.0) / (_ZERO - 1))
        unit = math.ldexp(math.ceil(mantissa * 2**_UNIT_BITS), exponent - _UNIT_BITS)
        parts = tiled(links, TILE, DOUBLE, _CELL_BYTES // 4).view(np.float64)
        parts /= unit
        parts += _ZERO + 0.5
        return Stored(parts.astype(np.uint16), columns, third, unit)
