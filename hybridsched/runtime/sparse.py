"""A block-sparse matrix that stays on the device that uses it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.model.sparse import Sparse, all_starts, from_scipy, is_scipy_sparse


class ResidentSparse:
    """What `put` makes of a SciPy matrix. Its values never change."""

    def __init__(self, matrix: Sparse) -> None:
        self._matrix, pattern = matrix, matrix.pattern
        self.shape, self.dtype, self.blocksize = pattern.shape, pattern.dtype, pattern.block
        self.nbytes = sum(pattern.sizes_bytes)

    @property
    def devices(self) -> tuple[str, ...]:
        """Where its blocks are now: 'host', 'gpu0' and so on."""
        return self._matrix.data.devices

    def to_scipy(self) -> Any:
        """A copy, as a `bsr_array`."""
        from scipy.sparse import bsr_array

        data, columns, table = map(np.asarray, self._matrix[1:])
        return bsr_array((data, columns, all_starts(self._matrix.pattern, table)), self.shape)

    def __repr__(self) -> str:
        blocks = "{:,} blocks of {}×{}".format(self._matrix.pattern.blocks, *self.blocksize)
        return f"<Resident {self.dtype}{list(self.shape)}, {blocks}, on {', '.join(self.devices)}>"


def is_sparse(value: object) -> bool:
    return type(value) is ResidentSparse or is_scipy_sparse(value)


def as_sparse(value: Any) -> Sparse:
    return value._matrix if type(value) is ResidentSparse else from_scipy(value)


def resident_sparse(value: Any, put: Callable[[Any], Any]) -> ResidentSparse:
    pattern, *arrays = as_sparse(value)
    return ResidentSparse(Sparse(pattern, *map(put, arrays)))
