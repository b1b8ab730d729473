"""A list of matrices of different sizes: checking it, and laying its matrices end to end."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np

from hybridsched.backends import matrix_lists
from hybridsched.backends.host_memory import Array
from hybridsched.backends.matrix_lists import Layouts
from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Shape
from hybridsched.runtime.arrays import Blocked, Resident, as_operand, homes, is_cupy, reach
from hybridsched.runtime.lazy.array import Lazy


@dataclass(frozen=True)
class Matrices:
    items: Sequence[Any]
    kinds: set[type]
    homes: set[str]
    """Where any of them is."""
    dtypes: set[DType]
    shapes: Array
    """A row for each axis."""
    layouts: Layouts | None
    """If all are NumPy arrays, or all CuPy arrays."""

    @classmethod
    def checked(cls, values: Sequence[Any], name: str) -> Self:
        items = tuple(values)  # keeps each alive, whatever another thread does to the list
        kinds = set(map(type, items))
        layouts, places = None, {HOST}
        if kinds <= {np.ndarray}:
            layouts = matrix_lists.of_numpy(items)
        elif len(kinds) == 1 and is_cupy(items[0]):
            layouts = matrix_lists.from_attributes(items, attrgetter("data.ptr"))
            places = {f"gpu{i}" for i in set(map(attrgetter("data.device_id"), items))}
        if layouts and all(dtype.kind in "biufc" for dtype in layouts.dtypes):
            return cls(items, kinds, places, layouts.dtypes, layouts.shapes, layouts)
        items = tuple(_matrix(each, f"{name}[{i}]") for i, each in enumerate(items))
        if (kinds := set(map(type, items))) == {np.ndarray}:
            return cls.checked(items, name)
        places = {home for each in items if type(each) is not Lazy for home in homes(each)}
        shapes = np.array([each.shape for each in items], np.int64).T
        return cls(items, kinds, places, {each.dtype for each in items}, shapes, None)

    def layouts_in(self, home: str, dtype: DType) -> Layouts | None:
        """If a kernel there can read them all as they lie."""
        return self.layouts if self.homes == {home} and self.dtypes == {dtype} else None

    def take(self, positions: Array) -> Sequence[Any]:
        """Positions rise, here and below."""
        if len(positions) == len(self.items):
            return self.items
        return [*map(self.items.__getitem__, positions.tolist())]

    def nearest(self, positions: Array, home: str) -> Sequence[Any]:
        """Each one's array in `home` if it is there, else on the host."""
        items = self.take(positions)
        return items if self.kinds == {np.ndarray} else [reach(x, home, False) for x in items]


class Stacks:
    """Room for matrices in one flat array, where those of one shape lie together.

    `starts` are in elements.
    """

    def __init__(self, shapes: Array) -> None:
        rows, columns = shapes
        keys = rows * (columns.max() + 1) + columns
        # Narrow keys get NumPy's radix sort.
        order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
        sizes, is_first = (rows * columns)[order], np.diff(keys[order], prepend=-1) > 0
        self.size = int(sizes.sum())
        self.starts, self._stack_of = np.empty((2, len(keys)), np.int64)
        self.starts[order] = np.cumsum(sizes) - sizes
        self._stack_of[order] = np.cumsum(is_first) - 1
        counts, leaders = np.diff(np.flatnonzero(is_first), append=len(keys)), order[is_first]
        self._stacks = np.stack([self.starts[leaders], counts, *shapes[:, leaders]], 1).tolist()

    def views(self, flat: Any) -> list[Any]:
        unstack = _unstack_numpy if isinstance(flat, np.ndarray) else _unstack_cupy
        stacks = [unstack(flat, *each) for each in self._stacks]
        return [*map(next, map(stacks.__getitem__, self._stack_of.tolist()))]


def _unstack_numpy(flat: Array, start: int, *shape: int) -> Iterator[Array]:
    return iter(np.ndarray(shape, flat.dtype, flat, start * flat.itemsize))


def _unstack_cupy(flat: Any, start: int, count: int, rows: int, columns: int) -> Iterator[Any]:
    """Making an array on a pointer is quicker than indexing."""
    kind, dtype, memory, shape = type(flat), flat.dtype, flat.data, (rows, columns)
    offsets = itertools.count(start * dtype.itemsize, rows * columns * dtype.itemsize)
    return (kind(shape, dtype, memory + offset) for offset in offsets)


def _matrix(value: Any, owner: str) -> Any:
    matrix = value if isinstance(value, Resident | Lazy) else as_operand(value, owner)
    if isinstance(matrix, Blocked):
        raise InputError(f"{owner} is a block tensor; contract_many takes lists of those")
    if len(matrix.shape) != 2:
        raise InputError(f"{owner} has shape {matrix.shape}, but a list may hold only matrices")
    numeric_dtype(matrix.dtype, owner)
    return matrix


def split(flat: Any, shapes: Sequence[Shape], starts: Array | None = None) -> list[Any]:
    """Views from these elements on, or end to end. Making an array is quicker than indexing."""
    if starts is None:
        starts = np.cumsum([0, *map(math.prod, shapes)])[:-1]
    offsets, dtypes = (starts * flat.dtype.itemsize).tolist(), itertools.repeat(flat.dtype)
    kind = type(flat)
    if kind is np.ndarray:
        return [*map(kind, shapes, dtypes, itertools.repeat(flat), offsets)]
    return [*map(kind, shapes, dtypes, map(flat.data.__add__, offsets))]


def first_true(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None
