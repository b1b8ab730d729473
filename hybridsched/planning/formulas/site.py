"""Where a formula's tasks are gathered, and where procedures become tasks: whole, or in tiles."""

import abc
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hybridsched.cost.operation import Graph, Operand, Operation, Task
from hybridsched.cost.procedure import Procedure
from hybridsched.cost.profile import Device, Kind
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.bounds import Bounds, bounds_of, extents, overlap, region_from
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.routine import Cut, pieces
from hybridsched.planning.chain import OUTPUT, Chain, Link, Use, copying
from hybridsched.planning.formulas.formula import Applied, Generated
from hybridsched.planning.formulas.grouping import SHARE_OF_BUDGET
from hybridsched.planning.formulas.sizing import Sizing

_VAST_BYTES = 2**29  # of a generated matrix, whose tiles may spare it a triangle


class Place(NamedTuple):
    """One of the graph's arrays, or a dense part of a flat one."""

    array: int
    offset: int | None = None


class Read(NamedTuple):
    array: int
    bounds: Bounds | None = None


class NoTilesFit(MemoryLimitError):
    """It names the budget that is needed, so that none has to be searched for."""


class Tileable(Procedure):
    """A procedure that can also run as a graph of tiles."""

    tile: int | None
    """The side that the caller has asked for."""

    @abc.abstractmethod
    def gains_from_tiles(self, devices: Sequence[Device], arrays: tuple[Operand, ...]) -> bool:
        """Whether a graph is worth simulating. Each device has the memory of one task."""

    @abc.abstractmethod
    def has_tiles_for(self, devices: Sequence[Device]) -> bool:
        """Whether any fit these."""

    @abc.abstractmethod
    def in_tiles(self, site: "Site", inputs: Sequence[int]) -> Sequence[int]:
        """Add the tasks for the formula's entries at `inputs`; gives an array for each result."""


