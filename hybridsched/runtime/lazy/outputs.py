"""Where the results of a graph are made, and how they reach the caller."""

import functools
import math
import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.dtypes import compute_dtype, numeric_dtype
from hybridsched.model.units import format_bytes
from hybridsched.planning.formulas.graphs import Compiled
from hybridsched.runtime.lazy.array import Lazy, lazy
from hybridsched.runtime.lazy.planner import Wanted
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.spill import Allocate, on_disk
from hybridsched.scheduling.progress import is_large
from hybridsched.storage import Sink, Stored, mapped


class Outputs:
    """Checks each `out` at once. A file changes only when all results are complete."""

    def __init__(self, wanted: Wanted, outs: Sequence[Any], free_bytes: int) -> None:
        self._roots, self._lock = [(x.shape, x.dtype) for x in wanted.roots], threading.Lock()
        self._outs: list[Any] = []
        self._places: list[Any] = []
        self.results: dict[int, Array] = {}
        host_bytes = sum(
            {x._token: x.nbytes for x, out in zip(wanted.roots, outs) if out is None}.values()
        )
        if host_bytes > free_bytes:
            raise MemoryLimitError(
                f"the result needs {host_bytes:,} bytes ({format_bytes(host_bytes)}) but "
                f"host memory has {free_bytes:,} ({format_bytes(free_bytes)}); "
                "give a file as out"
            )
        try:
            for root, out in zip(wanted.roots, outs):
                self._outs.append(out if out is None else checked_out(root, out))
            targets = Counter(out.target for out in self._outs if isinstance(out, Sink))
            for (path, key), count in targets.items():
                if count > 1:
                    raise InputError(
                        f"{count} results have {path}{f':/{key}' * bool(key)} as their out"
                    )
        except BaseException:
            self.abort()
            raise
        # For results that cannot be made in their `out`. A limit leaves no room for them.
        self._spare_bytes = 0 if wanted.host_limit else (free_bytes - host_bytes) // 4
        self._is_clear = [not _is_read(out, wanted.leaves) for out in self._outs]

    def allocate(self, compiled: Compiled | None, empty: Allocate, is_shared: bool) -> None:
        """With `is_shared`, other processes write, and of the caller's arrays reach only files."""
        places = iter(compiled.roots if compiled else ())
        for (shape, dtype), out, is_clear in zip(self._roots, self._outs, self._is_clear):
            self._places.append(place := next(places) if math.prod(shape) else None)
            if compiled and place and place.array not in self.results:
                room, dtype = out.array if isinstance(out, Sink) else out, compute_dtype(dtype)
                fits = room is not None and place.offset is None and room.dtype == dtype
                if not (fits and is_clear and (not is_shared or isinstance(out, Sink))):
                    shape = compiled.graph.shapes[place.array]
                    nbytes = math.prod(shape) * dtype.itemsize
                    is_spilt = out is not None and is_large(nbytes) and nbytes > self._spare_bytes
                    self._spare_bytes -= nbytes * (out is not None and not is_spilt)
                    room = (on_disk if is_spilt else empty)(shape, dtype)
                self.results[place.array] = room

    def deliver(self, own: Any = None) -> list[Any]:
        """`own` turns an array that the graph made into one that the caller may keep."""
        with self._lock:
            if own is not None:
                for number, out in enumerate(self._outs):
                    if out is None and (place := self._places[number]):
                        self.results[place.array] = own(self.results[place.array])
            values = [self._value(number) for number in range(len(self._outs))]
            return [lazy(x.commit()) if isinstance(x, Sink) else x for x in values]

    def abort(self) -> None:
        with self._lock:
            for out in self._outs:
                if isinstance(out, Sink):
                    out.abort()

    def _value(self, number: int) -> Any:
        (shape, dtype), out, place = self._roots[number], self._outs[number], self._places[number]
        made = self.results[place.array] if place else np.empty(shape, dtype)
        if place and place.offset is not None:
            made = made[place.offset : place.offset + math.prod(shape)].reshape(shape)
        if out is None:
            is_taken = any(made is getattr(x, "array", x) for x in self._given)
            made = made.astype(dtype, copy=is_taken)
            return made if made.ndim else made[()]
        room = out.array if isinstance(out, Sink) else out
        if made is not room and made.size:
            host_memory.copy(room, made, this_machine().cpu.team)
        return out

    @functools.cached_property
    def _given(self) -> list[Any]:
        return [out for out in self._outs if out is not None]


def checked_out(root: Lazy, out: Any) -> Any:
    """An array that can hold the result, or a sink for a path."""
    if isinstance(out, str | os.PathLike):
        return Sink(out, root.shape, root.dtype)
    if not isinstance(out, np.ndarray):
        raise InputError(f"out must be a NumPy array or a path, not {type(out).__name__}")
    if not out.flags.writeable:
        raise InputError("out is read-only")
    if out.shape != root.shape:
        raise InputError(f"out has shape {out.shape} but the result has shape {root.shape}")
    if not np.can_cast(root.dtype, numeric_dtype(out.dtype, "out"), "same_kind"):
        raise InputError(f"the result is {root.dtype}, which out's dtype {out.dtype} cannot hold")
    return out


def _is_read(out: Any, leaves: Sequence[Any]) -> bool:
    """Whether writing to the caller's array might change an input. Two maps may share a file."""
    if not isinstance(out, np.ndarray):
        return False
    file = mapped(out)
    for leaf in leaves:
        if isinstance(leaf, np.ndarray) and np.may_share_memory(leaf, out):
            return True
        stored = mapped(leaf) if file and isinstance(leaf, np.ndarray) else leaf
        if (
            file
            and isinstance(stored, Stored)
            and os.path.realpath(stored.place.path) == os.path.realpath(file.place.path)
        ):
            return True
    return False
