"""Compiled matrix-vector products. Threads take parts whose limits depend on the sizes alone.

Each kernel gets the address of a list of 64-bit integers, of which the first counts the parts that
are taken. It is entered a second time, with the second integer set, to add up what parts share.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from hybridsched.backends.cpu.intrinsics import moved, pointer, prefetch, stack, take
from hybridsched.model.compiled import c_function, inner
from hybridsched.model.dtypes import DType

_SUMMED_TOGETHER = 1024
_SUMS_BYTES = 64 * 16
_AHEAD_BYTES, _LINE_BYTES = 2048, 64


@inner
def _stretch(row: Any, x: Any, sums: Any, factor: Any, start: int, stop: int, total: Any) -> Any:
    for j in range(start, stop):
        total += row[j] * x[j]
        sums[j] += row[j].conjugate() * factor
    return total


@inner
def _four_rows(
    a: Any, pitch: int, i: int, x: Any, sums: Any, start: int, stop: int, zero: Any
) -> None:
    a0, a1, a2, a3 = a, moved(a, pitch), moved(a, 2 * pitch), moved(a, 3 * pitch)
    x0, x1, x2, x3 = x[i], x[i + 1], x[i + 2], x[i + 3]
    s0 = s1 = s2 = s3 = zero
    for j in range(start, stop):
        e0, e1, e2, e3, factor = a0[j], a1[j], a2[j], a3[j], x[j]
        s0 += e0 * factor
        s1 += e1 * factor
        s2 += e2 * factor
        s3 += e3 * factor
        sums[j] += (
            e0.conjugate() * x0 + e1.conjugate() * x1 + e2.conjugate() * x2 + e3.conjugate() * x3
        )
    sums[i] += s0
    sums[i + 1] += s1
    sums[i + 2] += s2
    sums[i + 3] += s3


@inner
def _band(
    a: Any, pitch: int, x: Any, sums: Any, span: tuple[int, ...], is_lower: int, zero: Any
) -> None:
    """`a` and `span` go by the whole matrix's rows and columns."""
    top, bottom, left, right = span
    for first in range(top, bottom, 4):
        last = min(first + 4, bottom)
        start = left if is_lower else min(max(last, left), right)
        stop = max(min(first, right), left) if is_lower else right
        if last - first == 4:
            _four_rows(moved(a, first * pitch), pitch, first, x, sums, start, stop, zero)
            start, stop = (stop, right) if is_lower else (left, start)
        else:
            start, stop = left, right
        for i in range(first, last):
            row = moved(a, i * pitch)
            low, high = (start, min(stop, i)) if is_lower else (max(start, i + 1), stop)
            total = _stretch(row, x, sums, x[i], low, high, zero)
            if left <= i < right:
                total += row[i].real * x[i]
            sums[i] += total


@functools.cache
def symv(entry_dtype: DType, value_dtype: DType) -> Any:
    entry, zero = entry_dtype.type(0), value_dtype.type(0)

    def kernel(job: Any) -> None:
        a, x, y = pointer(job[2], entry), pointer(job[3], zero), pointer(job[4], zero)
        partial, bounds = pointer(job[5], zero), pointer(job[6], 0)
        a_step, x_step, y_step, pitch, count = job[7], job[8], job[9], job[10], job[11]
        length, left, right, is_lower, parts = job[12], job[13], job[14], job[15], job[16]
        adds, handful = job[17], job[18]
        if job[1]:
            pieces = -(-length // _SUMMED_TOGETHER)
            while True:
                item = take(job, 1)
                if item >= count * pieces:
                    return
                number, start = item // pieces, item % pieces * _SUMMED_TOGETHER
                out, stop = moved(y, number * y_step), min(start + _SUMMED_TOGETHER, length)
                for j in range(start, start if adds else stop):
                    out[j] = zero
                for part in range(parts):
                    sums = moved(partial, (number * parts + part) * length)
                    for j in range(start, stop):
                        out[j] += sums[j]
        while True:
            first = take(job, handful)
            if first >= count * parts:
                return
            for item in range(first, min(first + handful, count * parts)):
                number, part = item // parts, item % parts
                sums = moved(y, number * y_step) if parts == 1 else moved(partial, item * length)
                for j in range(0 if adds and parts == 1 else length):
                    sums[j] = zero
                span = bounds[part], bounds[part + 1], left, right
                matrix, vector = moved(a, number * a_step), moved(x, number * x_step)
                _band(matrix, pitch, vector, sums, span, is_lower, zero)

    return _callable(kernel)


@functools.cache
def spmv(entry_dtype: DType, value_dtype: DType, height: int, width: int) -> Any:
    """The sides are constants, so small blocks are unrolled and their sums stay in registers."""
    entry, zero, word = entry_dtype.type(0), value_dtype.type(0), np.int32(0)
    ahead, line = _AHEAD_BYTES // entry_dtype.itemsize, _LINE_BYTES // entry_dtype.itemsize

    def kernel(job: Any) -> None:
        data, columns, starts = pointer(job[2], entry), pointer(job[3], word), pointer(job[4], word)
        heads, rows, carries = pointer(job[5], word), pointer(job[6], word), pointer(job[7], zero)
        x, y, x_step, y_step = pointer(job[8], zero), pointer(job[9], zero), job[10], job[11]
        vectors, blocks, chunk_blocks, part_chunks = job[12], job[13], job[14], job[15]
        has_empty_rows, adds = job[16], job[17]
        length, sums = chunk_blocks * part_chunks, stack(zero, _SUMS_BYTES)
        while True:
            item = take(job, 1)
            if item >= -(-blocks // length) * vectors:
                return
            part, vector = item // vectors, item % vectors
            row, block = np.int64(heads[part * part_chunks]), part * length
            source, end = moved(x, vector * x_step), min(block + length, blocks)
            while block < end:
                is_carry = starts[row] < block
                place = np.int64(rows[row]) if has_empty_rows else row
                out = moved(y, vector * y_step + place * height)
                if job[1]:
                    for i in range(height if is_carry else 0):
                        out[i] += carries[item * height + i]
                    break
                for i in range(height):
                    sums[i] = zero
                stop = min(starts[row + 1], end)
                for at in range(block, stop):
                    lines = moved(data, at * height * width)
                    factors = moved(source, columns[at] * width)
                    for i in range(height):
                        for j in range(-i * width % line, width, line):
                            prefetch(moved(lines, ahead + i * width + j))
                        total = zero
                        for j in range(width):
                            total += lines[i * width + j] * factors[j]
                        sums[i] += total
                if is_carry:
                    out = moved(carries, item * height)
                for i in range(height):
                    out[i] = out[i] + sums[i] if adds and not is_carry else sums[i]
                block, row = stop, row + 1

    return _callable(kernel)


def _callable(kernel: Any) -> Any:
    """Calls through ctypes release the GIL."""
    compiled = c_function(kernel, np.dtype(np.int64))
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.owner = compiled  # type: ignore[attr-defined]
    return function
