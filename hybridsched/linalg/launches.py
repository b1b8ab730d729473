"""Runs some of the products of two lists in one launch, on the cores or on a GPU."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from hybridsched.backends import matrix_lists
from hybridsched.backends.cpu import ragged as cpu_kernel
from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import HOST
from hybridsched.linalg.matrices import Matrices, Stacks
from hybridsched.model import ragged
from hybridsched.model.dtypes import DType, compute_dtype
from hybridsched.runtime.arrays import check_host_room, delivered, homes, on_host
from hybridsched.runtime.machine import this_machine

_COLUMN_BYTES = 8 * ragged.FIELDS


def staged_bytes(left: Matrices, right: Matrices, home: str, dtype: DType) -> Array:
    """The most that each product needs in `home` beside its result."""
    copied = [x.shapes.prod(0) for x in (left, right) if x.layouts_in(home, dtype) is None]
    return sum(copied, np.zeros(len(left.items), np.int64)) * dtype.itemsize + _COLUMN_BYTES


def multiply(
    left: Matrices, right: Matrices, positions: Array, home: str, dtype: DType, goal: str
) -> list[Any]:
    """The products at these positions, computed in `home` and given in `goal`."""
    working = compute_dtype(dtype)
    sides = np.concatenate([left.shapes, right.shapes[1:]]).take(positions, 1)
    if home == HOST:
        check_host_room(int(sides[0] @ sides[2]) * working.itemsize, "the result")
        is_small = sides.max(0) <= ragged.CPU_SIDE
        is_small &= cpu_kernel.is_due(working, int(is_small.sum()))
        if goal == HOST and working == dtype and not is_small.any():
            return _with_numpy(left, right, positions, dtype)
    stacks = Stacks(sides[::2])
    if home == HOST:
        flat = this_machine().pool.empty((stacks.size,), working)
        if is_small.any():
            addresses = flat.ctypes.data + stacks.starts[is_small] * working.itemsize
            table, _copies = _table(left, right, positions[is_small], addresses, HOST, working)
            cpu_kernel.multiply(table, working, this_machine().cpu.team)
        places = zip(stacks.starts[~is_small].tolist(), *sides[:, ~is_small].tolist())
        rooms = [flat[start : start + m * n].reshape(m, n) for start, m, _, n in places]
        _with_numpy(left, right, positions[~is_small], working, rooms)
    else:
        flat = _on_gpu(left, right, positions, stacks, home, working)
    return stacks.views(brought(flat, dtype, goal))


def _with_numpy(
    left: Matrices, right: Matrices, positions: Array, dtype: DType, *rooms: list[Array]
) -> list[Array]:
    factors = [_on_host(each, positions, dtype) for each in (left, right)]
    with np.errstate(all="ignore"):  # as in the kernels, overflow is silent
        return [*map(np.matmul, *factors, *rooms)]


def _on_gpu(
    left: Matrices, right: Matrices, positions: Array, stacks: Stacks, home: str, dtype: DType
) -> Any:
    from hybridsched.backends.gpu import ragged as gpu_kernel

    engine = this_machine().gpu(home)
    flat = engine.empty_for_caller((stacks.size,), dtype)  # which waits for the caller's work
    addresses = flat.data.ptr + stacks.starts * dtype.itemsize
    table, _copies = _table(left, right, positions, addresses, home, dtype)
    gpu_kernel.multiply(engine.card, table, dtype)
    return flat


def brought(flat: Any, dtype: DType, home: str) -> Any:
    """In the result's dtype and place."""
    if homes(flat) != (home,):
        flat = on_host(flat)
    if isinstance(flat, np.ndarray):
        with np.errstate(all="ignore"):
            return delivered(home, flat.astype(dtype, copy=False))
    if flat.dtype == dtype:
        return flat
    engine = this_machine().gpu(home)
    rounded = engine.empty_for_caller(flat.shape, dtype)
    with engine.computing():
        rounded[...] = flat
    return rounded


def _on_host(matrices: Matrices, positions: Array, dtype: DType) -> Sequence[Array]:
    arrays = matrices.nearest(positions, HOST)
    return arrays if matrices.dtypes == {dtype} else [x.astype(dtype, copy=False) for x in arrays]


def _table(
    left: Matrices, right: Matrices, positions: Array, addresses: Array, home: str, dtype: DType
) -> tuple[Array, list[Any]]:
    """With the copies that it points to, which must outlive the launch."""
    table, copies = np.empty((ragged.FIELDS, len(positions)), np.int64), []
    for matrices, field in ((left, ragged.A), (right, ragged.B)):
        copies.append(locate(matrices, positions, home, dtype, table[field : field + 3]))
    table[ragged.C], table[ragged.COLUMNS] = addresses, right.shapes[1][positions]
    table[[ragged.ROWS, ragged.DEPTH]] = left.shapes.take(positions, 1)
    return table, copies


def locate(matrices: Matrices, positions: Array, home: str, dtype: DType, fields: Array) -> Any:
    """Fill in the matrices' addresses and strides in `home` and `dtype`. Returns any copies."""
    if layouts := matrices.layouts_in(home, dtype):
        fields[0], fields[1:] = layouts.addresses[positions], layouts.strides.take(positions, 1)
        return None
    if home == HOST:
        layouts = matrix_lists.of_numpy(arrays := _on_host(matrices, positions, dtype))
        assert layouts is not None
        fields[0], fields[1:] = layouts.addresses, layouts.strides
        return arrays
    engine, arrays = this_machine().gpu(home), matrices.nearest(positions, home)
    is_away = np.array([isinstance(each, np.ndarray) for each in arrays])
    with engine.computing():
        there = [x.astype(dtype, copy=False) for x in arrays if not isinstance(x, np.ndarray)]
    layouts = matrix_lists.from_attributes(there, attrgetter("data.ptr"))
    assert layouts is not None
    fields[0, ~is_away], fields[1:, ~is_away] = layouts.addresses, layouts.strides
    if not is_away.any():
        return there
    rows, columns = matrices.shapes[:, positions[is_away]]
    packed = this_machine().pool.empty((int(rows @ columns),), dtype)
    away = [each for each in arrays if isinstance(each, np.ndarray)]
    np.concatenate(away, axis=None, out=packed, casting="unsafe")
    engine.upload(packed, flat := engine.empty(packed.shape, dtype))
    starts = flat.data.ptr + (np.cumsum(rows * columns) - rows * columns) * dtype.itemsize
    fields[0, is_away], fields[1, is_away] = starts, columns * dtype.itemsize
    fields[2, is_away] = dtype.itemsize
    return there, flat
