"""One-sided Jacobi on the CPU, and the copies to and from its workspace.

Each kernel takes the address of the fields below. Any number of threads may enter it.
"""

import math

from hybridsched.backends.cpu.block_tables import Pointer, long
from hybridsched.backends.cpu.intrinsics import moved, pointer, stack, take
from hybridsched.backends.cpu.rotations import complex_dot, real_dot, rotate_complex, rotate_real
from hybridsched.model.blocks.rows import (
    ACROSS,
    BLOCK,
    BOX_FIELDS,
    COLUMNS,
    CORNER,
    COUNT,
    DOWN,
    FIRST,
    LEAST_WEIGHT,
    LENGTH,
    MATRIX,
    MATRIX_FIELDS,
    MOST_SWEEPS,
    PERIOD,
    PITCH,
    REPEAT,
    ROWS,
    SETTLED,
    START,
    TOLERANCE,
    UNSETTLED,
    WEIGHTS,
)
from hybridsched.model.compiled import inner

NEXT, END, PARTS, WORKSPACE, TABLE, LIST, TENSOR, FACTORS, ORDER, SCALES, ADJOINT = range(11)
"""`LIST` holds boxes, or the numbers of matrices."""

MOST_COLUMNS = 4096
_COLUMN_BYTES = 8 * MOST_COLUMNS
_BOXES_AT_ONCE = 4
_PAIRS_AT_ONCE = 8  # so that their square roots overlap
_PAIR_BYTES = 8 * _PAIRS_AT_ONCE


