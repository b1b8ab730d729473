"""Work on the flat buffers of block tensors, done where they lie."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.model.blocks.moves import Moves
from hybridsched.model.dtypes import DType
from hybridsched.runtime.arrays import Resident, homes, is_cupy, on_host, reach
from hybridsched.runtime.machine import this_machine

Flat = Any
"""A NumPy array or a `Resident`, with one axis."""


def home_of(buffers: Sequence[Flat]) -> str:
    """The first GPU that holds any of them, else the host."""
    return next((name for each in buffers for name in homes(each) if name != HOST), HOST)


def array_in(buffer: Flat, home: str) -> Any:
    """The values as a NumPy array or as a CuPy array on that GPU. Never to be written."""
    if home == HOST:
        return on_host(buffer)
    return reach(buffer if isinstance(buffer, Resident) else Resident(HOST, buffer), home, True)


def read(buffer: Flat) -> Any:
    """The values on the host, never to be written. A resident keeps no copy of them there."""
    return on_host(buffer) if HOST in homes(buffer) else np.asarray(buffer)


def like(array: Any, buffers: Sequence[Flat]) -> Flat:
    """A new array as a result of these buffers: resident if any of them is."""
    if any(isinstance(each, Resident) for each in buffers):
        return Resident(homes(array)[0], array)
    return on_host(array)


def computing(home: str) -> contextlib.AbstractContextManager[Any]:
    """Within it, operators and NumPy's functions may be used on arrays in `home`."""
    return np.errstate(all="ignore") if home == HOST else this_machine().gpu(home).computing()


def apply(function: Callable[..., Any], *buffers: Flat) -> Flat:
    home = home_of(buffers)
    arrays = [array_in(each, home) for each in buffers]
    with computing(home):
        return like(function(*arrays), buffers)


def bare(array: Any) -> Any:
    """A resident's NumPy or CuPy array, never to be written, or a scalar as an array."""
    if isinstance(array, Resident):
        return array_in(array, home_of([array]))
    return np.asarray(array) if isinstance(array, np.generic) else array


def mapped(function: Callable[[Any], Any], array: Any) -> Any:
    """As `apply`, for an array of any shape, which may also be CuPy's."""
    if not is_cupy(array):
        return apply(lambda x: function(x)[...], array)
    (engine := this_machine().gpu(homes(array)[0])).wait_for_caller()
    with engine.computing():
        return function(array)


def conjugate(array: Any) -> Any:
    return mapped(np.conjugate, array) if array.dtype.kind == "c" else array


def reduce(function: Callable[..., Any], *buffers: Flat) -> Any:
    """A NumPy scalar."""
    home = home_of(buffers)
    arrays = [array_in(each, home) for each in buffers]
    with computing(home):
        value = function(*arrays)
        return value.dtype.type(value.item())


def empty(home: str, size: int, dtype: DType) -> Any:
    machine = this_machine()
    return (machine.pool if home == HOST else machine.gpu(home)).empty((size,), dtype)


def part(buffer: Flat, start: int, size: int) -> Flat:
    """A view, which keeps the whole buffer alive."""
    return like(array_in(buffer, home_of([buffer]))[start : start + size], [buffer])


def views(whole: Any, places: Sequence[Any]) -> list[Any]:
    """Of a flat NumPy or CuPy array, each by its start, end and shape."""
    if isinstance(whole, np.ndarray):
        return [whole[start:end].reshape(shape) for start, end, shape in places]
    kind, dtype, data, size = type(whole), whole.dtype, whole.data, whole.dtype.itemsize
    return [kind(shape, dtype, data + start * size) for start, _, shape in places]


def move(sources: Sequence[Any], moves: Moves, size: int, dtype: DType) -> Any:
    """A new flat array, zero where no box lands. The sources are arrays of `dtype` in one home."""
    from hybridsched.runtime.blocks.copying import run_moves

    home = homes(sources[0])[0]
    target = empty(home, size, dtype)
    if moves.elements < size:
        with computing(home):
            target.fill(0)
    run_moves(moves, sources, target)
    return target


def rearranged(buffer: Flat, moves: Moves, size: int) -> Flat:
    source = array_in(buffer, home_of([buffer]))
    return like(move([source], moves, size, buffer.dtype), [buffer])
