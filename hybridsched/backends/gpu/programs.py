"""A program loaded on a GPU: launched kernel by kernel at first, then replayed as a CUDA graph."""

from bisect import bisect_left
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends.gpu import cublas
from hybridsched.backends.gpu.cuda import Card, Lane
from hybridsched.backends.gpu.forks import Fork, Step, route_name
from hybridsched.backends.gpu.generated import Referee
from hybridsched.backends.gpu.tables import THREADS, Launch, Table
from hybridsched.model.program import (
    Gemm,
    Instruction,
    Launches,
    Permute,
    Program,
    as_deep,
    as_thin,
)

_LEAST_GRAPH_LAUNCHES = 3
_MOST_GRAPHS = 16
_BLOCKS_PER_MULTIPROCESSOR = 16
# A run with a trial is launched kernel by kernel, and a new leader means a new graph. So after each
# visit to its contests, a program of many launches keeps its ways for ten times what those cost.
_FEW_LAUNCHES, _PAUSE_PER_LAUNCH_S = 8, 3e-4


class LoadedProgram:
    """Table-driven kernels look their buffers up; the others have addresses built in."""

    def __init__(self, card: Card, program: Program, buffers: int, referee: Referee) -> None:
        self._card, self._dtype = card, program.dtype
        table = Table(buffers)
        self._built_in: dict[int, int] = {}
        """The buffers that such kernels use, each with the last launch in which they do."""
        self._steps = self._load(program.launches, 0, table)
        self._launches = len(self._steps)
        self._numbers = list(range(self._launches))
        """Of each step's first launch."""
        self.forks: list[Fork] = []
        for each in reversed(program.shortcuts):
            span = slice(each.first, each.stop)
            routes = {route_name(program.launches[span], each): self._steps[span]}
            for rival in each.rivals:
                if (name := route_name(rival, each)) not in routes:
                    routes[name] = self._load(rival, each.first, table)
            self.forks.insert(0, Fork(each, routes, referee))
            self._steps[span], self._numbers[span] = self.forks[:1], [each.first]
            self._note_built_in([x.buffer for x in each.addresses], each.stop - 1)
        self.open_forks = list(self.forks)
        """Those whose turn may still change."""
        self._pause_s = max(self._launches - _FEW_LAUNCHES, 0) * _PAUSE_PER_LAUNCH_S
        self._visits: dict[int, tuple[float, int]] = {}
        """By the launch at which runs start: when the next is due, and the runs since the last."""
        self._has_trials = False
        self._most_graphs = _MOST_GRAPHS + len(set(program.levels))
        self._graphs: dict[tuple[int, ...], Any] = {}
        self._in_table: list[int] = []
        self._table = None
        if len(table.words) > buffers:
            self._table = card.allocate_table(8 * len(table.words))
            card.write(self._table.ptr, np.array(table.words, np.int64))

    def launch(self, addresses: list[int], accumulate: bool, first: int = 0) -> None:
        """Queue one run on the compute stream, from the launch `first` on."""
        with self._card.launching:
            self._point_at(addresses)
            if self.open_forks:
                self._take_turns(addresses, first)
            graph = None
            if self._launches - first >= _LEAST_GRAPH_LAUNCHES and not self._has_trials:
                graph = self._graph(addresses, accumulate, first)
            if graph is None:
                self._queue(self._card.compute, addresses, accumulate, first)
                self._has_trials = self._has_trials and any(x.trial for x in self.forks)
            else:
                graph.launch(self._card.compute.stream)

    @property
    def sole_fork(self) -> Fork | None:
        """If one generated kernel has taken the place of the whole program for good.

        Its arrays are then the program's, in their order.
        """
        if len(self._steps) > 1 or self.open_forks or not self.forks:
            return None
        return None if isinstance(self.forks[0].turn.way, int) else self.forks[0]

    def rehearse(self, fork: Fork, addresses: list[int]) -> None:
        """Queue one turn of this fork alone."""
        with self._card.launching:
            self._point_at(addresses)
            self._take_turn(fork, 1)
            fork(self._card.compute, addresses, False)

    def _point_at(self, addresses: list[int]) -> None:
        if self._table is not None and self._in_table != addresses:
            self._card.write(self._table.ptr, np.array(addresses, np.int64))
            self._in_table = addresses

    def _take_turns(self, addresses: list[int], first: int) -> None:
        due_s, runs = self._visits.get(first, (0.0, 0))
        if perf_counter() < due_s:
            self._visits[first] = due_s, runs + 1
            return
        for fork in self.open_forks:
            if fork.shortcut.first >= first and not fork.trial and fork.addresses(addresses):
                self._take_turn(fork, runs + 1)
        self._visits[first] = perf_counter() + self._pause_s, 0

    def _take_turn(self, fork: Fork, runs: int) -> None:
        is_last, turn = fork.contest.is_over, fork.contest.next_turn(runs)
        if turn.report:  # a graph cannot be timed in its parts
            fork.trial, self._has_trials = turn, True
        elif turn.way != fork.turn.way:
            fork.turn = turn
            self._graphs.clear()
        if is_last:
            self.open_forks = [each for each in self.open_forks if each is not fork]

    def _step_of(self, launch: int) -> int:
        return launch and bisect_left(self._numbers, launch)

    def _load(self, launches: Launches, start: int, table: Table) -> list[Step]:
        steps, blocks = [], self._card.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        for number, launch in enumerate(launches, start):
            first = launch[0]
            if isinstance(first.kernel, Gemm):
                steps.append(self._gemm(first.kernel, first))
                self._note_built_in([x.buffer for x in (first.a, first.b, first.c) if x], number)
            elif isinstance(first.kernel, Permute):
                steps.append(self._kernel(table.add_permute(first, blocks)))
            elif len(launch) == 1 and (thin := as_thin(first.kernel)):
                steps.append(self._kernel(table.add_thin(first, thin, 4 * blocks)))
            elif len(launch) == 1 and (deep := as_deep(first.kernel)):
                steps.append(self._kernel(table.add_deep(first, deep, self._dtype)))
            else:
                steps.append(self._kernel(table.add_direct(launch)))
        return steps

    def _note_built_in(self, buffers: Sequence[int], launch: int) -> None:
        self._built_in.update((x, max(launch, self._built_in.get(x, 0))) for x in buffers)

    def _queue(self, lane: Lane, addresses: list[int], accumulate: bool, first: int) -> None:
        last = self._steps[-1]
        for step in self._steps[self._step_of(first) :]:
            step(lane, addresses, accumulate and step is last)

    def _graph(self, addresses: list[int], accumulate: bool, first: int) -> Any:
        """Record only when the same addresses come a second time: it costs several runs."""
        key = (
            accumulate,
            first,
            *[addresses[i] for i, at in self._built_in.items() if at >= first],
        )
        if key not in self._graphs:
            if len(self._graphs) >= self._most_graphs:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
        elif self._graphs[key] is None:
            self._graphs[key] = self._card.record(
                lambda x: self._queue(x, addresses, accumulate, first)
            )
        return self._graphs[key]

    def _gemm(self, gemm: Gemm, instruction: Instruction) -> Step:
        product, size = cublas.product(gemm, self._dtype), self._dtype.itemsize
        assert instruction.b is not None
        (a, at_a), (b, at_b), (c, at_c) = instruction.a, instruction.b, instruction.c
        at_a, at_b, at_c = at_a * size, at_b * size, at_c * size
        return lambda lane, x, add: product(lane.handle, x[a] + at_a, x[b] + at_b, x[c] + at_c, add)

    def _kernel(self, launch: Launch) -> Step:
        kernel = self._card.kernels(self._dtype)[launch.kernel]

        def step(lane: Lane, _: list[int], accumulate: bool) -> None:
            assert self._table is not None
            arguments: tuple[Any, ...] = (np.uint64(self._table.ptr), np.int64(launch.index))
            if launch.kernel == "direct":
                arguments += (np.int32(launch.shared), np.int32(accumulate))
            elif launch.kernel == "thin":
                arguments += (np.int32(accumulate),)
            with lane.stream:
                kernel((launch.blocks,), (THREADS,), arguments)

        return step
