"""What a job has made and where it lies, and so which tasks can run."""

import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridsched.cost.addition import Addition
from hybridsched.cost.operation import Graph, Operand, Task
from hybridsched.model.bounds import Bounds, bounds_of, overlap
from hybridsched.model.network import dense_strides
from hybridsched.model.units import KIB

SMALL_BYTES = 256 * KIB
_FAN_IN = 4
_stop = operator.itemgetter(1)


def is_large(nbytes: int) -> bool:
    """Smaller arrays always go to the job's owner, who also adds up such partial sums."""
    return nbytes >= SMALL_BYTES


@dataclass(eq=False, slots=True)
class Tile:
    """A region of a target, and the tasks that add up to it."""

    target: int
    bounds: Bounds
    nbytes: int
    tasks: list[int] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)
    unmade: int = 0
    """The tasks that have yet to finish."""
    is_complete: bool = False

    @property
    def is_summed_at_home(self) -> bool:
        return len(self.tasks) > 1 and not is_large(self.nbytes)

    def add(self, part: "Part") -> None:
        if self.is_summed_at_home and self.parts:
            self.parts[0].covers += part.covers
        else:
            self.parts.append(part)
        self.is_complete = self.parts[0].is_whole


Awaited = int | Tile
"""A whole target, or one tile of a piecewise one."""


@dataclass(eq=False, slots=True)
class Part:
    """The sum of some of a tile's tasks. Without a holder it is with the job's owner."""

    handle: int
    tile: Tile
    covers: list[int]
    holder: str | None
    host: str
    is_being_added: bool = False

    @property
    def is_whole(self) -> bool:
        return len(self.covers) == len(self.tile.tasks)


@dataclass(eq=False, slots=True)
class Work:
    """A task that can run. Additions of `parts` are numbered on from the graph's tasks."""

    number: int
    task: Task
    tile: Tile
    covers: list[int]
    parts: tuple[Part, ...] = ()

    @property
    def is_whole(self) -> bool:
        return len(self.covers) == len(self.tile.tasks)


