"""Factors the matrices of many tensors at once, on cores and a GPU at the same time."""

import logging
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends.cpu import factorise as on_cpu
from hybridsched.backends.threads import Team
from hybridsched.cost.operation import HOST
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.blocks.legs import starts_of
from hybridsched.model.blocks.matrices import Matrices, Places
from hybridsched.model.blocks.moves import Moves, expand
from hybridsched.model.blocks.stacks import Factorisation, Layout, Method, Outcome
from hybridsched.model.blocks.structure import Structure
from hybridsched.runtime.arrays import Resident, check_host_room, homes
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.meter import metered
from hybridsched.scheduling import factorisations as routing

_log = logging.getLogger(__name__)
_timings = routing.Timings()
sides = Team(2, "hybridsched-factorise")


class Factoring:
    """One run on tensors of one dtype, which has ended once this is made.

    `values` lie matrix after matrix. `left` and `right` say where the vectors are.
    """

    def __init__(
        self,
        kind: Factorisation,
        matrices: Matrices,
        buffers: Sequence[flat.Flat],
        cutoff: float | None,
        device: str,
    ) -> None:
        self._matrices, self._buffers, self._dtype = matrices, buffers, buffers[0].dtype
        self._data_home = HOST if device == "cpu" else flat.home_of(buffers)
        self._gpu = self._data_home
        if device == "gpu" and self._gpu == HOST:
            self._gpu = this_machine().require_gpus()[0]
        self._result_home = self._data_home
        self._numbers = np.flatnonzero(matrices.ranks)
        rows, columns = matrices.rows[self._numbers], matrices.columns[self._numbers]
        self._flipped = np.full(len(rows), True) if kind == "qr" else rows > columns
        n, m = np.where(self._flipped, columns, rows), np.where(self._flipped, rows, columns)
        self._work = routing.Work(kind, self._dtype, n, m, cutoff)
        self._factors: list[Any] = []
        self._value_starts = starts_of(matrices.ranks)
        self.values = np.zeros(self._value_starts[-1])
        self.asymmetry = np.zeros(len(matrices.ranks))
        self.left, self.right = (Places(*np.zeros((3, len(matrices.ranks)), int)) for _ in range(2))
        self._lesson: Callable[[], None] | None = None
        if len(n):
            self._run(device)

    def tensors(self, structures: Sequence[Structure], moves: Moves) -> list[flat.Flat]:
        """The buffers of one factor of each tensor, which are parts of one allocation."""
        self._factors = [_brought(each, self._result_home) for each in self._factors]
        whole = self._moved(self._factors, moves, sum(each.size for each in structures))
        result, start, host_copy, (home,) = [], 0, None, homes(whole)
        for structure, buffer in zip(structures, self._buffers):
            part = slice(start, start := start + structure.size)
            if isinstance(buffer, Resident):
                result.append(Resident(home, whole[part]))
            else:
                host_copy = _brought(whole, HOST) if host_copy is None else host_copy
                result.append(host_copy[part])
        return result

    def finish(self) -> None:
        """Once the factors are where they belong, later calls may learn from this one's time."""
        lesson, self._lesson = self._lesson, None
        if lesson is not None:
            lesson()

    def _run(self, device: str) -> None:
        work, threads = self._work, this_machine().cpu.team.threads
        is_trivial = device != "gpu" and routing.is_trivial(work, threads)
        devices = routing.Devices(threads) if is_trivial else self._devices(device)
        start, methods = perf_counter(), routing.choose_methods(work, devices)
        if (gpu := routing.gpu_layout(work, methods)) is not None:
            threads = routing.threads_beside_gpu(threads)
        cpu = routing.cpu_layout(work, methods, threads)
        outcomes: dict[Layout, Outcome] = {}
        jobs: list[Callable[[], None]] = []
        if gpu is not None:
            jobs.append(lambda: outcomes.update({gpu: self._on_gpu(gpu, device == "gpu")}))
        if cpu is not None:
            jobs.append(lambda: outcomes.update({cpu: self._on_cpu(cpu, threads)}))
        metered("factorisation", sides.run)(lambda job: job(), jobs)
        for layout, outcome in outcomes.items():
            self._record(layout, outcome)
            if outcome.failed.any():
                self._mend(layout, outcome)
        if not is_trivial:
            stacks_s = {layout: outcome.seconds for layout, outcome in outcomes.items()}
            self._lesson = lambda: _timings.observe(work, devices, stacks_s, perf_counter() - start)
        resident = any(isinstance(each, Resident) for each in self._buffers)
        if resident and gpu is not None and not outcomes[gpu].failed.all():
            self._result_home = self._gpu
        if _log.isEnabledFor(logging.DEBUG):
            for layout, outcome in outcomes.items():
                _log.debug("%s: %s", work.kind, _summary(layout, outcome))

    def _devices(self, device: str) -> routing.Devices:
        machine, corrections = this_machine(), _timings.corrections(self._work)
        threads = 0 if device == "gpu" else machine.cpu.team.threads
        if device == "auto" and self._gpu == HOST:
            self._gpu = next(iter(machine.gpus()[0]), HOST)
        if self._gpu == HOST:
            return routing.Devices(threads, corrections=corrections)
        cpu, gpu = machine.profile(CPU) if threads else None, machine.profile(self._gpu)
        data_on_gpu = self._data_home != HOST
        observed_s = _timings.observed_s(self._work, data_on_gpu)
        return routing.Devices(threads, cpu, gpu, data_on_gpu, corrections, observed_s)

    def _on_cpu(self, layout: Layout, threads: int) -> Outcome:
        machine, itemsize = this_machine(), self._dtype.itemsize
        if (nbytes := (layout.size + 2 * layout.factor_size) * itemsize) > 2**27:
            check_host_room(nbytes, "the factorisation")
        factors = machine.pool.empty((layout.factor_size,), self._dtype)
        matrices, team = self._gathered(layout, HOST), machine.cpu.team
        threads = routing.useful_threads(self._work, layout, threads)
        return on_cpu.factorise(layout, matrices, factors, team, threads)

    def _on_gpu(self, layout: Layout, is_forced: bool) -> Outcome:
        from hybridsched.backends.gpu.factorise import factorise

        try:
            matrices = self._gathered(layout, self._gpu)
            return factorise(layout, matrices, this_machine().gpu(self._gpu))
        except (DeviceError, MemoryLimitError) as error:
            if is_forced:
                raise
            _log.warning("%s cannot factor: %s", self._gpu, error)
        outcome = Outcome.blank(layout, None)
        outcome.failed[:] = True
        return outcome

    def _mend(self, layout: Layout, outcome: Outcome) -> None:
        """Cores take over what the GPU failed on, and twice their time is charged to its stacks."""
        failed, start = layout.members[outcome.failed], perf_counter()
        _log.warning("%d matrices failed on %s and are factored on the CPU", len(failed), self._gpu)
        methods = np.full(len(self._work.n), int(Method.BATCHED))
        methods[failed] = Method.ONE_CORE
        threads = this_machine().cpu.team.threads
        again = routing.cpu_layout(self._work, methods, threads)
        assert again is not None
        self._record(again, self._on_cpu(again, threads))
        shares = np.add.reduceat(self._work.nominal_s[layout.members] * outcome.failed, layout.lows)
        outcome.seconds[:] += 2 * (perf_counter() - start) * shares / shares.sum()

    def _gathered(self, layout: Layout, home: str) -> Any:
        """Blocks are gathered where they lie, so that one copy carries just these matrices."""
        there = all(home in homes(each) for each in self._buffers)
        sources = [flat.array_in(x, home if there else self._data_home) for x in self._buffers]
        numbers, flipped = self._numbers[layout.members], self._flipped[layout.members]
        moves = self._matrices.gathering(numbers, layout.starts, layout.padded_m, flipped)
        return _brought(self._moved(sources, moves, layout.size), home)

    def _moved(self, sources: Sequence[Any], moves: Moves, size: int) -> Any:
        if not len(moves.shapes):
            return np.zeros(size, self._dtype)
        return flat.move(sources, moves, size, self._dtype)

    def _record(self, layout: Layout, outcome: Outcome) -> None:
        if outcome.failed.all():
            return
        numbers, flipped = self._numbers[layout.members], self._flipped[layout.members]
        for places, is_second in ((self.left, flipped), (self.right, ~flipped)):
            places.source[numbers] = len(self._factors)
            places.start[numbers] = np.where(is_second, layout.second_starts, layout.first_starts)
            places.pitch[numbers] = np.where(is_second, layout.padded_m, layout.padded_n)
        self._factors.append(outcome.factors)
        starts = self._value_starts[numbers]
        member, targets = expand(starts, self._matrices.ranks[numbers])
        self.values[targets] = outcome.values[targets + (layout.value_starts - starts)[member]]
        self.asymmetry[numbers] = outcome.asymmetry


def _brought(array: Any, home: str) -> Any:
    return array if homes(array) == (home,) else flat.array_in(array, home)


def _summary(layout: Layout, outcome: Outcome) -> str:
    """For each method: its matrices, their short sides, and the time summed over threads."""
    methods = np.array([stack.method for stack in layout.stacks])
    of_member = np.repeat(methods, np.diff(layout.lows, append=len(layout.members)))
    parts = []
    for method in map(Method, np.unique(methods).tolist()):
        sides = np.minimum(layout.n, layout.m)[of_member == method]
        parts.append(
            f"{method.name} took {1e3 * outcome.seconds[methods == method].sum():.2f} ms "
            f"for {len(sides)} of side {sides.min()} to {sides.max()}"
        )
    return "; ".join(parts)
