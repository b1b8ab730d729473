"""The addresses, shapes and strides of many matrices, read without a Python loop where possible.

Asking NumPy for one array's address takes as long as a small product. So its headers are read
where they lie, at the places that its C interface fixes, if a sample shows that they are there.
"""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType

# The 64-bit words of an array's header, after those of every Python object.
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE = range(6)
_LEAST_READ_AT_ONCE, _IN_CACHE = 32, 2048


class Layouts(NamedTuple):
    """Each array has an element for each matrix, and the last two a row for each axis."""

    dtypes: set[DType]
    addresses: Array
    shapes: Array
    strides: Array


def of_numpy(matrices: Sequence[Array]) -> Layouts | None:
    """All must be instances of `numpy.ndarray`. None if any has not two axes."""
    if len(matrices) >= _LEAST_READ_AT_ONCE and _headers_are_known():
        return _from_headers(matrices)
    return from_attributes(matrices, attrgetter("ctypes.data"))


def from_attributes(matrices: Sequence[Any], address: Callable[[Any], int]) -> Layouts | None:
    if set(map(attrgetter("ndim"), matrices)) - {2}:
        return None
    shapes, strides = (
        _integers(itertools.chain.from_iterable(map(attrgetter(name), matrices))).reshape(-1, 2).T
        for name in ("shape", "strides")
    )
    dtypes = set(map(attrgetter("dtype"), matrices))
    return Layouts(dtypes, _integers(map(address, matrices)), shapes, strides)


def _from_headers(matrices: Sequence[Array]) -> Layouts | None:
    headers = _integers(map(id, matrices)) + object.__basicsize__
    data, ndim, shapes, strides, kinds = _words(headers, (_DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE))
    if (ndim.astype(np.int32) != 2).any():  # a C int, then padding
        return None
    firsts = [0] if (kinds == kinds[0]).all() else np.unique(kinds, return_index=True)[1]
    dtypes = {matrices[i].dtype for i in firsts}
    return Layouts(dtypes, data, _words(shapes, (0, 1)), _words(strides, (0, 1)))


def _words(addresses: Array, places: Sequence[int]) -> Array:
    """A row for each place, of the word so far beyond each address."""
    low = int(addresses.min())
    shape = ((int(addresses.max()) - low) // 8 + max(places) + 1,)
    interface = {"data": (low, True), "shape": shape, "typestr": "<i8", "version": 3}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface))
    indices, words = (addresses - low) >> 3, np.empty((len(places), len(addresses)), np.int64)
    for start in range(0, len(indices), _IN_CACHE):
        part = slice(start, start + _IN_CACHE)
        for place, row in zip(places, words):
            memory[place:].take(indices[part], out=row[part], mode="clip")
    return words


@functools.cache
def _headers_are_known() -> bool:
    """Follows no pointer before the fields around it have been recognised."""
    sample = np.empty((3, 10))[:, 1::2]
    if ctypes.sizeof(ctypes.c_void_p) != 8 or sys.implementation.name != "cpython":
        return False
    fields = _words(_integers([id(sample) + object.__basicsize__]), (_DATA, _BASE, _DTYPE))
    known = [sample.ctypes.data, id(sample.base), id(sample.dtype)]
    if fields[:, 0].tolist() != known:
        return False
    found = _from_headers([sample])
    return found is not None and (*found.shapes.flat, *found.strides.flat) == (3, 5, 80, 16)


def _integers(values: Iterable[int]) -> Array:
    return np.fromiter(values, np.int64)
