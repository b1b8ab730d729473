"""A block-sparse matrix times vectors, on one device, in pieces of whole chunks if need be."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.backends.cpu.matvec import COMPILED_BYTES, part_chunks
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.linalg.vectors.sides import Gpu, dense_on, room_for, side_of
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.sparse import Pattern, Sparse
from hybridsched.model.units import MIB

_STAGED_BYTES = 256 * MIB
_ROUNDING_BYTES = 3072  # of six allocations on a GPU
_INDEX = np.dtype(np.int32)


@dataclass(frozen=True)
class Spmv(Procedure):
    """Its operands are the three arrays of the matrix, and then x."""

    pattern: Pattern
    batch: Shape
    value: DType
    name = "spmv"

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result((*self.batch, self.pattern.shape[0]), self.value),)

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.batch) * self.pattern.elements

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        pattern, profile, vectors = self.pattern, device.profile, math.prod(self.batch)
        y_bytes, x_bytes = (vectors * n * self.value.itemsize for n in pattern.shape)
        sizes, pieces = (*pattern.sizes_bytes, x_bytes, y_bytes), 1
        if device.kind == "cpu":
            nbytes = x_bytes + self._carried_bytes() // part_chunks(pattern)
            if (work_bytes := self.multiply_adds * self.value.itemsize) < COMPILED_BYTES:
                nbytes += work_bytes // min(pattern.block) * 3
        else:
            nbytes = self._fixed_bytes()
            if not (is_there(arrays[0], device) and is_there(arrays[1], device)):
                chunks = self._piece_chunks(device)
                nbytes += chunks * self._chunk_bytes()
                pieces = max(-(-pattern.chunks // chunks), 1)
        traffic_bytes = vectors * sum(sizes[:3]) + x_bytes + y_bytes
        compute_s = traffic_bytes / profile.memory_bytes_per_s + (pieces + 1) * profile.launch_s
        return priced(self, device, arrays, sizes, compute_s, nbytes, pieces)

    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        side, pattern, (data, columns, table, x, y) = side_of(device.name), self.pattern, arrays
        if not y.size:
            return
        vectors, made = math.prod(self.batch), room_for(side, y)
        table, flat = dense_on(side, table, _INDEX), made.reshape(vectors, pattern.shape[0])
        x = dense_on(side, x, self.value).reshape(vectors, pattern.shape[1])
        if isinstance(side, Gpu) and not (side.has(data) and side.has(columns)):
            with side.computing():
                product = side.kernels.SparseProduct(pattern, table, x, flat, False)
            chunks = self._piece_chunks(device)
            for first in range(0, pattern.chunks, chunks):
                blocks = slice(
                    first * pattern.chunk_blocks, (first + chunks) * pattern.chunk_blocks
                )
                part = dense_on(side, data[blocks, :, :], pattern.dtype)
                places = dense_on(side, columns[blocks,], _INDEX)
                with side.computing():
                    product.multiply(part, places, first)
                del part, places
                if on_piece:
                    on_piece()
            with side.computing():
                product.finish()
        else:
            data, columns = dense_on(side, data, pattern.dtype), dense_on(side, columns, _INDEX)
            with side.computing():
                held = side.sparse(Sparse(pattern, data, columns, table), x, flat, False)
            del held
            if on_piece:
                on_piece()
        if made is not y:
            side.store(made, y)

    def _carried_bytes(self) -> int:
        lines = math.prod(self.batch) * self.pattern.chunks * self.pattern.block[0]
        return lines * self.value.itemsize

    def _fixed_bytes(self) -> int:
        """What a GPU holds through all pieces."""
        vectors_bytes = math.prod(self.batch) * sum(self.pattern.shape) * self.value.itemsize
        return vectors_bytes + self._carried_bytes() + self.pattern.sizes_bytes[2] + _ROUNDING_BYTES

    def _chunk_bytes(self) -> int:
        pattern = self.pattern
        block_bytes = math.prod(pattern.block) * pattern.dtype.itemsize + _INDEX.itemsize
        return max(min(pattern.chunk_blocks, pattern.blocks), 1) * block_bytes

    def _piece_chunks(self, device: Device) -> int:
        room = min(device.memory_bytes - self._fixed_bytes(), _STAGED_BYTES)
        return max(min(room // self._chunk_bytes(), self.pattern.chunks), 1)
