"""`lanczos`: the lowest eigenpair of an operator on block tensors, where their values lie."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks import moves
from hybridsched.model.blocks.structure import Structure, with_all_blocks
from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.factorisations import is_integer
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.runtime.meter import metered

_FIRST_ROOM = 8


def lanczos(
    operator: Callable[[BlockTensor], BlockTensor],
    start: BlockTensor,
    steps: int = 30,
    tolerance: float = 0.0,
) -> tuple[float, BlockTensor, float]:
    """`value, vector, residual` after at most `steps` products with a Hermitian operator.

    It stops early once the residual's norm is within `tolerance` or rounding. The operator gets
    resident tensors with every block that the legs of `start` allow, so that one plan serves all
    steps, and must keep those legs. The vector has norm 1 and is resident.
    """
    if not isinstance(start, BlockTensor):
        raise InputError(f"the start must be a BlockTensor, not {type(start).__name__}")
    if not (is_integer(steps) and steps >= 1):
        raise InputError(f"steps must be an integer from 1, not {steps!r:.80}")
    if not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise InputError(f"tolerance must be a number from 0, not {tolerance!r:.80}")
    structure = with_all_blocks(start._structure)
    data = _widened(start, structure)
    basis = _Basis(data, flat.home_of([data]), steps)
    matrix = np.zeros((0, 0))
    for step in range(steps):
        made = operator(BlockTensor._make(structure, basis.last()))
        if not isinstance(made, BlockTensor) or (made.legs, made.total) != (
            start.legs,
            start.total,
        ):
            raise InputError(f"the operator must keep the legs and total of {start}, not {made}")
        diagonal, length = metered("vectors", basis.extend)(_widened(made, structure))
        if not math.isfinite(abs(diagonal) + length):
            raise InputError("the operator's result holds NaN or infinity")
        matrix, before = np.zeros((step + 2, step + 2)), matrix
        matrix[: len(before), : len(before)] = before
        matrix[step : step + 2, step] = diagonal, length
        values, vectors = np.linalg.eigh(matrix[:-1, :-1])
        rounding = 8 * np.finfo(made.dtype).eps * max(-values[0], values[-1])
        residual = length * abs(vectors[-1, 0])
        if (tolerance and residual <= max(tolerance, rounding)) or length <= rounding:
            break
    vector = metered("vectors", basis.combination)(vectors[:, 0] * np.copysign(1, vectors[0, 0]))
    return float(values[0]), BlockTensor._make(structure, vector), float(residual)


class _Basis:
    """Orthonormal rows of one array, which follows the operator's results to their device."""

    def __init__(self, start: flat.Flat, home: str, most: int) -> None:
        self._home, self._count, self._most = home, 0, most
        self._rows = flat.empty(home, 0, start.dtype).reshape(0, start.size)
        self._next = flat.array_in(start, home)
        with flat.computing(home):
            self._length = _length(self._next)
        if not 0 < self._length < math.inf:
            raise InputError(
                f"the start must be finite and not zero, but its norm is {self._length}"
            )

    def last(self) -> Resident:
        """Takes in the newest vector."""
        if self._count == len(self._rows):
            self._resettle(
                self._home, self._rows.dtype, min(4 * self._count or _FIRST_ROOM, self._most)
            )
        row = self._rows[self._count]
        with flat.computing(self._home):
            np.multiply(self._next, 1 / self._length, out=row)
        self._count += 1
        return Resident(self._home, row)

    def extend(self, product: flat.Flat) -> tuple[float, float]:
        """The product's overlap with the last row, and the norm of what is new in it.

        The rows that it should overlap go first, and then all: one pass would let errors grow.
        """
        home, dtype = flat.home_of([product]), np.result_type(product.dtype, self._rows.dtype)
        if (home, dtype) != (self._home, self._rows.dtype):
            self._resettle(home, dtype, len(self._rows))
        vector, rows = flat.array_in(product, home), self._rows[: self._count]
        with flat.computing(home):
            overlaps = _overlaps(rows[-2:], vector)
            vector = vector - overlaps @ rows[-2:]
            vector -= _overlaps(rows, vector) @ rows
            self._next, self._length = vector, _length(vector)
            return overlaps[-1].item().real, self._length

    def combination(self, weights: Any) -> Resident:
        there = flat.array_in(weights.astype(self._rows.dtype), self._home)
        with flat.computing(self._home):
            return Resident(self._home, there @ self._rows[: self._count])

    def _resettle(self, home: str, dtype: Any, room: int) -> None:
        size, old = self._rows.shape[1], self._rows[: self._count]
        if home != self._home:
            old = flat.array_in(Resident(self._home, old), home)
        self._home, self._rows = home, flat.empty(home, room * size, dtype).reshape(room, size)
        if self._count:
            with flat.computing(home):
                self._rows[: self._count] = old


def _overlaps(rows: Any, vector: Any) -> Any:
    return (rows @ vector.conj()).conj() if rows.dtype.kind == "c" else rows @ vector


def _length(vector: Any) -> float:
    return math.sqrt(abs(_overlaps(vector[None], vector).item()))


def _widened(tensor: BlockTensor, structure: Structure) -> flat.Flat:
    if tensor._structure.size == structure.size:
        return tensor._data
    way = moves.widening(tensor._structure, structure)[1]
    return flat.rearranged(tensor._data, way, structure.size)
