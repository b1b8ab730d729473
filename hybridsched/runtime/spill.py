"""Arrays that wait in host memory and, beyond its budget, on disk."""

import math
import threading
from collections.abc import Callable, Hashable

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array, Lease
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.shared import SharedBlock
from hybridsched.scheduling.cache import Cache, Entry
from hybridsched.scheduling.progress import is_large

Allocate = Callable[[Shape, DType], Array]


def on_disk(shape: Shape, dtype: DType) -> Array:
    """Mapped from a file without a name, which goes with the array, even after a kill."""
    block = SharedBlock(max(math.prod(shape) * dtype.itemsize, 1), is_on_disk=True)
    block.reusable = False
    return np.asarray(Lease(this_machine().pool, block, shape, dtype))


def moved_to_disk(array: Array) -> Array:
    copy = on_disk(array.shape, array.dtype)
    host_memory.copy(copy, array, this_machine().cpu.team)
    return copy


class HostStore:
    """When it is full, the array that is needed last goes to disk. Small ones are not counted."""

    def __init__(self, capacity_bytes: int, allocate: Allocate) -> None:
        self._allocate, self._lock = allocate, threading.RLock()
        self._arrays: dict[Hashable, Array] = {}
        self._next_use: dict[Hashable, float] = {}
        self._cache = Cache[Hashable](capacity_bytes, self._next_use.__getitem__)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._arrays

    def new(self, key: Hashable, shape: Shape, dtype: DType, next_use: float) -> Array:
        """It is pinned, as by `take`."""
        nbytes, cache = math.prod(shape) * dtype.itemsize, self._cache
        with self._lock:
            if not is_large(nbytes):
                array = np.empty(shape, dtype)
            elif (victims := cache.victims(nbytes, next_use)) is None:
                array = on_disk(shape, dtype)
            else:
                for victim in victims:
                    self._arrays[victim] = moved_to_disk(self._arrays[victim])
                    cache.remove(victim)
                array = self._allocate(shape, dtype)
                cache.add(key, Entry(0, nbytes, pins=1))
            self._arrays[key], self._next_use[key] = array, next_use
            return array

    def take(self, key: Hashable) -> Array:
        """It stays where it is until `leave` has been called as often."""
        with self._lock:
            if entry := self._cache.entries.get(key):
                entry.pins += 1
            return self._arrays[key]

    def leave(self, key: Hashable, next_use: float | None = None) -> None:
        with self._lock:
            if entry := self._cache.entries.get(key):
                entry.pins -= 1
                if next_use is not None:
                    self._next_use[key] = next_use

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self._cache.entries:
                self._cache.remove(key)
            self._arrays.pop(key, None)
            self._next_use.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._arrays):
                self.drop(key)
