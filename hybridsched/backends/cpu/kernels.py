"""Each instruction as a function of a program's buffers."""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hybridsched.backends import host_memory
from hybridsched.backends.cpu.batched_blas import batched
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.cpu.permute import permute
from hybridsched.backends.host_memory import Array, as_region, chunks
from hybridsched.backends.threads import Team
from hybridsched.model.dtypes import DType
from hybridsched.model.program import Address, Direct, Gemm, Instruction, Loop, iterations

Buffers = Sequence[Array]
Step = Callable[[Buffers], object]

_A, _B, _C = 1, 2, 3  # the places of the strides in a loop
_DIRECT_WORK_PER_THREAD = 2**18
_GEMM_WORK_PER_THREAD = 2**22
_GEMM_ELEMENTS_PER_THREAD = 2**17
_LEAST_STRIP_ELEMENTS = 512  # for a smaller result, numpy.matmul holds the GIL
_SMALL_COPY = 2**12
_DEEP, _SERIAL_RESULT = 8, 2**14  # BLAS leaves long sums into a small result to one thread


class Kernels:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.yielding: set[object] = set()
        """While anything is in it, our threads share large products out, and not those of BLAS."""

    def step(self, instruction: Instruction, dtype: DType, adds: bool = False) -> Step:
        """Only a permutation can add to its output."""
        if isinstance(instruction.kernel, Gemm):
            return self._gemm(instruction.kernel, instruction, dtype)
        if isinstance(instruction.kernel, Direct):
            return self._direct(instruction.kernel, instruction, dtype)
        loops = instruction.kernel.kept
        a, c = _viewer(instruction.a, loops, _A, dtype), _viewer(instruction.c, loops, _C, dtype)
        if adds:
            return lambda x: host_memory.copy(c(x), a(x), self._team, add=True)
        if iterations(loops) <= _SMALL_COPY:
            return lambda x: np.copyto(c(x), a(x))
        return lambda x: permute(loops, a(x), c(x), self._team)

    def _gemm(self, gemm: Gemm, instruction: Instruction, dtype: DType) -> Step:
        m, n, k = gemm.m, gemm.n, gemm.k
        a = _viewer(instruction.a, (*gemm.batch, m, k), _A, dtype)
        b = _viewer(instruction.b, (*gemm.batch, k, n), _B, dtype)
        c = _viewer(instruction.c, (*gemm.batch, m, n), _C, dtype)
        parts = self._batch_parts(gemm)
        strips = self._strips(gemm)
        if len(parts) < 2 and len(strips) < 2:
            return lambda x: np.matmul(a(x), b(x), c(x))
        on_blas_threads = batched(gemm, dtype, self._team.threads)

        def shared(buffers: Buffers) -> None:
            left, right, out = a(buffers), b(buffers), c(buffers)
            if len(parts) > 1:
                if not self.yielding and on_blas_threads(left, right, out):
                    return
                views = [(left[at], right[at], out[at]) for at in parts]
            elif not self.yielding:
                np.matmul(left, right, out)
                return
            elif m.extent >= n.extent:
                views = [(left[..., at, :], right, out[..., at, :]) for at in strips]
            else:
                views = [(left, right[..., at], out[..., at]) for at in strips]
            with limited_blas(1):
                self._team.run(lambda arrays: np.matmul(*arrays), views)

        return shared

    def _strips(self, gemm: Gemm) -> list[slice]:
        """Of the result's longer side; none if they would leave most threads idle."""
        m, n, k, threads = gemm.m.extent, gemm.n.extent, gemm.k.extent, self._team.threads
        elements = gemm.count * (m * k + k * n + m * n)
        worth = gemm.multiply_adds // _GEMM_WORK_PER_THREAD + elements // _GEMM_ELEMENTS_PER_THREAD
        count = min(worth // 8, threads, gemm.count * m * n // _LEAST_STRIP_ELEMENTS, max(m, n))
        ends = [max(m, n) * i // count for i in range(count + 1)] if 4 * count >= threads else []
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    def _batch_parts(self, gemm: Gemm) -> list[tuple[Any, ...]]:
        """Parts of a long batch, since threads that share each product meet at its barriers."""
        m, n, k, threads = gemm.m.extent, gemm.n.extent, gemm.k.extent, self._team.threads
        elements = gemm.count * (m * k + k * n + m * n)
        worth = gemm.multiply_adds // _GEMM_WORK_PER_THREAD + elements // _GEMM_ELEMENTS_PER_THREAD
        is_deep = k >= _DEEP * max(m, n) and m * n <= _SERIAL_RESULT
        worth *= 8 if is_deep else 1
        large = m * n * k >= threads * _GEMM_WORK_PER_THREAD and not is_deep
        if threads == 1 or worth < 16 or large or gemm.count < 2 * threads:
            return []
        batch = np.broadcast_to(0, [loop.extent for loop in gemm.batch])
        return [at for at, _ in chunks(batch, -(-gemm.count // min(worth // 2, 4 * threads)))]

    def _direct(self, direct: Direct, instruction: Instruction, dtype: DType) -> Step:
        loops = direct.kept + direct.summed
        a = _viewer(instruction.a, loops, _A, dtype)
        b = _viewer(instruction.b, loops, _B, dtype) if direct.has_b else None
        c = _viewer(instruction.c, direct.kept, _C, dtype)
        letters = string.ascii_letters[: len(loops)]
        equation = ",".join([letters] * (1 + direct.has_b)) + "->" + letters[: len(direct.kept)]
        multiplies = direct.has_b and not direct.summed

        def apply(out: Array, *operands: Array) -> None:
            if multiplies:
                np.multiply(operands[0], operands[1], out)
            else:
                np.einsum(equation, *operands, out=out)

        wanted = min(
            direct.multiply_adds // _DIRECT_WORK_PER_THREAD, max(4 * self._team.threads, 8)
        )
        if wanted < 8 or not direct.kept:
            return (lambda x: apply(c(x), a(x), b(x))) if b else (lambda x: apply(c(x), a(x)))
        outputs = np.broadcast_to(0, [loop.extent for loop in direct.kept])
        # Threads that share short rows would each drag the whole operand through their caches.
        least = 512 if abs(direct.kept[-1].a) == 1 and not direct.has_b else 1
        step = max(-(-outputs.size // wanted), least)
        parts = [as_region(index, outputs.ndim) for index, _ in chunks(outputs, step)]

        def shared(buffers: Buffers) -> None:
            arrays = [view(buffers) for view in (c, a, b) if view]
            self._team.run(lambda at: apply(*(array[at] for array in arrays)), parts)

        return shared


def _viewer(
    address: Address | None, loops: Sequence[Loop], array: int, dtype: DType
) -> Callable[[Buffers], Array]:
    assert address is not None
    buffer, offset = address.buffer, address.offset * dtype.itemsize
    shape = tuple(loop.extent for loop in loops)
    strides = tuple(loop[array] * dtype.itemsize for loop in loops)

    def view(buffers: Buffers) -> Array:
        base = buffers[buffer]
        if base.shape == shape and base.strides == strides and base.dtype == dtype and not offset:
            return base
        if base.flags.forc:
            return np.ndarray(shape, dtype, base, offset, strides)
        return as_strided(base, shape, strides)

    return view
