"""SciPy's BLAS and LAPACK by address, which unlike its wrappers take a pitch and copy nothing."""

import ctypes
import functools
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from hybridsched.backends.bench import Address, Argument, Flag
from hybridsched.backends.cpu.blas import note_new_libraries
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType

LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
"""By `dtype.char`."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

note_new_libraries()


@functools.cache
def address_of(name: str) -> int:
    """Of a routine such as "dgetrf". It takes pointers only, and integers of 32 bits."""
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


@functools.cache
def _routine(name: str, arguments: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address_of(name))


def call(name: str, dtype: DType, *arguments: Argument) -> None:
    """Without the dtype's letter in `name`. Other threads run meanwhile."""
    pointers = [
        x if type(x) is Address else x.letter if type(x) is Flag else ctypes.byref(ctypes.c_int(x))  # type: ignore[arg-type]
        for x in arguments
    ]
    _routine(LETTERS[dtype.char] + name, len(pointers))(*pointers)


def order_of(pivots: Array, rows: int) -> Array:
    """Which row lies where after swapping each row in turn with its pivot, which is in range."""
    order, swaps = np.arange(rows, dtype=np.float64), np.add(pivots, 1, dtype=np.int32)
    if len(swaps):
        column, swapped = Address(order.ctypes.data), Address(swaps.ctypes.data)
        call("laswp", order.dtype, 1, column, rows, 1, len(swaps), swapped, 1)
    return order.astype(np.int64)
