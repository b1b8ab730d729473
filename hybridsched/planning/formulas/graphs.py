"""Makes tasks of a formula's sums: one for a group of several, and several for a large one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridsched.cost.operation import Graph, Operation, Task
from hybridsched.cost.profile import Kind
from hybridsched.errors import MemoryLimitError
from hybridsched.model.bounds import Bounds, bounds_of, extents, region_from
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.routine import Cut, Piece, count_pieces, lengths, pieces, region_of, resized
from hybridsched.planning.arena import Arena
from hybridsched.planning.chain import OUTPUT, SCRATCH, Chain, Link, Use
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.cutting import Cutter
from hybridsched.planning.formulas.grouping import Grain, Group, Grouping, operands_of
from hybridsched.planning.formulas.site import Place, Site, halved
from hybridsched.planning.formulas.sizing import Sizing
from hybridsched.planning.formulas.terms import Sum, Summand, sums_of
from hybridsched.planning.graphs import SUM_BYTES_PER_S

_MOST_TILES = 2**14
_MOST_SUMMANDS = 128  # of one task, which has all their files open


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    constants: tuple[NDArray[Any], ...]
    """The factors, which follow the formula's own operands."""
    roots: tuple[Place, ...]
    is_cut: bool
    has_chains: bool


def compile_formula(sizing: Sizing, grain: Grain) -> Compiled:
    return _Compiler(sizing, grain).run()


