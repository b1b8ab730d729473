"""`lanczos`: the lowest eigenpair of an operator on block tensors, where their values lie."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.backends.cpu import krylov
from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.model.blocks import moves
from hybridsched.model.blocks.structure import Structure, with_all_blocks
from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.factorisations import is_integer
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.meter import metered

_FIRST_ROOM = 48  # growing holds the vectors twice, so most runs should never have to
_ROUNDINGS = 8  # no residual is worth asking for below this many
_EXHAUSTED = 0.01  # of a rounding: a product that adds less has met an invariant subspace


def lanczos(
    operator: Callable[[BlockTensor], BlockTensor],
    start: BlockTensor,
    steps: int = 30,
    tolerance: float = 0.0,
    reduction: float = 0.0,
) -> tuple[float, BlockTensor, float]:
    """`value, vector, residual` after at most `steps` products with a Hermitian operator.

    It stops early once the residual's norm is within `tolerance`, or `reduction` times that of the
    start. The operator gets resident tensors with every block that the legs of `start` allow, so
    that one plan serves all steps, and must keep those legs. The vector has norm 1 and is resident.
    """
    if not isinstance(start, BlockTensor):
        raise InputError(f"the start must be a BlockTensor, not {type(start).__name__}")
    if not (is_integer(steps) and 1 <= steps <= krylov.MOST_ROWS):
        raise InputError(
            f"steps must be an integer from 1 to {krylov.MOST_ROWS}, not {steps!r:.80}"
        )
    for name, value in (("tolerance", tolerance), ("reduction", reduction)):
        if not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise InputError(f"{name} must be a number from 0, not {value!r:.80}")
    structure = with_all_blocks(start._structure)
    basis = _Basis(structure.size, steps + 1)
    if not 0 < (norm := basis.append(_widened(start, structure))[1]) < math.inf:
        raise InputError(f"the start must be finite and not zero, but its norm is {norm}")
    diagonal: list[float] = []
    lengths: list[float] = []
    for _ in range(steps):
        made = operator(BlockTensor._make(structure, basis.last()))
        if not isinstance(made, BlockTensor) or (made.legs, made.total) != (
            start.legs,
            start.total,
        ):
            raise InputError(f"the operator must keep the legs and total of {start}, not {made}")
        overlap, length = basis.append(_widened(made, structure))
        if not math.isfinite(overlap + length):
            raise InputError("the operator's result holds NaN or infinity")
        diagonal, lengths = [*diagonal, overlap], [*lengths, length]
        rounding = float(np.finfo(made.dtype).eps) * (max(map(abs, diagonal)) + max(lengths))
        if length <= _EXHAUSTED * rounding:
            break
        wanted = max(tolerance, reduction * lengths[0])
        if wanted and _lowest(diagonal, lengths)[2] <= max(wanted, _ROUNDINGS * rounding):
            break
    lowest, weights, residual = _lowest(diagonal, lengths)
    return lowest, BlockTensor._make(structure, basis.combination(weights)), residual


def _lowest(diagonal: list[float], lengths: list[float]) -> tuple[float, Any, float]:
    matrix = np.zeros((count := len(diagonal), count))
    matrix.flat[:: count + 1], matrix.flat[count :: count + 1] = diagonal, lengths[:-1]
    values, vectors = np.linalg.eigh(matrix)
    weights = vectors[:, 0] if vectors[0, 0] >= 0 else -vectors[:, 0]
    return float(values[0]), weights, float(lengths[-1] * abs(weights[-1]))


class _Basis:
    """Orthonormal rows of one array, which follows the operator's results to their device."""

    def __init__(self, size: int, most: int) -> None:
        self._home, self._count, self._most = HOST, 0, most
        self._rows: Any = np.empty((0, size), np.float32)

    def last(self) -> Resident:
        return Resident(self._home, self._rows[self._count - 1])

    def append(self, vector: flat.Flat) -> tuple[float, float]:
        home, dtype = flat.home_of([vector]), np.result_type(vector.dtype, self._rows.dtype)
        if (home, dtype) != (self._home, self._rows.dtype) or self._count == len(self._rows):
            self._resettle(home, dtype)
        if vector.dtype != dtype:
            vector = flat.apply(lambda x: x.astype(dtype), vector)
        self._count += 1
        return self._run("append", self._count - 1, flat.array_in(vector, home))

    def combination(self, weights: Any) -> Resident:
        out = flat.empty(self._home, self._rows.shape[1], self._rows.dtype)
        self._run("combine", weights, out)
        return Resident(self._home, out)

    def _run(self, name: str, *arguments: Any) -> Any:
        if self._home == HOST:
            return metered("vectors", getattr(krylov, name))(self._rows, *arguments)
        from hybridsched.backends.gpu import krylov as on_gpu

        card = this_machine().gpu(self._home).card
        return metered("vectors", getattr(on_gpu, name))(card, self._rows, *arguments)

    def _resettle(self, home: str, dtype: Any) -> None:
        size, old = self._rows.shape[1], Resident(self._home, self._rows[: self._count])
        room = min(max(2 * self._count, _FIRST_ROOM), self._most)
        self._home, self._rows = home, flat.empty(home, room * size, dtype).reshape(room, size)
        if self._count and home != HOST and old.devices == (HOST,):
            this_machine().gpu(home).upload(flat.array_in(old, HOST), self._rows[: self._count])
        elif self._count:
            rows = flat.array_in(old, home)
            with flat.computing(home):
                self._rows[: self._count] = rows


def _widened(tensor: BlockTensor, structure: Structure) -> flat.Flat:
    if tensor._structure.size == structure.size:
        return tensor._data
    way = moves.widening(tensor._structure, structure)[1]
    return flat.rearranged(tensor._data, way, structure.size)
