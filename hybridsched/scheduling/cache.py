"""Which arrays a memory of fixed size keeps: those that are needed soonest."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Entry:
    handle: int
    nbytes: int
    pins: int = 0
    """The running tasks that use it."""


class Cache(Generic[Key]):
    """Only the accounts. `next_use` orders keys by when they are needed again."""

    def __init__(self, capacity_bytes: int, next_use: Callable[[Key], float]) -> None:
        self.capacity_bytes, self._next_use = capacity_bytes, next_use
        self.entries: dict[Key, Entry] = {}
        self.used_bytes = 0

    def victims(self, nbytes: int, next_use: float) -> list[Key] | None:
        """What must go for an array with this next use; None if it should stay out itself."""
        missing = self.used_bytes + nbytes - self.capacity_bytes
        if missing <= 0:
            return []
        uses = {key: self._next_use(key) for key, x in self.entries.items() if not x.pins}
        chosen = []
        for key in sorted(uses, key=uses.__getitem__, reverse=True):
            if uses[key] <= next_use:
                break
            chosen.append(key)
            if (missing := missing - self.entries[key].nbytes) <= 0:
                return chosen
        return None

    def add(self, key: Key, entry: Entry) -> Entry:
        self.entries[key] = entry
        self.used_bytes += entry.nbytes
        return entry

    def remove(self, key: Key) -> Entry:
        entry = self.entries.pop(key)
        self.used_bytes -= entry.nbytes
        return entry