class Progress:
    """Methods return the work that has become ready. `spent` collects what is no longer needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.results = graph, frozenset(graph.results)
        self.tiles: dict[int, dict[Bounds, Tile]] = {}
        self.tile_of: list[Tile] = []
        self.inputs: list[tuple[int, ...]] = []
        """For each task, the targets that it reads."""
        self.readers: dict[int, list[int]] = {}
        for number, task in enumerate(graph.tasks):
            self.inputs.append(tuple(x for x in dict.fromkeys(task.sources) if x in self.tiles))
            for source in self.inputs[-1]:
                self.readers.setdefault(source, []).append(number)
            tiles = self.tiles.setdefault(task.target, {})
            bounds = bounds_of(task.region, graph.shapes[task.target])
            if (tile := tiles.get(bounds)) is None:
                nbytes = math.prod(task.operation.shape) * task.operation.dtype.itemsize
                tile = tiles[bounds] = Tile(task.target, bounds, nbytes)
            tile.tasks.append(number)
            self.tile_of.append(tile)
        self.spent: list[Part] = []
        self.spent_targets: list[int] = []
        self._numbers = itertools.count(len(graph.tasks))
        self._grids: dict[int, list[list[tuple[int, int]]]] = {}
        self.awaited: list[Sequence[Awaited]] = [*self.inputs]
        """For each task, what must be complete before it starts."""
        self._waiters: Mapping[Any, list[int]] = self.readers
        if graph.piecewise:
            self._await_tiles()
        self._running: set[Work] = set()
        self._waiting: dict[int, int] = {}
        self._incomplete: dict[int, int] = {}
        self._unread: dict[int, int] = {}
        self._results_left = len(self.results)

    @property
    def is_done(self) -> bool:
        return not self._results_left

    def tiles_under(self, target: int, bounds: Bounds) -> list[Tile]:
        tiles = self.tiles[target]
        if bounds in tiles:
            return [tiles[bounds]]
        if target not in self._grids:
            self._grids[target] = [sorted(set(ranges)) for ranges in zip(*tiles)]
        if math.prod(map(len, grid := self._grids[target])) != len(tiles):
            return [tile for tile in tiles.values() if overlap(tile.bounds, bounds) is not None]
        met = (
            ranges[bisect_right(ranges, start, key=_stop) : bisect_left(ranges, (stop, 0))]
            for ranges, (start, stop) in zip(grid, bounds)
        )
        return [tiles[each] for each in itertools.product(*met)]

    def survey(self, lost: str | None = None) -> list[Work]:
        """All that is ready, worked out afresh: at the start, and after a loss or a failure.

        What a `lost` device held is made again, and so is whatever that needs and is gone.
        """
        added = {part for work in self._running for part in work.parts}
        covered = {number for work in self._running for number in work.covers}
        for tiles in self.tiles.values():
            for tile in tiles.values():
                if any(lost and part.holder == lost for part in tile.parts):
                    tile.parts = [part for part in tile.parts if part.holder != lost]
                    tile.is_complete = False
                for part in tile.parts:
                    part.is_being_added = part in added
                    covered.update(part.covers)
                tile.unmade = 0
        self._incomplete = {
            target: sum(not tile.is_complete for tile in tiles.values())
            for target, tiles in self.tiles.items()
        }
        self._results_left = sum(self._incomplete[target] > 0 for target in self.results)
        needed = list(self._needed(covered))
        self._waiting = {n: sum(map(self._is_incomplete, self.awaited[n])) for n in needed}
        self._unread = dict.fromkeys(self.tiles, 0)
        for number in (*needed, *(work.number for work in self._running if not work.parts)):
            self.tile_of[number].unmade += 1
            for source in self.inputs[number]:
                self._unread[source] += 1
        ready = [self._ready(number) for number in sorted(needed) if not self._waiting[number]]
        for tile in dict.fromkeys(self.tile_of):
            ready += self._additions(tile)
        return ready

    def restore(self, numbers: Iterable[int], handles: Iterator[int]) -> list[Part]:
        """Take these tasks as done, before any has started; `survey` must follow.

        Gives the parts that the owner must have, which leaves out what no task reads any more.
        """
        for number in numbers:
            tile = self.tile_of[number]
            tile.add(Part(next(handles), tile, [number], None, ""))
        self.survey()
        for target in self.tiles.keys() - self.results:
            for tile in () if self._unread[target] else self.tiles[target].values():
                tile.parts, tile.is_complete = [], False
        return [part for tile in dict.fromkeys(self.tile_of) for part in tile.parts]

    def unstarted(self) -> Iterable[int]:
        """The tasks that wait for another."""
        return self._waiting

    def held_by(self, device: str) -> list[Part]:
        return [x for tile in dict.fromkeys(self.tile_of) for x in tile.parts if x.holder == device]

    def start(self, work: Work) -> None:
        self._running.add(work)

    def abandon(self, work: Work) -> None:
        """To be followed by `survey`."""
        self._running.remove(work)

    def finish(self, work: Work, handle: int, holder: str | None, host: str) -> list[Work]:
        self._running.remove(work)
        tile = work.tile
        if work.parts:
            self.spent += work.parts
            tile.parts = [part for part in tile.parts if part not in work.parts]
        else:
            tile.unmade -= 1
            self._note_read(self.inputs[work.number])
        tile.add(Part(handle, tile, [*work.covers], holder, host))
        if not tile.is_complete:
            return list(self._additions(tile))
        self._incomplete[tile.target] -= 1
        is_last = not self._incomplete[tile.target]
        self._results_left -= is_last and tile.target in self.results
        return self._completed(tile) + (self._completed(tile.target) if is_last else [])

    def _await_tiles(self) -> None:
        graph, waiters = self._graph, dict[Awaited, list[int]]()
        for number, task in enumerate(graph.tasks):
            awaited: list[Awaited] = [x for x in self.inputs[number] if x not in graph.piecewise]
            for source, region in zip(task.sources, task.regions):
                if source in graph.piecewise:
                    awaited += self.tiles_under(source, bounds_of(region, graph.shapes[source]))
            self.awaited[number] = tuple(dict.fromkeys(awaited))
            for each in self.awaited[number]:
                waiters.setdefault(each, []).append(number)
        self._waiters = waiters

    def _is_incomplete(self, awaited: Awaited) -> bool:
        if isinstance(awaited, Tile):
            return not awaited.is_complete
        return self._incomplete[awaited] > 0

    def _needed(self, covered: set[int]) -> Iterator[int]:
        pending, seen = list(self.results), set(self.results)
        while pending:
            for tile in self.tiles[pending.pop()].values():
                for number in tile.tasks:
                    if number not in covered:
                        yield number
                        pending += [x for x in self.inputs[number] if x not in seen]
                        seen.update(self.inputs[number])

    def _ready(self, number: int) -> Work:
        del self._waiting[number]
        return Work(number, self._graph.tasks[number], self.tile_of[number], [number])

    def _completed(self, awaited: Awaited) -> list[Work]:
        ready = []
        for number in self._waiters.get(awaited, ()):
            if number in self._waiting:
                self._waiting[number] -= 1
                if not self._waiting[number]:
                    ready.append(self._ready(number))
        return ready

    def _note_read(self, sources: Iterable[int]) -> None:
        for source in sources:
            self._unread[source] -= 1
            if not self._unread[source] and source not in self.results:
                self.spent_targets.append(source)
                self._incomplete[source] = len(self.tiles[source])
                for tile in self.tiles[source].values():
                    self.spent += tile.parts
                    tile.parts, tile.is_complete = [], False

    def _additions(self, tile: Tile) -> Iterator[Work]:
        """A tree: each host's parts as they gather, and the hosts' sums at the end."""
        if len(tile.parts) < 2:
            return
        free: dict[str, list[Part]] = {}
        busy = {part.host for part in tile.parts if part.is_being_added}
        for part in tile.parts:
            if not part.is_being_added:
                free.setdefault(part.host, []).append(part)
        groups = list(free.values())
        if not (tile.unmade or busy) and all(len(parts) == 1 for parts in groups):
            groups = [[parts[0] for parts in groups]]
        for parts in groups:
            least = _FAN_IN if tile.unmade or parts[0].host in busy else 2
            for at in range(0, len(parts) - least + 1, _FAN_IN):
                yield self._addition(tile, tuple(parts[at : at + _FAN_IN]))

    def _addition(self, tile: Tile, parts: tuple[Part, ...]) -> Work:
        first, count = self._graph.tasks[tile.tasks[0]], len(parts)
        shape, dtype = first.operation.shape, first.operation.dtype
        arrays = (Operand(dtype, dense_strides(shape)),) * (count + 1)
        operation = Addition(shape, dtype, count)
        task = Task("sum", operation, (), (), tile.target, first.region, arrays, first.only)
        for part in parts:
            part.is_being_added = True
        covers = [number for part in parts for number in part.covers]
        return Work(next(self._numbers), task, tile, covers, parts)
