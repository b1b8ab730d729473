"""The compiled loops of small factorisations and solves.

A thread copies each matrix into its own room, by columns, and leaves the larger ones to LAPACK.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hybridsched.backends.cpu.intrinsics import (
    address_of,
    element_bytes,
    is_complex,
    moved,
    pointer,
    stack,
    take,
)
from hybridsched.backends.host_memory import Array
from hybridsched.backends.small_solves import (
    A_ACROSS,
    A_DOWN,
    B_ACROSS,
    B_DOWN,
    CHOLESKY,
    COLUMNS,
    CONJUGATED,
    FACTOR,
    FACTORISES,
    FIELDS,
    LOWER,
    LU,
    ORDER,
    PIVOTS,
    SOLUTION,
    SOLVES,
    STATUS,
    TRANSPOSED,
    UNIT,
    A,
    B,
)
from hybridsched.model.compiled import compiled, inner

Pointer = Any

ROUTINES = "potrf", "getrf", "trtrs"
COLUMNS_AT_ONCE = 128
_POTRF, _GETRF, _TRTRS = range(3)
_LARGEST_OWN, _MOST_OWN_SOLVE = 24, 2048  # an order, and the elements times the columns
_FIELD_BYTES, _STRIP = 8 * FIELDS, 16
_L, _U, _N, _T, _C = b"LUNTC"


@compiled
def solve_range(
    flags: int,
    is_stack: bool,
    entries: int,
    turn: int,
    counter: Array,
    table: Array,
    routines: Array,
    room: Array,
) -> bool:
    """Takes turns of entries until none is left. A stack's table has firsts and steps as rows."""
    entry, any_failed = stack(np.int64(0), _FIELD_BYTES), False
    work, calls = pointer(room.ctypes.data, room[0]), pointer(routines.ctypes.data, np.int64(0))
    while True:
        first = take(pointer(counter.ctypes.data, np.int64(0)), turn)
        if first >= entries:
            return any_failed
        for i in range(first, min(first + turn, entries)):
            for field in range(FIELDS):
                entry[field] = (
                    table[0, field] + i * table[1, field] if is_stack else table[field, i]
                )
            status = _answer(flags, entry, work, calls)
            pointer(entry[STATUS], np.int32(0))[0] = status
            any_failed |= status > 0


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    """A C function of a tuple of addresses."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        shape = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        words = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        builder.call(builder.inttoptr(values[0], shape.as_pointer()), words)
        return context.get_dummy_value()

    return types.void(address, arguments), generate


@inner
def _answer(flags: int, entry: Pointer, a: Pointer, calls: Pointer) -> int:
    n, size = entry[ORDER], element_bytes(a)
    pivots, x = pointer(moved(a, n * n), np.int32(0)), moved(a, n * n + n)
    # The upper Cholesky factor is the transpose of the transpose's lower one.
    is_turned = flags & (CHOLESKY | LOWER) == CHOLESKY
    down, across = entry[A_DOWN + is_turned], entry[A_ACROSS - is_turned]
    _gather(a, entry[A], n, n, down, across, flags & CHOLESKY != 0)
    status = 0
    if flags & FACTORISES and flags & CHOLESKY:
        status = _cholesky(a, n, calls)
    elif flags & FACTORISES:
        _lu(a, n, pivots, calls)
    elif flags & LU:
        pivots = pointer(entry[PIVOTS], np.int32(0))
    for k in range(0 if flags & UNIT else status - 1 if status else n):
        if not 0 < _magnitude(a[k * n + k]) < math.inf:
            status = k + 1
            break

    result, width = (entry[SOLUTION], entry[COLUMNS]) if flags & SOLVES else (entry[FACTOR], n)
    out = pointer(result, a[0])
    if status and flags & (SOLVES | CHOLESKY):
        for at in range(n * width):
            out[at] = a[0] * math.nan
    elif flags & SOLVES:
        for left in range(0, width, COLUMNS_AT_ONCE):
            columns = min(width - left, COLUMNS_AT_ONCE)
            corner = entry[B] + left * entry[B_ACROSS]
            _gather(x, corner, n, columns, entry[B_DOWN], entry[B_ACROSS], False)
            _solve(flags, a, n, pivots, x, columns, calls)
            for i in range(n):
                for j in range(columns):
                    out[i * width + left + j] = x[j * n + i]
    elif is_turned:
        for j in range(n):
            for i in range(n):
                out[j * n + i] = a[j * n + i] if i >= j else 0
    else:
        _gather(out, address_of(a), n, n, n * size, size, False)
        for i in range(n):
            if flags & LU:
                pointer(entry[PIVOTS], np.int32(0))[i] = pivots[i]
            for j in range(n if flags & LU else i + 1, n):
                out[i * n + j] = 0
    return status


@inner
def _gather(
    to: Pointer, corner: int, rows: int, columns: int, down: int, across: int, is_lower: bool
) -> None:
    """In strips of rows, which stay in the cache whichever way the source lies."""
    for top in range(0, rows, _STRIP):
        bottom = min(top + _STRIP, rows)
        for j in range(bottom if is_lower else columns):
            for i in range(top, bottom):
                to[j * rows + i] = pointer(corner + i * down + j * across, to[0])[0]


@inner
def _magnitude(x: Any) -> Any:
    return abs(x.real) + abs(x.imag)


@inner
def _cholesky(a: Pointer, n: int, calls: Pointer) -> int:
    if n > _LARGEST_OWN:
        words = stack(np.int32(0), 12)
        words[0], words[1], at = _L, n, address_of(words)
        _call(calls[_POTRF], (at, at + 4, address_of(a), at + 4, at + 8))
        return int(words[2])
    for j in range(n):
        column = moved(a, j * n)
        for i in range(j, n):
            total = column[i]
            for k in range(j):
                total -= a[k * n + i] * a[k * n + j].conjugate()
            column[i] = total
        if not column[j].real > 0:
            return j + 1
        root = math.sqrt(column[j].real)
        column[j], inverse = root, 1 / root
        for i in range(j + 1, n):
            column[i] *= inverse
    return 0


@inner
def _lu(a: Pointer, n: int, pivots: Pointer, calls: Pointer) -> None:
    if n > _LARGEST_OWN:
        words = stack(np.int32(0), 8)
        words[0], at = n, address_of(words)
        _call(calls[_GETRF], (at, at, address_of(a), at, address_of(pivots), at + 4))
        for k in range(n):
            pivots[k] -= 1
        return
    for k in range(n):
        column, best = moved(a, k * n), k
        for i in range(k + 1, n):
            best = i if _magnitude(column[i]) > _magnitude(column[best]) else best
        pivots[k] = best
        for j in range(n):
            a[j * n + k], a[j * n + best] = a[j * n + best], a[j * n + k]
        if column[k] != 0:
            inverse = 1 / column[k]
            for i in range(k + 1, n):
                column[i] *= inverse
        for j in range(k + 1, n):
            factor = a[j * n + k]
            for i in range(k + 1, n):
                a[j * n + i] -= column[i] * factor


@inner
def _solve(
    flags: int, a: Pointer, n: int, pivots: Pointer, x: Pointer, columns: int, calls: Pointer
) -> None:
    """What was turned is the factor of the conjugate matrix, which solves for the conjugate."""
    is_transposed = flags & TRANSPOSED != 0
    is_turned = is_complex(a) and flags & (CHOLESKY | LOWER) == CHOLESKY
    for turn in range(3):
        if flags & LU and turn == 2 * is_transposed:
            for step in range(n):
                k = n - 1 - step if is_transposed else step
                for at in range(0, n * columns, n):
                    x[at + k], x[at + pivots[k]] = x[at + pivots[k]], x[at + k]
        for at in range(n * columns if is_turned and turn != 1 else 0):
            x[at] = x[at].conjugate()
        if turn == (2 if flags & (LU | CHOLESKY) else 1):
            return
        way = flags
        if flags & CHOLESKY:
            way = LOWER | (TRANSPOSED | CONJUGATED) * turn
        elif flags & LU:
            way = flags & (TRANSPOSED | CONJUGATED) | (LOWER | UNIT) * (turn == is_transposed)
        if n * n * columns > _MOST_OWN_SOLVE:
            _sweep_with_lapack(way, a, n, x, columns, calls)
        else:
            for j in range(columns):
                _sweep(way, a, n, moved(x, j * n))


@inner
def _sweep(way: int, a: Pointer, n: int, x: Pointer) -> None:
    is_lower, is_transposed = way & LOWER != 0, way & TRANSPOSED != 0
    conjugates = is_complex(a) and way & CONJUGATED != 0
    for step in range(n):
        k = step if is_lower != is_transposed else n - 1 - step
        start, stop = (k + 1, n) if is_lower else (0, k)
        column, value = moved(a, k * n), x[k]
        for i in range(start, stop if is_transposed else 0):
            value -= (column[i].conjugate() if conjugates else column[i]) * x[i]
        x[k] = value
        if not way & UNIT:
            x[k] /= column[k].conjugate() if conjugates else column[k]
        value = x[k]
        for i in range(start, 0 if is_transposed else stop):
            x[i] -= column[i] * value


@inner
def _sweep_with_lapack(
    way: int, a: Pointer, n: int, x: Pointer, columns: int, calls: Pointer
) -> None:
    words = stack(np.int32(0), 24)
    words[0], words[2] = _L if way & LOWER else _U, _U if way & UNIT else _N
    words[1] = _C if is_complex(a) and way & CONJUGATED else _T if way & TRANSPOSED else _N
    words[3], words[4], at = n, columns, address_of(words)
    arrays = address_of(a), at + 12, address_of(x), at + 12, at + 20
    _call(calls[_TRTRS], (at, at + 4, at + 8, at + 12, at + 16) + arrays)  # noqa: RUF005
