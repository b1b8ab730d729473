"""The CPU's kernel for small products of different sizes, which it reads from a table.

A panel of the right factor is packed into whole vectors, so only packing and storing need masks.
"""

import ctypes
import functools
from collections.abc import Callable

from hybridsched.backends import native
from hybridsched.backends.cpu.blas import run_on_cores
from hybridsched.backends.cpu.compiling import PRODUCT_S, Savings
from hybridsched.backends.cpu.llvm_text import Function, Lanes, Value
from hybridsched.backends.host_memory import Array
from hybridsched.backends.threads import Team
from hybridsched.model import ragged
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.entries import Vectors
from hybridsched.model.entry_stages import LINE_BYTES

_TABLE = 3  # in a job, after the fields by which threads share it
_SAVED_S = 1e-6  # for each product, against a call of numpy.matmul
_SHARE, _PRODUCTS_PER_THREAD = 32, 128


def is_due(dtype: DType, products: int) -> bool:
    """Whether the kernel will take so many products; if not, they count towards compiling it."""
    if dtype not in BLAS_DTYPES:
        return False
    if _savings(dtype).repay(products * _SAVED_S):
        return native.host_vectors() is not None
    _savings(dtype).miss(products * _SAVED_S)
    return False


def multiply(table: Array, dtype: DType, team: Team) -> None:
    """The table is contiguous, and none of its depths is above `CPU_SIDE`."""
    count, kernel = table.shape[1], _kernel(dtype, native.host_vectors())
    job = (ctypes.c_int64 * 4)(count, _SHARE, 0, table.ctypes.data)
    run_on_cores(kernel, ctypes.addressof(job), count // _PRODUCTS_PER_THREAD, team)


@functools.cache
def _savings(dtype: DType) -> Savings:
    return Savings(3 * PRODUCT_S)


@functools.cache
def _kernel(dtype: DType, vectors: Vectors) -> Callable[[int], None]:
    return native.compile_job(_Writer(dtype, vectors).code.text())


class _Writer:
    def __init__(self, dtype: DType, vectors: Vectors) -> None:
        self.code = code = Function()
        parts = 2 if dtype.kind == "c" else 1
        self._itemsize, self._vector_bytes = dtype.itemsize, vectors.nbytes
        self._elements = vectors.nbytes // dtype.itemsize
        self._lanes = Lanes(code, dtype.itemsize, parts, self._elements)
        self._widest, self._height = vectors.registers // (8 * parts), 4
        self._pitch = self._widest * vectors.nbytes
        self._panel = code.room(ragged.CPU_SIDE * self._pitch, zeroed=True)
        count, table = code.field(0), code.field(_TABLE)
        rows = [code.add(table, count, 8 * field) for field in range(ragged.FIELDS)]
        with code.shares() as (first, stop), code.steps(first, stop) as index:
            following = code.least(code.add(index, 1), code.add(count, -1))
            self._prefetch([code.load("i64", code.add(row, following, 8)) for row in rows])
            self._fields = [code.load("i64", code.add(row, index, 8)) for row in rows]
            self._product()

    def _prefetch(self, fields: list[str]) -> None:
        """As if the factors were contiguous."""
        code, depth_bytes = self.code, self.code.add(0, fields[ragged.DEPTH], self._itemsize)
        for start, side in ((ragged.A, ragged.ROWS), (ragged.B, ragged.COLUMNS)):
            end = code.add(fields[start], fields[side], depth_bytes)
            with code.steps(fields[start], end, LINE_BYTES) as address:
                code.prefetch(address)

    def _product(self) -> None:
        code, columns, most = self.code, self._fields[ragged.COLUMNS], self._widest * self._elements
        with code.steps(0, columns, most) as start:
            length = code.least(code.integer("sub", columns, start), most)
            last = code.integer("udiv", code.add(length, -1), self._elements)
            mask = self._lanes.mask(code.add(length, last, -self._elements))
            self._pack(start, length, last, mask)
            for width in range(1, self._widest + 1):
                with code.when(code.integer("icmp eq", last, width - 1)):
                    self._tiles(start, width, mask)

    def _pack(self, start: Value, length: Value, last: Value, mask: str | None) -> None:
        code, lanes, fields, itemsize = self.code, self._lanes, self._fields, self._itemsize
        step, whole_bytes = fields[ragged.B_COLUMN], code.add(0, last, self._vector_bytes)
        corner = code.add(fields[ragged.B], start, step)
        with code.steps(0, fields[ragged.DEPTH]) as term:
            source = code.add(corner, term, fields[ragged.B_ROW])
            target = code.add(self._panel, term, self._pitch)
            with code.when(code.integer("icmp eq", step, itemsize)):
                with code.steps(0, whole_bytes, self._vector_bytes) as at:
                    lanes.store(lanes.load(code.add(source, at)), code.add(target, at))
                rest = lanes.load(code.add(source, whole_bytes), 0, mask)
                lanes.store(rest, code.add(target, whole_bytes))
            with code.when(code.integer("icmp ne", step, itemsize)), code.steps(0, length) as i:
                code.copy(code.add(target, i, itemsize), code.add(source, i, step), itemsize)

    def _tiles(self, start: Value, width: int, mask: str | None) -> None:
        """The last tile repeats the last row, so that all have one height."""
        code, lanes, fields = self.code, self._lanes, self._fields
        last_row = code.add(fields[ragged.ROWS], -1)
        row_bytes = code.add(0, fields[ragged.COLUMNS], self._itemsize)
        corner = code.add(fields[ragged.C], start, self._itemsize)
        offsets = range(0, width * self._vector_bytes, self._vector_bytes)
        with code.steps(0, fields[ragged.ROWS], self._height) as top:
            rows = [code.least(code.add(top, i), last_row) for i in range(self._height)]
            sources = [code.add(fields[ragged.A], row, fields[ragged.A_ROW]) for row in rows]
            sums = [[lanes.zeros() for _ in offsets] for _ in rows]
            with code.steps(0, fields[ragged.DEPTH]) as term:
                packed = code.add(self._panel, term, self._pitch)
                wholes = [lanes.load(packed, offset) for offset in offsets]
                along = code.add(0, term, fields[ragged.A_COLUMN])
                for source, row_sums in zip(sources, sums):
                    factor = lanes.broadcast(code.add(source, along))
                    for parts, whole in zip(row_sums, wholes):
                        lanes.accumulate(parts, whole, factor)
            for row, row_sums in zip(rows, sums):
                target = code.add(corner, row, row_bytes)
                for offset, parts in zip(offsets, row_sums):
                    value = lanes.join([code.get(each) for each in parts])
                    lanes.store(value, target, offset, mask if offset == offsets[-1] else None)
