"""Makes the rows of one tensor's matrices orthogonal, on cores and a GPU at the same time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.backends.cpu.rows import CpuRows
from hybridsched.cost.operation import HOST
from hybridsched.errors import MemoryLimitError
from hybridsched.model.blocks.boxes import Boxes
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import starts_of
from hybridsched.model.blocks.rows import (
    GPU_LANE_DOUBLES,
    LINE,
    UNSETTLED,
    Picks,
    Rows,
    pitches,
    sort_rows,
)
from hybridsched.model.blocks.stacks import Floats
from hybridsched.model.units import MIB
from hybridsched.runtime.arrays import homes, may_arrive
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.factoring import sides
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.meter import metered
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options
from hybridsched.scheduling import compressions as routing

_SHARE_OF_FREE = 0.4  # the factors need room too
_routes = Recent(1024, 8 * MIB)


@dataclass(eq=False)
class _Part:
    """The matrices that are in one workspace at one time."""

    home: str
    rows: Rows
    boxes: Ints
    held: Any = None


class Rotating:
    """One run, which has ended once this is made.

    `weights` are the squared singular values, falling, with each matrix's from its place in
    `firsts`; `totals` are the matrices' squared norms. If a device has too little room for all its
    matrices, it takes them in turns, and does so again for `vectors`.
    """

    def __init__(
        self, boxes: Boxes, data: flat.Flat, factors: Floats, share: float, options: Options
    ) -> None:
        self._boxes, self._data, self._factors, self._share = boxes, data, factors, share
        self._options, self._doubles = options, data.dtype.itemsize // 8
        self.firsts = starts_of(boxes.n)
        self.weights, self.totals = np.zeros(self.firsts[-1]), np.zeros(len(boxes.n))
        self._order = np.zeros(self.firsts[-1], np.int64)
        self._queues = self._placed()
        self._home = self._copying_home()
        self._source = flat.array_in(data, self._home)
        metered("factorisation", sides.run)(self._find_weights, self._queues or [[]])

    def vectors(self, kept: Ints, scales: Floats, size: int) -> tuple[Any, Any]:
        """The isometry's values, and their conjugates times each matrix's scale."""
        made = flat.empty(self._home, size, self._data.dtype)
        adjoint = flat.empty(self._home, size, self._data.dtype)
        factors = 1 / np.sqrt(np.where(self.weights > 0, self.weights, 1))

        def scatter(part: _Part, picks: Picks) -> None:
            held, part.held = part.held or self._rotated(part)[0], None
            _moved(held, part.rows, self._home).scatter(picks, made, adjoint)

        for part in (each for queue in self._queues for each in queue):
            table = metered("planning", self._boxes.scattering)(part.rows, kept)
            picks = Picks(table, self._order, factors, scales[part.rows.members])
            metered("factorisation", scatter)(part, picks)
        return made, adjoint

    def _placed(self) -> list[list[_Part]]:
        n, pitch = self._boxes.n, pitches(self._boxes.m, self._doubles)
        work = n * n * pitch
        members = np.argsort(-work)[: np.count_nonzero(work)]
        nbytes = 8 * (n * (pitch + 1) + LINE)
        gpu, on_gpu = self._for_gpu(n[members], pitch[members], nbytes[members])
        chosen = (gpu, members[on_gpu]), (HOST, members[~on_gpu])
        return [self._in_turns(home, x, nbytes[x]) for home, x in chosen if len(x)]

    def _for_gpu(self, n: Ints, pitch: Ints, nbytes: Ints) -> tuple[str, Ints]:
        machine, device, home = this_machine(), self._options.device, flat.home_of([self._data])
        gpu, nothing = home, np.zeros(len(n), bool)
        if home == HOST and device == "gpu":
            gpu = machine.require_gpus()[0]
        elif home == HOST and device == "auto" and not routing.is_trivial(n, pitch, self._doubles):
            gpu = next(iter(machine.gpus()[0]), HOST)
        if gpu == HOST or device == "cpu" or not len(n):
            return HOST, nothing
        from hybridsched.backends.gpu.rows import threads_on

        fits = pitch <= threads_on(machine.gpu(gpu).card) * GPU_LANE_DOUBLES
        if device == "gpu":
            return gpu, fits
        profiles = machine.profile(CPU), machine.profile(gpu)
        fits &= nbytes <= self._room(gpu, int(nbytes.sum()))
        key = n.tobytes(), pitch.tobytes(), self._doubles, *profiles, home != HOST
        if (mask := _routes.get(key)) is None:
            mask = routing.for_gpu(n, pitch, self._doubles, *profiles, home != HOST)
            _routes.remember(key, mask, 2 * n.nbytes)
        return gpu, fits & mask

    def _room(self, home: str, needed_bytes: int) -> float:
        free = this_machine().free_bytes(CPU if home == HOST else home, needed_bytes)
        return min(_SHARE_OF_FREE * free, self._options.memory_limit or math.inf)

    def _in_turns(self, home: str, members: Ints, nbytes: Ints) -> list[_Part]:
        ends = starts_of(nbytes)
        room, parts, low = self._room(home, int(ends[-1])), [], 0
        while low < len(members):
            high = int(np.searchsorted(ends, ends[low] + room, "right")) - 1
            if high == low:
                n, m = self._boxes.n[members[low]], self._boxes.m[members[low]]
                raise MemoryLimitError(
                    f"a matrix of {n:,} by {m:,} needs {nbytes[low]:,} bytes to be compressed, "
                    f"but {home} allows {int(room):,}"
                )
            gathering = metered("planning", self._boxes.gathering)
            parts.append(_Part(home, *gathering(members[low:high], self._doubles)))
            low = high
        return parts

    def _copying_home(self) -> str:
        """Where blocks meet the workspaces: on the GPU if it holds them or may."""
        gpu, nbytes = self._queues[0][0].home if self._queues else HOST, self._data.nbytes
        if gpu == HOST or gpu in homes(self._data):
            return gpu
        fits = may_arrive(3 * nbytes, this_machine().free_bytes(gpu, nbytes))
        return gpu if fits and 2 * nbytes <= (self._options.memory_limit or math.inf) else HOST

    def _find_weights(self, queue: list[_Part]) -> None:
        for part in queue:
            part.held, head = self._rotated(part)
            members, table = part.rows.members, part.rows.table
            sort_rows(table, head, self._share, self.firsts[members], self.weights, self._order)
            self.totals[members] = head[: len(members)]
            if len(queue) > 1:
                part.held = None

    def _rotated(self, part: _Part) -> tuple[Any, Floats]:
        held = _workspace(part.rows, self._home)
        held.gather(self._source, part.boxes, self._factors)
        if self._home == HOST != part.home:
            held.weigh()
        held = _moved(held, part.rows, part.home)
        head = held.orthogonalise(self._share)
        if (head[: len(part.rows.members)] == UNSETTLED).any():
            held = _moved(held, part.rows, HOST)
            head = held.mend()
        return held, head


def _workspace(rows: Rows, home: str) -> Any:
    machine = this_machine()
    if home == HOST:
        return CpuRows(rows, machine.cpu.team, machine.pool)
    from hybridsched.backends.gpu.rows import GpuRows

    return GpuRows(rows, machine.gpu(home))


def _moved(held: Any, rows: Rows, home: str) -> Any:
    (origin,) = homes(held.workspace)
    if origin == home:
        return held
    other = _workspace(rows, home)
    if home == HOST:
        this_machine().gpu(origin).download(held.workspace, other.workspace)
    else:
        this_machine().gpu(home).upload(held.workspace, other.workspace)
    return other
