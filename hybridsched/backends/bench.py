"""Dense linear algebra on one device, in the same words for the cores and for a GPU.

Matrices are row-major with any pitch. BLAS is column-major, so it is asked for each transpose.
`trans` is 0 for the matrix, 1 for its transpose and 2 for its conjugate transpose.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.reader import Reader

OnPiece = Callable[[], None] | None


class Flag(NamedTuple):
    """As Fortran's BLAS and as cuBLAS spell it."""

    letter: bytes
    number: int


class Address(int):
    """An argument that is a pointer."""


class Factored(NamedTuple):
    pivots: Array
    """From 0."""
    status: int
    is_transposed: bool = False
    is_delivered: bool = False


Argument = Flag | Address | int

_TRANS = Flag(b"N", 0), Flag(b"T", 1), Flag(b"C", 2)
_MIRRORED_TRIANGLE = Flag(b"L", 0), Flag(b"U", 1)
_MIRRORED_SIDE = Flag(b"L", 0), Flag(b"R", 1)
_DIAGONAL = Flag(b"N", 0), Flag(b"U", 1)


@functools.cache
def _signs(dtype: DType) -> Array:
    return np.array([1, -1]).astype(dtype)


class Bench(abc.ABC):
    """For one task, as a context. Its work may be queued, and has ended when the context does."""

    def __init__(self, dtype: DType, on_piece: OnPiece) -> None:
        self.dtype, self._on_piece = dtype, on_piece
        self._one = Address(_signs(dtype).ctypes.data)
        self._minus_one = Address(self._one + dtype.itemsize)
        self._trans = _TRANS if dtype.kind == "c" else (*_TRANS[:2], _TRANS[1])
        self._rooms: list[list[Any]] = [[]]
        self._taken = 0

    def __enter__(self) -> Self:
        return self

    @abc.abstractmethod
    def __exit__(self, *error: object) -> None: ...

    def is_usable(self, array: Any) -> bool:
        """Whether BLAS can work on a matrix where and as it lies."""
        if not self.holds(array) or array.dtype != self.dtype:
            return False
        (rows, columns), (pitch, step), itemsize = array.shape, array.strides, array.itemsize
        is_spaced = rows == 1 or (pitch % itemsize == 0 and columns <= pitch // itemsize < 2**31)
        return is_spaced and (columns == 1 or step == itemsize) and self._is_aligned(array)

    def room_for(self, out: Any) -> Any:
        """Where to make a result, which `deliver` then brings to `out`."""
        return out if self.is_usable(out) else self.empty(out.shape)

    def deliver(self, room: Any, out: Any) -> None:
        if room is not out:
            self.store(room, out)

    def copy_of(self, source: Any) -> Any:
        self.load(source, room := self.empty(source.shape))
        return room

    def turn(self) -> None:
        """Start the next step of a loop. What `fetch` gave so far must not be used again."""
        if self._on_piece:
            self._on_piece()
        self._taken = 0

    def fetch(self, source: Any, most_elements: int) -> Any:
        """A matrix to read during this turn: itself, or a copy in a room that later turns reuse."""
        if self.is_usable(source):
            return source
        if len(rooms := self._rooms[0]) == self._taken:
            rooms.append(self.empty((most_elements,)))
        room = rooms[self._taken][: math.prod(source.shape)].reshape(source.shape)
        self._taken += 1
        self._fill(source, room)
        return room

    def subtract_product(self, c: Any, a: Any, b: Any, trans_a: int = 0, trans_b: int = 0) -> None:
        rows, columns = c.shape
        if rows and columns and (depth := a.shape[not trans_a]):
            head = self._trans[trans_b], self._trans[trans_a], columns, rows, depth
            factors = self._minus_one, *self._matrix(b), *self._matrix(a)
            self._blas("gemm", *head, *factors, self._one, *self._matrix(c))

    def subtract_square(self, c: Any, a: Any, lower: bool) -> None:
        """From one triangle: a times its adjoint from the lower, and the reverse from the upper."""
        head = _MIRRORED_TRIANGLE[lower], self._trans[2 * lower], len(c), a.shape[lower]
        name = "herk" if self.dtype.kind == "c" else "syrk"  # herk reads its factors' real parts
        self._blas(name, *head, self._minus_one, *self._matrix(a), self._one, *self._matrix(c))

    def substitute(
        self, t: Any, x: Any, lower: bool, trans: int = 0, unit: bool = False, left: bool = True
    ) -> None:
        """Divide `x` in place by a triangle of `t`, from the left or the right."""
        rows, columns = x.shape
        triangle, op = _MIRRORED_TRIANGLE[lower], self._trans[trans]
        if left and columns == 1 and op.number < 2:
            head = triangle, _TRANS[1 - op.number], _DIAGONAL[unit], rows
            self._blas("trsv", *head, *self._matrix(t), *self._matrix(x))
        elif rows and columns:
            flags = _MIRRORED_SIDE[left], triangle, op, _DIAGONAL[unit]
            self._blas("trsm", *flags, columns, rows, self._one, *self._matrix(t), *self._matrix(x))

    def cholesky(self, a: Any, lower: bool) -> int:
        """In place, with zeros in the other triangle. Gives 0, or the first bad pivot from 1."""
        status = self._cholesky(a, lower)
        return first_bad_pivot(self.diagonal(a)[: status - 1 if status else None]) or status

    def factor(self, a: Any, room: Any, out: Any = None) -> Factored:
        """LU of a square matrix from anywhere, in a dense room. It may fill `out` meanwhile."""
        if isinstance(a, Reader):
            self.load(a, room)
            self.transpose(room)
        else:
            self.load(a.T, room)
        pivots = self._lu(room)
        return Factored(pivots, first_bad_pivot(self.diagonal(room)), is_transposed=True)

    def factor_tall(self, a: Any, spare: Any) -> Factored:
        """LU in place, of a dense matrix here. `spare` is a flat array of as many elements."""
        transposed = spare[: a.size].reshape(a.shape[::-1])
        self.load(a.T, transposed)
        pivots = self._lu(transposed)
        self.load(transposed.T, a)
        return Factored(pivots, first_bad_pivot(self.diagonal(a)))

    def _matrix(self, array: Any) -> tuple[Address, int]:
        rows, columns = array.shape
        pitch = array.strides[0] // array.itemsize if rows > 1 else columns
        return Address(self._address(array)), pitch

    def _fill(self, source: Any, room: Any) -> None:
        """A load into a room that no queued work uses."""
        self.load(source, room)

    @abc.abstractmethod
    def wait(self) -> None:
        """For the work so far."""

    @abc.abstractmethod
    def holds(self, array: Any) -> bool: ...

    @abc.abstractmethod
    def empty(self, shape: Shape) -> Any:
        """It lives until the context ends."""

    @abc.abstractmethod
    def load(self, source: Any, room: Any) -> None:
        """From anywhere, with a cast and any strides, to a usable matrix."""

    @abc.abstractmethod
    def store(self, room: Any, out: Any) -> None:
        """From a dense matrix here, or any array on the host, to a result."""

    @abc.abstractmethod
    def on_host(self, array: Any) -> Array:
        """To be read only."""

    @abc.abstractmethod
    def diagonal(self, a: Any) -> Array:
        """On the host, of a usable matrix."""

    @abc.abstractmethod
    def transpose(self, a: Any) -> None:
        """A square matrix, in place."""

    @abc.abstractmethod
    def conjugate(self, a: Any) -> None: ...

    @abc.abstractmethod
    def spoil(self, a: Any) -> None:
        """Fill with NaN."""

    @abc.abstractmethod
    def gather(self, to: Any, source: Any, rows: Array) -> None:
        """`to[...] = source[rows]`."""

    @abc.abstractmethod
    def scatter(self, to: Any, rows: Array, source: Any) -> None:
        """`to[rows] = source`."""

    @abc.abstractmethod
    def _lu(self, columns: Any) -> Array:
        """In place, on the transpose of a square or tall matrix. Gives the pivots from 0."""

    @abc.abstractmethod
    def _cholesky(self, a: Any, lower: bool) -> int: ...

    @abc.abstractmethod
    def _blas(self, name: str, *arguments: Argument) -> None: ...

    @abc.abstractmethod
    def _address(self, array: Any) -> int: ...

    @abc.abstractmethod
    def _is_aligned(self, array: Any) -> bool: ...


def first_bad_pivot(diagonal: Array) -> int:
    """From 1; 0 if all are finite and not zero. The libraries let NaN pass."""
    is_good = np.isfinite(diagonal)
    if np.count_nonzero(is_good) == np.count_nonzero(diagonal) == len(diagonal):
        return 0
    return int((is_good & (diagonal != 0)).argmin()) + 1