class Site:
    """Arrays from `first_free` on are numbered here."""

    def __init__(self, sizing: Sizing, may_cut: bool) -> None:
        self._sizing, self._may_cut, self.entries = sizing, may_cut, sizing.formula.entries
        leaves = [i for i, entry in enumerate(self.entries) if isinstance(entry.what, Operand)]
        self.leaves = {position: Place(number) for number, position in enumerate(leaves)}
        self.made: dict[int, Place] = {}
        self.operands = {i: sizing.operands[position] for i, position in enumerate(leaves)}
        self.shapes = {i: self.entries[position].shape for i, position in enumerate(leaves)}
        self.tasks: list[Task] = []
        self.first_free, self.partial_bytes, self.has_chosen_tiles = 0, 0, False
        budgets = (device.memory_bytes for device in sizing.devices if device.kind == "gpu")
        self.gpu_room = min(budgets, default=2**63) // SHARE_OF_BUDGET
        self.devices = sizing.task_devices
        """Those that the procedure at hand may use, with the memory that a task is sure of."""
        self._only: Kind | None = None
        self._tiles: dict[int, dict[Bounds, int]] = {}
        """For each array that is read tile by tile, the task that makes each tile."""
        self._sides: dict[int, int] = {}
        self._known: dict[object, Sequence[int]] = {}
        self._interned: dict[object, tuple[Operand, ...]] = {}

    def declare(self, target: int, shape: Shape, dtype: DType) -> None:
        self.shapes[target], self.operands[target] = shape, self._sizing.dense(shape, dtype)

    def new(self, shape: Shape, dtype: DType, side: int | None = None) -> int:
        """An array. With the `side` of its tiles, each can be read as soon as it is made."""
        target, self.first_free = self.first_free, self.first_free + 1
        self.declare(target, shape, dtype)
        if side is not None:
            self._tiles[target], self._sides[target] = {}, side
        return target

    def add(
        self,
        work: Procedure,
        reads: Iterable[Read],
        target: int | None = None,
        bounds: Bounds | None = None,
        on_host: bool = False,
    ) -> int:
        """A task, whose array is new unless it is given. `on_host` keeps it off the GPUs."""
        has_cores = any(device.kind == "cpu" for device in self._sizing.devices)
        only = "cpu" if on_host and has_cores else self._only
        return self._add(work.name, work, reads, target, bounds, only)

    def read(self, position: int, bounds: Bounds | None = None) -> Read:
        """A region of a formula's entry. If that is generated, only the region is made."""
        what, shape, dtype, _ = self.entries[position]
        if isinstance(what, Generated) and bounds is not None and position not in self.made:
            if (key := (position, bounds)) not in self._known:
                self._known[key] = [self._fill(what, bounds, None)]
            return Read(self._known[key][0])
        array, offset = self.place(position) if bounds is None else self._as_it_lies(position)
        if offset is not None:
            dtype = self.operands[array].dtype
            link = Link(copying(shape, dtype, False), (Use(0, shape, offset), Use(OUTPUT, shape)))
            if (key := (position, None)) not in self._known:  # type: ignore[assignment]
                self._known[key] = [self._add("copy", Chain((link,), shape, dtype), [Read(array)])]
            array = self._known[key][0]
        return Read(array, bounds)

    def side_of(self, position: int) -> int | None:
        """That of an entry's tiles, if it is made in tiles."""
        return self._sides.get(self.made[position].array) if position in self.made else None

    def place(self, position: int) -> Place:
        """For a reader of the whole. Tiles are joined where they are, to spare them the host."""
        array, offset = self._as_it_lies(position)
        is_result = position in self._sizing.formula.roots
        has_gpu = any(device.kind == "gpu" for device in self._sizing.devices)
        tiles = self._tiles.get(array, ())
        if len(tiles) < 2 or is_result or not has_gpu or self._nbytes(array) > self.gpu_room:
            return Place(array, offset)
        if (key := ("joined", array)) not in self._known:
            shape, dtype = self.shapes[array], self.operands[array].dtype
            links = tuple(
                Link(
                    copying(extents(bounds), dtype, False),
                    (Use(number, extents(bounds)), Use(OUTPUT, shape, None, None, bounds)),
                )
                for number, bounds in enumerate(tiles)
            )
            reads = [Read(array, bounds) for bounds in tiles]
            self._known[key] = [self._add("join", Chain(links, shape, dtype), reads)]
        return Place(self._known[key][0])

    def apply(self, position: int, only: Kind | None) -> None:
        """Procedures that give several results run once for all of them."""
        what, _, _, inputs = self.entries[position]
        assert isinstance(what, Applied)
        self._only, work = only, what.work
        self.devices = [x for x in self._sizing.task_devices if only in (None, x.kind)]
        if (key := (work, inputs, only)) not in self._known:
            if isinstance(work, Tileable) and self._is_tiled(work, inputs):
                self._known[key] = work.in_tiles(self, inputs)
            else:
                self._known[key] = [self.add(work, [self.read(each) for each in inputs])]
        arrays = self._known[key]
        if len(arrays) == len(work.results):
            self.made[position] = Place(arrays[what.result])
        else:
            assert what.unpack is not None
            self.made[position] = Place(self.add(what.unpack, [Read(arrays[0])]))
        self._only = None

    def graph(self, results: tuple[int, ...]) -> Graph:
        tasks = self._needed(results) if self._tiles else self.tasks
        targets = {task.target for task in tasks}
        host_bytes = self.partial_bytes + sum(map(self._nbytes, targets - set(results)))
        piecewise = frozenset(targets & self._tiles.keys())
        return Graph(tuple(tasks), self.shapes, results, host_bytes, piecewise)

    def _is_tiled(self, work: Tileable, inputs: Sequence[int]) -> bool:
        is_possible = work.has_tiles_for(self.devices)
        if work.tile or (is_possible and self.side_of(inputs[0])):
            return True
        described = [self._sizing.operands[each] for each in inputs]
        arrays = (*described, self._sizing.dense(work.shape, work.dtype))
        for device in self.devices:
            with contextlib.suppress(DeviceError, MemoryLimitError):
                work.demand(device, arrays)
                break
        else:
            return True
        is_generated = isinstance(self.entries[inputs[0]].what, Generated)
        least_bytes = min(self.gpu_room // 4, _VAST_BYTES)
        is_vast = is_generated and is_possible and self._sizing.nbytes(inputs[0]) > least_bytes
        chosen = self._may_cut and (is_vast or work.gains_from_tiles(self.devices, arrays))
        self.has_chosen_tiles |= chosen
        return chosen

    def _as_it_lies(self, position: int) -> Place:
        what, shape, dtype, _ = self.entries[position]
        if isinstance(what, Generated) and position not in self.made:
            self.made[position] = Place(target := self.new(shape, dtype))
            for piece in pieces(cuts := halved(shape, self.gpu_room // dtype.itemsize)):
                ranges = {cut.label: part for cut, part in zip(cuts, piece)}
                region = tuple(ranges.get(axis, slice(None)) for axis in range(len(shape)))
                self._fill(what, bounds_of(region, shape), target)
        return self.leaves.get(position) or self.made[position]

    def _fill(self, what: Generated, bounds: Bounds, target: int | None) -> int:
        work = what.part(bounds)
        only = self._only if what.has_gpu_kernel else None
        return self._add(work.name, work, (), target, None if target is None else bounds, only)

    def _add(
        self,
        name: str,
        work: Operation,
        reads: Iterable[Read],
        target: int | None = None,
        bounds: Bounds | None = None,
        only: Kind | None = None,
    ) -> int:
        reads = list(reads)
        target = self.new(work.shape, work.dtype) if target is None else target
        bounds = bounds_of(None, work.shape) if bounds is None else bounds
        if target in self._tiles:
            self._tiles[target][bounds] = len(self.tasks)
        sources = tuple([array for array, _ in reads])
        regions = tuple([None if x is None else region_from(x) for _, x in reads])
        arrays = tuple([self.operands[each] for each in (*sources, target)])
        arrays = self._interned.setdefault(tuple(map(id, arrays)), arrays)
        task = Task(name, work, sources, regions, target, region_from(bounds), arrays, only)
        self.tasks.append(task)
        return target

    def _needed(self, results: tuple[int, ...]) -> list[Task]:
        """Less the tiles that nothing reads, such as the zeros of a triangular factor."""
        wholes, numbers, needed = set(results), set[int](), []
        for number in reversed(range(len(self.tasks))):
            if (task := self.tasks[number]).target not in wholes and number not in numbers:
                continue
            needed.append(task)
            for source, region in zip(task.sources, task.regions):
                if (tiles := self._tiles.get(source)) is None or region is None:
                    wholes.add(source)
                elif (bounds := bounds_of(region, self.shapes[source])) in tiles:
                    numbers.add(tiles[bounds])
                else:
                    numbers.update(n for tile, n in tiles.items() if overlap(tile, bounds))
        return needed[::-1]

    def _nbytes(self, array: int) -> int:
        return math.prod(self.shapes[array]) * self.operands[array].dtype.itemsize


def halved(shape: Shape, elements: int) -> tuple[Cut, ...]:
    """Cuts of the axes, the longest halved first, so that a tile has at most `elements`."""
    chunks = list(shape)
    while math.prod(chunks) > max(elements, 1):
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(Cut(i, *pair) for i, pair in enumerate(zip(shape, chunks)) if pair[0] > pair[1])