class _Compiler:
    def __init__(self, sizing: Sizing, grain: Grain) -> None:
        self._sizing, self._grain = sizing, grain
        self._site = site = Site(sizing, grain.may_cut)
        self._entries, self._leaves, self._made = site.entries, site.leaves, site.made
        self._constants: dict[object, tuple[int, NDArray[Any]]] = {}
        self._interned: dict[object, Any] = {}

    def run(self) -> Compiled:
        sizing, roots = self._sizing, self._sizing.formula.roots
        timed = sizing.timed if self._grain.may_cut else {}
        apart = {at for at, each in timed.items() if sizing.parts(at, each) > 1}
        sums, kinds = sums_of(sizing.formula, sizing.plain, apart), {x.kind for x in sizing.devices}
        sums = [each if each.only in kinds else each._replace(only=None) for each in sums]
        for summand in (summand for each in sums for summand in each.summands):
            for factor in summand.factors:
                self._constant(factor, summand.work.dtype)
        grouping = Grouping(sizing, self._grain, sums)
        site, first = self._site, len(self._leaves) + len(self._constants)
        site.first_free = first + len(grouping.groups)
        for group in grouping.groups:
            target = first + group.number
            if not group.sums[0].summands:
                site.apply(group.sums[0].position, group.sums[0].only)
            elif len(group.sums) > 1:
                self._bundle(group, target, grouping)
            else:
                self._single(group, target)
        places = tuple(self._made.get(root) or site.place(root) for root in roots)
        graph = site.graph(tuple(dict.fromkeys(place.array for place in places)))
        constants = tuple(value for _, value in self._constants.values())
        is_cut = site.has_chosen_tiles or any(group.parts > 1 for group in grouping.groups)
        return Compiled(graph, constants, places, is_cut, grouping.has_chains)

    def _bundle(self, group: Group, target: int, grouping: Grouping) -> None:
        """What others need lies end to end in the output, and the rest in turn in the scratch."""
        dtype, draft, arena = group.sums[0].summands[0].work.dtype, _Draft(), Arena()
        shared = {each.position for each in group.sums if grouping.unread[each.position]}
        last_reader = {at: each for each in group.sums for at in operands_of(each)}
        end = 0
        shape: Shape = ()
        for each in group.sums:
            at, nbytes = each.position, grouping.nbytes(each.position)
            if at not in shared:
                use = Use(SCRATCH, self._entries[at].shape, arena.take(nbytes) // dtype.itemsize)
            else:
                use = Use(OUTPUT, self._entries[at].shape, end if len(shared) > 1 else None)
                end += nbytes // dtype.itemsize
                shape, self._made[at] = (
                    (end,) if len(shared) > 1 else use.shape,
                    Place(target, use.offset),
                )
            draft.inside[at] = use
            for number, summand in enumerate(each.summands):
                self._link(draft, summand, (), (), number > 0, use)
            for read in dict.fromkeys(operands_of(each)):
                if read in draft.inside and read not in shared and last_reader[read] is each:
                    arena.give(
                        (draft.inside[read].offset or 0) * dtype.itemsize, grouping.nbytes(read)
                    )
        self._site.declare(target, shape, dtype)
        chain = Chain(tuple(draft.links), shape, dtype, arena.nbytes // dtype.itemsize)
        self._add("batch", chain, draft, target, bounds_of(None, shape), group.sums[0].only)

    def _single(self, group: Group, target: int) -> None:
        (each,), parts = group.sums, group.parts
        summands, work = each.summands, each.summands[0].work
        self._site.declare(target, work.shape, work.dtype)
        if len(summands) > 1:
            self._cut_sum(each, target, parts)
        else:
            cuts = self._shares(work, group.timed.kind, parts)
            is_sliced = any(cut.label not in work.tree.output for cut in cuts)
            name = "slices" if is_sliced else "tile" if cuts else "network"
            for piece in pieces(cuts):
                bounds = bounds_of(region_of(work.tree.output, cuts, piece), work.shape)
                self._task(name, each, [(summands[0], cuts)], piece, target, bounds)
                nbytes = math.prod(extents(bounds)) * work.dtype.itemsize
                self._site.partial_bytes += is_sliced * nbytes
        self._made[each.position] = Place(target)

    def _shares(self, work: Contraction, kind: Kind, parts: int) -> tuple[Cut, ...]:
        if parts > 1 and (work, kind, parts) not in self._interned:
            cutter = Cutter(work.tree, work.sizes, work.dtype, self._sizing.fastest(kind).profile)
            cutter.share(parts, SUM_BYTES_PER_S)
            self._interned[work, kind, parts] = cutter.cuts
        return self._interned.get((work, kind, parts), ())

    def _cut_sum(self, each: Sum, target: int, parts: int) -> None:
        """Into tiles that can accumulate on a GPU, and those into runs of summands."""
        summands, work = each.summands, each.summands[0].work
        size, room = math.prod(work.shape), self._site.gpu_room // work.dtype.itemsize
        axes = halved(
            work.shape, min(size if each.only == "cpu" else room, size * len(summands) // parts)
        )
        if (tiles := count_pieces(axes)) > _MOST_TILES:
            raise MemoryLimitError(f"a sum would need {tiles:,} tiles to fit a GPU's budget")
        runs = min(max(-(-parts // tiles), -(-len(summands) // _MOST_SUMMANDS)), len(summands))
        cut = [
            (one, tuple(Cut(one.work.tree.output[x.label], x.extent, x.chunk) for x in axes))
            for one in summands
        ]
        self._site.partial_bytes += (runs > 1) * runs * size * work.dtype.itemsize
        for piece in pieces(axes):
            bounds = bounds_of(region_of(tuple(range(len(work.shape))), axes, piece), work.shape)
            for run in range(runs):
                own = cut[run * len(cut) // runs : (run + 1) * len(cut) // runs]
                self._task("terms", each, own, piece, target, bounds)

    def _task(
        self,
        name: str,
        each: Sum,
        summands: Sequence[tuple[Summand, tuple[Cut, ...]]],
        piece: Piece,
        target: int,
        bounds: Bounds,
    ) -> None:
        draft, shape = _Draft(merges=len(summands) > 1), extents(bounds)
        for number, (summand, cuts) in enumerate(summands):
            self._link(draft, summand, cuts, piece, number > 0, Use(OUTPUT, shape))
        links = tuple(draft.links)
        operation: Operation = links[0].work
        if len(links) > 1 or not all(use.is_whole for use in links[0].uses):
            operation = self._interned.setdefault(links, Chain(links, shape, operation.dtype))
        self._add(name, operation, draft, target, bounds, each.only)

    def _link(
        self,
        draft: "_Draft",
        summand: Summand,
        cuts: tuple[Cut, ...],
        piece: Piece,
        adds: bool,
        output: Use,
    ) -> None:
        work, uses = summand.work, []
        labels = {cut.label for cut in cuts}
        for at, axes, term in zip(summand.operands, summand.axes, work.tree.terms):
            shape, bounds = self._entries[at].shape, None
            if labels and not labels.isdisjoint(term):
                folded = tuple([work.sizes[label] for label in term])
                bounds = bounds_of(region_of(term, cuts, piece), folded)
            uses.append(self._use(draft, at, shape, axes, bounds))
        for factor in summand.factors:
            uses.append(Use(draft.source(self._constant(factor, work.dtype), None), ()))
        if cuts or adds:
            key = work, cuts, lengths(piece), adds
            if key not in self._interned:
                sizes = resized(work.sizes, cuts, lengths(piece))
                self._interned[key] = Contraction(
                    work.tree, sizes, work.dtype, adds, work.conjugated
                )
            work = self._interned[key]
        draft.links.append(Link(work, (*uses, output)))

    def _use(
        self, draft: "_Draft", at: int, shape: Shape, axes: Term | None, bounds: Bounds | None
    ) -> Use:
        if at not in self._leaves and at in draft.inside:
            return draft.inside[at]._replace(axes=axes)
        array, offset = self._leaves.get(at) or self._site.place(at)
        if offset is None and axes is None:
            return Use(draft.source(array, bounds), shape if bounds is None else extents(bounds))
        return Use(draft.source(array, None), shape, offset, axes, bounds)

    def _add(
        self,
        name: str,
        operation: Operation,
        draft: "_Draft",
        target: int,
        bounds: Bounds,
        only: Kind | None,
    ) -> None:
        sources = tuple([array for array, _ in draft.sources])
        regions = tuple([None if x is None else region_from(x) for _, x in draft.sources])
        is_partial = name in ("slices", "terms")
        output = self._sizing.dense(operation.shape, operation.dtype) if is_partial else None
        arrays = (*[self._site.operands[x] for x in sources], output or self._site.operands[target])
        arrays = self._interned.setdefault(tuple(map(id, arrays)), arrays)
        task = Task(name, operation, sources, regions, target, region_from(bounds), arrays, only)
        self._site.tasks.append(task)

    def _constant(self, factor: Any, dtype: DType) -> int:
        key = repr(factor), dtype
        if key not in self._constants:
            array = len(self._leaves) + len(self._constants)
            value = np.array(int(factor) % 2**64, np.uint64) if dtype.kind in "iu" else factor
            with np.errstate(over="ignore"):
                self._constants[key] = array, np.asarray(value).astype(dtype)
            self._site.operands[array] = self._sizing.dense((), dtype)
        return self._constants[key][0]


class _Draft:
    """A task's links so far. With `merges`, an input that several of them read is listed once."""

    def __init__(self, merges: bool = True) -> None:
        self.links: list[Link] = []
        self.sources: list[tuple[int, Bounds | None]] = []
        self.inside: dict[int, Use] = {}
        self._positions: dict[object, int] | None = {} if merges else None

    def source(self, array: int, bounds: Bounds | None) -> int:
        position = len(self.sources)
        if self._positions is not None:
            position = self._positions.setdefault((array, bounds), position)
        if position == len(self.sources):
            self.sources.append((array, bounds))
        return position
