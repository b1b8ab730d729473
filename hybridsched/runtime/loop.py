"""`Loop`: one device for each step of a solver, chosen by the clock, and room for its work."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from time import perf_counter
from typing import Any, get_args

from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.model.units import parse_bytes
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.meter import Kind, meter
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import parse_amount, parse_device, parse_host_limit
from hybridsched.runtime.residents import ResidentCache, residents
from hybridsched.scheduling.races import SIDES, Race

_CUDA_START_S = 1.0
_races = Recent(256)


class Loop:
    """For steps of block-sparse calls whose sizes keep changing.

    Routed one by one, such calls pay for pricing every device, and stay wherever their operands
    happen to be. Loops of equal `name` in one process learn from each other. `calls` is how many
    are expected in all, so that a short loop does not start CUDA for less than that costs.

    The limits are those that `arrange` keeps: `memory_limit` for each device, and `host_limit` for
    host memory. That defaults to `memory_limit` or else to most of what is available.
    """

    def __init__(
        self,
        name: Hashable,
        device: str = "auto",
        calls: float = 1e6,
        *,
        memory_limit: int | str | None = None,
        host_limit: int | str | None = None,
    ) -> None:
        self._cache = ResidentCache(
            None if memory_limit is None else parse_bytes(memory_limit),
            parse_host_limit(host_limit),
        )
        machine, self._device = this_machine(), parse_device(device)
        self._calls, self._made = parse_amount(calls, "calls"), 0
        if self._device == "gpu":
            machine.require_gpus()
        if (race := _races.get(name)) is None:
            _races.remember(name, race := Race(machine.cpu.team.threads), 0)
        self._race: Race = race
        self._side = "gpu" if self._device == "gpu" else "cpu"
        self.seconds = dict.fromkeys((*get_args(Kind), "python"), 0.0)
        """The steps' time: waiting for each kind of kernel, planning, and all the rest."""

    @property
    def spilt_bytes(self) -> dict[str, int]:
        """What has been copied for want of room: from a GPU to the "host", and to "disk"."""
        return dict(self._cache.spilt_bytes)

    @contextlib.contextmanager
    def step(self, multiply_adds: float) -> Iterator[str]:
        """Gives "cpu" or "gpu", for a step whose calls have roughly so much work on average."""
        work = parse_amount(multiply_adds, "multiply_adds")
        side = self._side = self._choose(work) if self._device == "auto" else self._device
        self._cache.recount()
        before, launches, start = dict(meter.seconds), meter.launches, perf_counter()
        yield side
        whole_s, launches = perf_counter() - start, meter.launches - launches
        spent = {kind: seconds - before.get(kind, 0.0) for kind, seconds in meter.seconds.items()}
        for kind, seconds in (*spent.items(), ("python", whole_s - sum(spent.values()))):
            self.seconds[kind] += seconds
        self._made += launches
        if launches:  # planning varies far more from step to step than between devices
            self._race.observe(side, work, whole_s - spent.get("planning", 0.0), launches)

    def arrange(
        self,
        needed: Iterable[Any],
        idle: Iterable[Any],
        nbytes: float,
        workspace_bytes: float = 0,
        device: str | None = None,
    ) -> int | None:
        """Makes room within the limits for work on `needed` that holds `nbytes` of new tensors.

        Resident tensors in `idle` leave for host memory and then for disk, in this order, so those
        that are needed last come first. Gives the `memory_limit` for the work's calls, which is at
        least `workspace_bytes` if there is room. `device` is by default the step's.
        """
        side = self._side if device is None else device
        if side not in SIDES:
            raise InputError(f"device must be 'cpu' or 'gpu', not {side!r:.80}")
        home = HOST if side == "cpu" else this_machine().require_gpus()[0]
        sizes = parse_amount(nbytes, "nbytes"), parse_amount(workspace_bytes, "workspace_bytes")
        return self._cache.arrange(home, needed, idle, *map(int, sizes))

    def make_room(self, nbytes: float, idle: Iterable[Any]) -> None:
        """While the step's GPU has fewer bytes free, resident tensors leave it, in this order."""
        if self._side == "cpu" or not nbytes:
            return
        machine = this_machine()
        gpu = machine.gpus()[0][0]
        if (missing := nbytes - machine.free_bytes(gpu, nbytes)) <= 0:
            return
        for data in residents(idle):
            if gpu in data.devices:
                self._cache.to_host(data, gpu)
                if (missing := missing - data.nbytes) <= 0:
                    return

    def _choose(self, multiply_adds: float) -> str:
        machine, race = this_machine(), self._race
        if not machine.has_looked_for_gpus:
            cpu_s, gpu_s = (race.seconds(side, multiply_adds) for side in SIDES)
            if (cpu_s - gpu_s) * max(self._calls - self._made, self._made) <= _CUDA_START_S:
                return "cpu"
        return race.choose(multiply_adds) if machine.gpus()[0] else "cpu"
