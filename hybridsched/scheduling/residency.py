"""What each GPU keeps between tasks: results that wait for their readers, and reused inputs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridsched.cost.operation import ON_HOST, Graph
from hybridsched.model.bounds import Bounds, bounds_of, extents
from hybridsched.model.dtypes import gpu_supports
from hybridsched.scheduling.cache import Cache, Entry
from hybridsched.scheduling.progress import Part, Progress, Tile, Work, is_large


@dataclass(eq=False, slots=True)
class Window:
    """A region of an array that tasks read. An operand's has no tiles."""

    bounds: Bounds
    nbytes: int
    tiles: list[Tile]
    readers: list[int] = field(default_factory=list)
    passed: int = 0
    """How many of the readers are known to have started."""


Kept = Window | Part


class Need(NamedTuple):
    """An input whose place matters."""

    position: int
    window: Window
    parts: tuple[Part, ...]


class Release(NamedTuple):
    """Take an array off a GPU: to its host if it has a next use, else for good."""

    handle: int
    next_use: float | None


class Uses:
    """When each window is read next, in the graph's own order."""

    def __init__(self, graph: Graph, progress: Progress) -> None:
        self._progress = progress
        self._started = bytearray(len(graph.tasks))
        self._over: dict[Tile, list[Window]] = {}
        self._windows: dict[tuple[int, Bounds], Window] = {}
        read = [list(self._read_by(graph, number)) for number in range(len(graph.tasks))]
        self._read = [[x for x in each if x[1].tiles or len(x[1].readers) > 1] for each in read]
        tiles = (tile for each in progress.tiles.values() for tile in each.values())
        self.keepable_bytes = sum(
            [x.nbytes for x in self._windows.values() if x.tiles or len(x.readers) > 1]
            + [x.nbytes * len(x.tasks) for x in tiles if len(x.tasks) > 1 and is_large(x.nbytes)]
        )

    def needs(self, work: Work) -> list[Need]:
        if work.parts:
            tile = work.tile
            return [
                Need(position, Window(tile.bounds, tile.nbytes, [tile]), (part,))
                for position, part in enumerate(work.parts)
            ]
        return [
            Need(position, window, tuple([tile.parts[0] for tile in window.tiles]))
            for position, window in self._read[work.number]
        ]

    def may_stay(self, work: Work) -> bool:
        """Whether the result is of use on the GPU that makes it."""
        tile = work.tile
        if not work.is_whole:
            return is_large(tile.nbytes)
        windows = self._over.get(tile, ())
        is_read_alone = bool(windows) and all(len(each.tiles) == 1 for each in windows)
        return is_read_alone and tile.target not in self._progress.results

    def start(self, work: Work) -> None:
        if not work.parts:
            self._started[work.number] = True

    def restart(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number < len(self._started):
                self._started[number] = False
        for window in self._windows.values():
            window.passed = 0

    def next_use(self, kept: Kept) -> float:
        if isinstance(kept, Part):
            return self.next_use_of_tile(kept.tile) if kept.is_whole else -1.0
        readers = kept.readers
        while kept.passed < len(readers) and self._started[readers[kept.passed]]:
            kept.passed += 1
        return readers[kept.passed] if kept.passed < len(readers) else math.inf

    def next_use_of_tile(self, tile: Tile) -> float:
        return min(map(self.next_use, self._over.get(tile, ())), default=math.inf)

    def _read_by(self, graph: Graph, number: int) -> Iterator[tuple[int, Window]]:
        task = graph.tasks[number]
        for position, source in enumerate(task.sources):
            if (shape := graph.shapes.get(source)) is None:
                continue
            operand, is_made = task.arrays[position], source in self._progress.tiles
            if not is_large(math.prod(shape) * operand.dtype.itemsize):
                continue
            movable = operand.dtype.isnative and gpu_supports(operand.dtype)
            if not is_made and (operand.resident or operand.homes != ON_HOST or not movable):
                continue
            bounds = bounds_of(task.regions[position], shape)
            if (window := self._windows.get((source, bounds))) is None:
                tiles = self._progress.tiles_under(source, bounds) if is_made else []
                nbytes = math.prod(extents(bounds)) * operand.dtype.itemsize
                window = self._windows[source, bounds] = Window(bounds, nbytes, tiles)
                for tile in tiles:
                    self._over.setdefault(tile, []).append(window)
            if window.readers[-1:] != [number]:
                window.readers.append(number)
            yield position, window


class Residency:
    """One device's accounts, and the releases that it has yet to confirm.

    Every task carries all of those, since tasks that are in flight may start in any order.
    """

    def __init__(self, capacity_bytes: int, uses: Uses, handles: "itertools.count[int]") -> None:
        self._uses, self._handles = uses, handles
        self.cache = Cache[Kept](capacity_bytes, uses.next_use)
        self.releases: dict[Release, None] = {}

    def holds(self, need: Need) -> bool:
        entries = self.cache.entries
        return need.window in entries or (len(need.parts) == 1 and need.parts[0] in entries)

    def pin(self, needs: Iterable[Need]) -> list[Kept]:
        """Those that are here, before anything is evicted for the others."""
        entries, pinned = self.cache.entries, list[Kept]()
        for need in needs:
            if self.holds(need):
                pinned.append(need.window if need.window in entries else need.parts[0])
                entries[pinned[-1]].pins += 1
        return pinned

    def admit(self, key: Kept, nbytes: int, next_use: float, handle: int | None = None) -> bool:
        """If admitted, it is pinned."""
        if (victims := self.cache.victims(nbytes, next_use)) is None:
            return False
        for victim in victims:
            use = self._uses.next_use(victim) if isinstance(victim, Part) else None
            self.releases[Release(self.cache.remove(victim).handle, use)] = None
        self.cache.add(key, Entry(next(self._handles) if handle is None else handle, nbytes, 1))
        return True

    def unpin(self, pinned: Iterable[Kept]) -> None:
        for key in pinned:
            if (entry := self.cache.entries.get(key)) is not None:
                entry.pins -= 1
                is_copy = isinstance(key, Window)
                if is_copy and not entry.pins and self._uses.next_use(key) == math.inf:
                    self.drop(key, entry.handle)

    def drop(self, key: Kept, handle: int) -> None:
        if key in self.cache.entries:
            self.cache.remove(key)
        self.releases[Release(handle, None)] = None