def gather(fields: Pointer) -> None:
    parts, work = fields[PARTS], pointer(fields[WORKSPACE], 0.0)
    tensor, factors = pointer(fields[TENSOR], 0.0), pointer(fields[FACTORS], 0.0)
    while True:
        first = take(moved(fields, NEXT), _BOXES_AT_ONCE)
        if first >= fields[END]:
            return
        for number in range(first, min(first + _BOXES_AT_ONCE, fields[END])):
            box, matrix = _open_box(fields, number)
            pitch, across = matrix[PITCH], parts * box[ACROSS]
            for i in range(box[COUNT]):
                factor = factors[box[FIRST] + i // box[REPEAT] % box[PERIOD]]
                for part in range(parts):
                    source = moved(tensor, parts * (box[BLOCK] + i * box[DOWN]) + part)
                    row = moved(work, matrix[START] + box[CORNER] + i * pitch + part * (pitch >> 1))
                    for j in range(box[LENGTH]):
                        row[j] = factor * source[j * across]


def scatter(fields: Pointer) -> None:
    parts, work = fields[PARTS], pointer(fields[WORKSPACE], 0.0)
    tensor, adjoint = pointer(fields[TENSOR], 0.0), pointer(fields[ADJOINT], 0.0)
    factors, scales = pointer(fields[FACTORS], 0.0), pointer(fields[SCALES], 0.0)
    order = pointer(fields[ORDER], long(0))
    while True:
        first = take(moved(fields, NEXT), _BOXES_AT_ONCE)
        if first >= fields[END]:
            return
        for number in range(first, min(first + _BOXES_AT_ONCE, fields[END])):
            box, matrix = _open_box(fields, number)
            pitch, across = matrix[PITCH], parts * box[ACROSS]
            for i in range(box[COUNT]):
                factor = factors[box[FIRST] + i]
                start = matrix[START] + box[CORNER] + order[box[FIRST] + i] * pitch
                for part in range(parts):
                    row = moved(work, start + part * (pitch >> 1))
                    at = parts * (box[BLOCK] + i * box[DOWN]) + part
                    scale = scales[box[MATRIX]] * (1 - 2 * part)
                    for j in range(box[LENGTH]):
                        value = factor * row[j]
                        tensor[at + j * across], adjoint[at + j * across] = value, scale * value


def orthogonalise(fields: Pointer) -> None:
    """`FACTORS` holds the share of a matrix's weight within which a row is left alone."""
    parts, work = fields[PARTS], pointer(fields[WORKSPACE], 0.0)
    while True:
        ticket = take(moved(fields, NEXT), 1)
        if ticket >= fields[END]:
            return
        number = pointer(fields[LIST], long(0))[ticket]
        matrix = moved(pointer(fields[TABLE], long(0)), number * MATRIX_FIELDS)
        x, weights = moved(work, matrix[START]), moved(work, matrix[WEIGHTS])
        n, m, pitch = matrix[ROWS], matrix[COLUMNS], matrix[PITCH]
        work[number] = _weigh(x, n, pitch, weights)
        if not 0 < work[number] < 1 / LEAST_WEIGHT:
            continue
        least = max(work[number] * pointer(fields[FACTORS], 0.0)[0], LEAST_WEIGHT)
        _triangulate(x, n, m, pitch, parts)
        for row in range(m, n):
            weights[row] = 0
        n, sweeps, is_moving = min(n, m), 0, True
        while is_moving and sweeps < MOST_SWEEPS:
            _weigh(x, n, pitch, weights)
            is_moving, sweeps = _sweep(x, n, pitch, parts, weights, least), sweeps + 1
        if is_moving:
            work[number] = UNSETTLED


@inner
def _open_box(fields: Pointer, number: int) -> tuple[Pointer, Pointer]:
    box = moved(pointer(fields[LIST], long(0)), number * BOX_FIELDS)
    return box, moved(pointer(fields[TABLE], long(0)), box[MATRIX] * MATRIX_FIELDS)


@inner
def _weigh(x: Pointer, n: int, pitch: int, weights: Pointer) -> float:
    total = 0.0
    for i in range(n):
        weights[i] = real_dot(moved(x, i * pitch), moved(x, i * pitch), pitch)
        total += weights[i]
    return total


@inner
def _rotate(p: Pointer, q: Pointer, pitch: int, parts: int, c: float, x: float, y: float) -> None:
    if parts == 2:
        rotate_complex(p, q, pitch >> 1, c, x, y)
    else:
        rotate_real(p, q, pitch, c, x, y)


@inner
def _triangulate(x: Pointer, n: int, m: int, pitch: int, parts: int) -> None:
    """A QR by rotations, heaviest column first, which about halves the sweeps that follow."""
    heft, plane = stack(0.0, _COLUMN_BYTES), pitch >> 1
    for j in range(m):
        heft[j] = 0
    for i in range(n * parts):
        row = moved(x, i * (pitch // parts))
        for j in range(m):
            heft[j] += row[j] * row[j]
    for i in range(min(n - 1, m)):
        column = 0
        for j in range(m):
            column = j if heft[j] > heft[column] else column
        heft[column], p = -1, moved(x, i * pitch)
        a, b = p[column], p[column + plane] if parts == 2 else 0.0
        weight = a * a + b * b
        length = math.sqrt(weight)
        # The pivot keeps its phase, so that no rotation waits for the one before it.
        a, b = (a / length, b / length) if weight > LEAST_WEIGHT**2 else (1.0, 0.0)
        for k in range(i + 1, n):
            q = moved(x, k * pitch)
            c, d = q[column], q[column + plane] if parts == 2 else 0.0
            if c * c + d * d > LEAST_WEIGHT**2:
                before, weight = length, weight + c * c + d * d
                length = math.sqrt(weight)
                r = 1 / length
                _rotate(p, q, pitch, parts, before * r, (a * c + b * d) * r, (b * c - a * d) * r)


@inner
def _sweep(x: Pointer, n: int, pitch: int, parts: int, weights: Pointer, least: float) -> bool:
    """Pairs come in order of the sum of their numbers modulo n; the longer row ends up first."""
    lows, highs = stack(long(0), _PAIR_BYTES), stack(long(0), _PAIR_BYTES)
    alphas, reals = stack(0.0, _PAIR_BYTES), stack(0.0, _PAIR_BYTES)
    imaginaries, is_moving = stack(0.0, _PAIR_BYTES), False
    for step in range(n):
        pairs, pair = (n - 1 + (step & 1)) >> 1, 0
        while pair < pairs:
            count = 0
            while pair < pairs and count < _PAIRS_AT_ONCE:
                i, j = ((step + 1) >> 1) - 1 - pair, (step >> 1) + 1 + pair
                i, j, pair = i + n * (i < 0), j - n * (j >= n), pair + 1
                i, j = min(i, j), max(i, j)
                p, q = moved(x, i * pitch), moved(x, j * pitch)
                u, v = complex_dot(p, q, pitch >> 1) if parts == 2 else (real_dot(p, q, pitch), 0.0)
                lows[count], highs[count], reals[count], imaginaries[count] = i, j, u, v
                is_skew = u * u + v * v > TOLERANCE * pitch * weights[i] * weights[j]
                count += is_skew & (min(weights[i], weights[j]) > least)
            for k in range(count):
                a, b = weights[lows[k]], weights[highs[k]]
                overlap = reals[k] * reals[k] + imaginaries[k] * imaginaries[k]
                gap, long_one, short_one = 0.5 * abs(a - b), max(a, b), min(a, b)
                ratio = 1 / (gap + math.sqrt(gap * gap + overlap))
                squared_tangent = overlap * ratio * ratio
                alpha = 1 / math.sqrt(1 + squared_tangent)
                factor = alpha * ratio
                moves = squared_tangent * long_one > SETTLED * short_one
                long_one += overlap * ratio
                short_one = max(short_one - overlap * ratio, SETTLED * short_one)
                if a < b and moves:
                    size = math.sqrt(overlap)
                    alpha, factor = factor * size, alpha / size
                elif a < b:  # an exchange could hide a pair from the last sweep
                    factor, long_one, short_one = -factor, short_one, long_one
                alphas[k], reals[k] = alpha, reals[k] * factor
                imaginaries[k] *= factor
                weights[lows[k]], weights[highs[k]] = long_one, short_one
                is_moving |= moves
            for k in range(count):
                p, q = moved(x, lows[k] * pitch), moved(x, highs[k] * pitch)
                _rotate(p, q, pitch, parts, alphas[k], reals[k], imaginaries[k])
    return is_moving
