"""Keeps a solver's resident tensors within budgets: on a GPU, then in host memory, then on disk."""

import logging
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import HOST
from hybridsched.errors import MemoryLimitError
from hybridsched.model.units import KIB, MIB
from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.spill import on_disk
from hybridsched.scheduling.cache import Cache, Entry

_log = logging.getLogger(__name__)

_SHARE_OF_AVAILABLE = 0.7
_GRAINS, _LEAST_WANTED_GRAINS = 16, 4  # each value of a call's limit is planned for anew
_ROUNDING_BYTES = 8 * KIB  # CuPy's pool rounds each of the work's arrays up to 512 bytes
_NOW = 0.0
_LEAST_FILE_BYTES, _FILE_SHARE, _ALIGNMENT = MIB, 4, 256


class ResidentCache:
    """It refers to tensors weakly. One that it has seen but is no longer told of leaves first."""

    def __init__(self, memory_limit: int | None, host_limit: int | None) -> None:
        self._limit, self._host_limit = memory_limit, host_limit or memory_limit
        self._known: weakref.WeakValueDictionary[int, Resident] = weakref.WeakValueDictionary()
        self._lock, self._files, self._has_warned = threading.Lock(), _Files(), False
        self._is_strict = self._host_limit is not None
        self._slack_bytes = 0
        """Without a caller's limit, tensors are counted again only once they may have grown so."""
        self.spilt_bytes = {"host": 0, "disk": 0}

    def recount(self) -> None:
        """The next `arrange` looks at every tensor."""
        self._slack_bytes = 0

    def arrange(
        self, home: str, needed: Iterable[Any], idle: Iterable[Any], nbytes: int, workspace: int
    ) -> int | None:
        """Gives the limit for the work's calls."""
        with self._lock:
            now = list({id(each): each for each in residents(needed)}.values())
            for each in now:
                if id(each) not in self._known:
                    self._known[id(each)] = each
                    self._slack_bytes -= each.nbytes
            allowed = None
            if self._limit is not None:
                nbytes += _ROUNDING_BYTES * (home != HOST)
                held = sum(dict(_buffer(each, home) for each in now).values())
                allowed = workspace = self._workspace(self._limit, home, held + nbytes, workspace)
            if self._is_strict or self._slack_bytes <= nbytes + workspace:
                self._evict(home, now, list(residents(idle)), nbytes + workspace)
            self._slack_bytes -= nbytes
            if allowed:  # a call would stream operands that exceed its limit, again and again
                for each in now:
                    each._on(home)
            return allowed

    def to_host(self, resident: Resident, gpu: str) -> None:
        self.spilt_bytes["host"] += resident.nbytes * (HOST not in resident.devices)
        resident._leave(gpu)

    def _workspace(self, limit: int, home: str, held_bytes: int, wanted_bytes: int) -> int:
        room = max(limit, self._host_limit or 0) if home == HOST else limit
        grain = max(limit // _GRAINS, 1)
        wanted = min(max(-(-wanted_bytes // grain), _LEAST_WANTED_GRAINS), _GRAINS)
        if (spare := (room - held_bytes) // grain) > 0:
            return min(wanted, spare) * grain
        problem = (
            f"the tensors in use at one time need {held_bytes:,} bytes and a workspace of at least "
            f"{grain:,}, but the limit for {home} is {room:,}; raise memory_limit"
        )
        if home != HOST:
            raise MemoryLimitError(problem)
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s. Going on beyond it, with all other tensors on disk", problem)
        return wanted * grain

    def _evict(self, home: str, now: list[Resident], idle: list[Resident], nbytes: int) -> None:
        self._known.update({id(each): each for each in idle})
        known = list(self._known.values())
        uses = {id(each): float(len(idle) - i) for i, each in enumerate(idle)}
        uses |= dict.fromkeys(map(id, now), _NOW)
        nbytes += sum([each.nbytes for each in now if not _is_in(each, home)])
        if self._host_limit is None:
            available = this_machine().free_bytes(CPU, nbytes)
            self._host_limit = int(_SHARE_OF_AVAILABLE * available)

        def victims(place: str, limit: int, held: list[Resident]) -> list[Resident]:
            return _needed_last(held, place, uses, limit - nbytes * (place == home))

        leaving: dict[int, tuple[Resident, list[str]]] = {}
        if self._limit is not None:
            for gpu in {place for each in known for place in each.devices} - {HOST}:
                for each in victims(gpu, self._limit, [x for x in known if gpu in x.devices]):
                    leaving.setdefault(id(each), (each, []))[1].append(gpu)
        for_host = [
            x for x in known if not x._is_on_disk and (HOST in x.devices or id(x) in leaving)
        ]
        on_disk_bytes = sum([each.nbytes for each in known if each._is_on_disk])
        for each in victims(HOST, self._host_limit, for_host):
            if each.devices != (HOST,) and id(each) not in leaving:
                each._forget_host()
            else:
                each._wait_in(self._files.copy_of(each, on_disk_bytes))
                self.spilt_bytes["disk"] += each.nbytes
                on_disk_bytes += each.nbytes
        for each, places in leaving.values():
            for gpu in places:
                self.to_host(each, gpu)
        self._slack_bytes = self._host_limit - sum([each.nbytes for each in known])


def residents(tensors: Iterable[Any]) -> Iterable[Resident]:
    values = (getattr(each, "_data", each) for each in tensors)
    return (each for each in values if isinstance(each, Resident))


def _is_in(resident: Resident, home: str) -> bool:
    return home in resident.devices and not (home == HOST and resident._is_on_disk)


def _buffer(resident: Resident, home: str) -> tuple[int, int]:
    """The identity and size of what its copy there keeps alive, or would take if it came."""
    if not _is_in(resident, home):
        return id(resident), -(-resident.nbytes // 512) * 512
    array = resident._copies[home]
    if home != HOST:
        return id(array.data.mem), array.data.mem.size
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array), array.nbytes


def _needed_last(
    held: Sequence[Resident], home: str, uses: dict[int, float], capacity_bytes: int
) -> list[Resident]:
    """Those that must go. Views of one buffer go together, since only that frees it."""
    next_use: dict[int, float] = {}
    sharing, cache = defaultdict(list), Cache[int](capacity_bytes, next_use.__getitem__)
    for each in held:
        key, nbytes = _buffer(each, home)
        entry = cache.entries.get(key) or cache.add(key, Entry(0, nbytes))
        next_use[key] = min(uses.get(id(each), math.inf), next_use.get(key, math.inf))
        entry.pins = int(next_use[key] == _NOW)
        sharing[key].append(each)
    if (keys := cache.victims(0, _NOW)) is None:
        keys = [key for key, entry in cache.entries.items() if not entry.pins]
    return [each for key in keys for each in sharing[key]]


class _Files:
    """Tensors share files, or a long chain would use up the process's descriptors."""

    def __init__(self) -> None:
        self._last: Callable[[], Array | None] = lambda: None
        self._used_bytes = 0

    def copy_of(self, resident: Resident, on_disk_bytes: int) -> Array:
        file, nbytes, machine = self._last(), resident.nbytes, this_machine()
        if file is None or self._used_bytes + nbytes > len(file):
            size = max(nbytes, on_disk_bytes // _FILE_SHARE, _LEAST_FILE_BYTES)
            file, self._used_bytes = on_disk((size,), np.dtype(np.uint8)), 0
            self._last = weakref.ref(file)
        room = file[self._used_bytes : self._used_bytes + nbytes]
        copy, copies = room.view(resident.dtype).reshape(resident.shape), resident._copies
        self._used_bytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if HOST not in copies:
            machine.gpu(min(copies)).download(copies[min(copies)], copy)
        elif nbytes:
            host_memory.copy(copy, copies[HOST], machine.cpu.team)
        return copy
