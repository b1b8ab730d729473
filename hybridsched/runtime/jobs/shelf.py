"""What one device keeps for one job. The router decides; this only obeys."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

from hybridsched.backends.host_memory import Array
from hybridsched.runtime.arrays import homes
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.spill import HostStore
from hybridsched.scheduling.residency import Release


class Shelf:
    """Results are on the GPU or in `store`, by handle. Copies of inputs are only on the GPU."""

    def __init__(self, store: HostStore) -> None:
        self.store = store
        self._results: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        self._lent: dict[object, Any] = {}
        self._lock, self._loading = threading.RLock(), threading.Lock()

    def release(self, releases: Iterable[Release]) -> None:
        """Doing one twice does no harm."""
        for handle, next_use in releases:
            with self._lock:
                if next_use is None:
                    self.store.drop(handle)
                elif handle in self._results:
                    self.on_host(handle, next_use)
                    self.store.leave(handle, next_use)
                self._results.pop(handle, None)
                self._copies.pop(handle, None)

    def clear_gpu(self) -> None:
        with self._lock:
            self._copies.clear()
            self.release([Release(handle, math.inf) for handle in self._results])

    def keep(self, handle: int, array: Any) -> None:
        self._results[handle] = array

    def on_gpu(self, handle: int) -> Any:
        """None unless the result is there."""
        return self._results.get(handle)

    def on_host(self, handle: int, next_use: float = -1.0) -> Array:
        """Pinned in the store. Raises `KeyError` if the result is gone."""
        with self._lock:
            if handle in self.store:
                return self.store.take(handle)
            array = self._results[handle]
            host = self.store.new(handle, array.shape, array.dtype, next_use)
            this_machine().gpu(homes(array)[0]).download(array, host)
            return host

    def copy(self, handle: int, load: Callable[[], Any]) -> Any:
        """Loaded by whichever task needs it first."""
        if (array := self._copies.get(handle)) is None:
            with self._loading:
                if (array := self._copies.get(handle)) is None:
                    array = self._copies[handle] = load()
        return array

    def lend(self, loan: object, array: Any) -> None:
        """Another process is about to read this GPU memory, so no eviction may free it."""
        self._lent[loan] = array

    def take_back(self, loan: object) -> None:
        self._lent.pop(loan, None)

    def clear(self) -> None:
        with self._lock:
            self._results.clear()
            self._copies.clear()
