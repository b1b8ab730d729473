"""A batch of products on OpenBLAS's own threads, each of which runs whole products.

After any threaded product those threads spin for a while, and ours would wait for their cores.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.backends import native
from hybridsched.backends.cpu import blas
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType
from hybridsched.model.program import Gemm, as_matrix

_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_MOST_PRODUCTS = 2**14  # each has a row in a table


def batched(gemm: Gemm, dtype: DType, threads: int) -> Callable[[Array, Array, Array], bool]:
    """The function gives False where this cannot be done, and the caller then does it all."""

    @functools.cache
    def prepared() -> tuple[Array, Array, Array] | None:
        routine = blas.openblas_function(f"{_LETTERS[dtype.char]}gemm_")
        counter = blas.openblas_function("openblas_get_num_threads")
        if not (routine and counter and native.loops()) or gemm.count > _MOST_PRODUCTS:
            return None
        m, n, k = gemm.m, gemm.n, gemm.k  # Fortran is asked for the transpose: c^T = b^T a^T
        flips_a, pitch_a = as_matrix(m.extent, k.extent, m.a, k.a)
        flips_b, pitch_b = as_matrix(k.extent, n.extent, k.b, n.b)
        places = np.indices([loop.extent for loop in gemm.batch]).reshape(len(gemm.batch), -1)
        offsets = places.T @ np.array([loop[1:] for loop in gemm.batch], np.int64) * dtype.itemsize
        offsets, factors = np.ascontiguousarray(offsets), np.array([1, 0], dtype)
        job = [0, 0, 0, 0, gemm.count, offsets.ctypes.data, _address(routine), _address(counter)]
        job += [b"NT"[flips_b], b"NT"[flips_a], n.extent, m.extent, k.extent, pitch_b, pitch_a]
        job += [as_matrix(m.extent, n.extent, m.c, n.c)[1], factors.ctypes.data, dtype.itemsize]
        return np.array(job, np.uint64), offsets, factors

    def run(a: Array, b: Array, c: Array) -> bool:
        is_aligned = a.flags.aligned and b.flags.aligned and c.flags.aligned
        spawn = blas.spawner(threads)
        if not (spawn and is_aligned and (made := prepared()) and (loops := native.loops())):
            return False
        job = made[0].copy()
        job[1:4] = a.ctypes.data, b.ctypes.data, c.ctypes.data
        with blas.limited_blas(1):
            spawn(loops.products, job.ctypes.data)
        return bool(job[0] >= gemm.count)

    return run


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
