"""cuBLAS on raw addresses. CuPy's own bindings refuse to run while a graph is captured."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridsched.backends.bench import Address, Argument, Flag
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.program import Gemm, Loop, as_matrix

WORKSPACE_BYTES = 32 * 2**20  # what cuBLAS recommends for Hopper

Product = Callable[[int, int, int, int, bool], None]
"""Takes a handle, the addresses of a, b and c, and whether to add to c."""

_ALLOCATION_FAILED = 3
_RIGHT_UPPER_PLAIN_UNIT = 1, 1, 0, 1
_LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_int, _long, _pointer = ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p


@functools.cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    library.cublasSetStream_v2.argtypes = [_pointer, _pointer]
    library.cublasSetWorkspace_v2.argtypes = [_pointer, _pointer, ctypes.c_size_t]
    library.cublasGetStatusString.restype = ctypes.c_char_p
    for letter in _LETTERS.values():
        for name, matrix, last in (
            ("gemm_v2", [_pointer, _int], []),
            ("gemmStridedBatched", [_pointer, _int, _long], [_int]),
        ):
            arguments = [_pointer, *[_int] * 5, _pointer, *matrix, *matrix, _pointer, *matrix]
            getattr(library, f"cublas{letter}{name}").argtypes = arguments + last
    return library


def _check(status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise MemoryLimitError("cuBLAS ran out of GPU memory")
    if status:
        raise DeviceError(f"cuBLAS failed: {_library().cublasGetStatusString(status).decode()}")


def create_handle(stream: int, workspace: int) -> int:
    """In the default math mode, which never uses TF32."""
    handle = _pointer()
    _check(_library().cublasCreate_v2(ctypes.byref(handle)))
    _check(_library().cublasSetStream_v2(handle, stream))
    _check(_library().cublasSetWorkspace_v2(handle, workspace, WORKSPACE_BYTES))
    return handle.value or 0


def call(name: str, dtype: DType, handle: int, arguments: Sequence[Argument]) -> None:
    """A routine of the BLAS, such as "trsm", with its arguments in their usual order."""
    values = [
        _pointer(x) if type(x) is Address else x.number if type(x) is Flag else x for x in arguments
    ]
    _check(getattr(_library(), f"cublas{_LETTERS[dtype.char]}{name}_v2")(_pointer(handle), *values))


class Updates:
    """The two steps of LU on row-major blocks of one matrix, at the least cost in Python."""

    def __init__(self, handle: int, dtype: DType, pitch: int) -> None:
        self._handle, self._pitch, self._signs = handle, pitch, np.array([1, -1], dtype)
        self._one = self._signs.ctypes.data
        self._dtype, self._minus_one = dtype, self._one + dtype.itemsize
        self._gemm = getattr(_library(), f"cublas{_LETTERS[dtype.char]}gemm_v2")

    def subtract(self, rows: int, columns: int, depth: int, a: int, b: int, c: int) -> None:
        """`c -= a @ b`."""
        pitch, head = self._pitch, (self._handle, 0, 0, columns, rows, depth)
        _check(self._gemm(*head, self._minus_one, b, pitch, a, pitch, self._one, c, pitch))

    def substitute(self, rows: int, columns: int, triangle: int, x: int) -> None:
        """Divide `x` by a lower triangle with a unit diagonal."""
        matrices = Address(triangle), self._pitch, Address(x), self._pitch
        arguments = *_RIGHT_UPPER_PLAIN_UNIT, columns, rows, Address(self._one), *matrices
        call("trsm", self._dtype, self._handle, arguments)


@functools.cache
def _zero_and_one(dtype: DType) -> Any:
    return np.array([0, 1], dtype)


def product(gemm: Gemm, dtype: DType) -> Product:
    """cuBLAS is column-major, so it is asked for the transpose: c^T = b^T a^T."""
    m, n, k = gemm.m, gemm.n, gemm.k
    transpose_a, pitch_a = as_matrix(m.extent, k.extent, m.a, k.a)
    transpose_b, pitch_b = as_matrix(k.extent, n.extent, k.b, n.b)
    _, pitch_c = as_matrix(m.extent, n.extent, m.c, n.c)
    zero = _zero_and_one(dtype).ctypes.data
    one = zero + dtype.itemsize
    head = (transpose_b, transpose_a, n.extent, m.extent, k.extent, one)
    *outer, batch = sorted(gemm.batch, key=lambda loop: loop.extent) or [Loop(1, 0, 0, 0)]
    name = "gemmStridedBatched" if gemm.batch else "gemm_v2"
    routine = getattr(_library(), f"cublas{_LETTERS[dtype.char]}{name}")
    tail_a: tuple[int, ...] = (pitch_a, batch.a) if gemm.batch else (pitch_a,)
    tail_b: tuple[int, ...] = (pitch_b, batch.b) if gemm.batch else (pitch_b,)
    tail_c: tuple[int, ...] = (pitch_c, batch.c, batch.extent) if gemm.batch else (pitch_c,)
    starts = [
        [dtype.itemsize * sum(i * loop[x] for i, loop in zip(index, outer)) for x in (1, 2, 3)]
        for index in itertools.product(*(range(loop.extent) for loop in outer))
    ]

    def run(handle: int, a: int, b: int, c: int, accumulate: bool) -> None:
        beta = one if accumulate else zero
        for at_a, at_b, at_c in starts:
            _check(
                routine(
                    handle, *head, b + at_b, *tail_b, a + at_a, *tail_a, beta, c + at_c, *tail_c
                )
            )

    return run
