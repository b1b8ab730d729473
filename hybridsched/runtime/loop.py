"""`Loop`: one device for each step of a solver, chosen by the clock."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from time import perf_counter
from typing import Any, get_args

from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.meter import Kind, meter
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import parse_amount, parse_device
from hybridsched.scheduling.races import SIDES, Race

_CUDA_START_S = 1.0
_races = Recent(256)


class Loop:
    """For steps of block-sparse calls whose sizes keep changing.

    Routed one by one, such calls pay for pricing every device, and stay wherever their operands
    happen to be. Loops of equal `name` in one process learn from each other. `calls` is how many
    are expected in all, so that a short loop does not start CUDA for less than that costs.
    """

    def __init__(self, name: Hashable, device: str = "auto", calls: float = 1e6) -> None:
        machine, self._device = this_machine(), parse_device(device)
        self._calls, self._made = parse_amount(calls, "calls"), 0
        if self._device == "gpu":
            machine.require_gpus()
        if (race := _races.get(name)) is None:
            _races.remember(name, race := Race(machine.cpu.team.threads), 0)
        self._race: Race = race
        self._side = "cpu"
        self.seconds = dict.fromkeys((*get_args(Kind), "python"), 0.0)
        """The steps' time: waiting for each kind of kernel, planning, and all the rest."""

    @contextlib.contextmanager
    def step(self, multiply_adds: float) -> Iterator[str]:
        """Gives "cpu" or "gpu", for a step whose calls have roughly so much work on average."""
        work = parse_amount(multiply_adds, "multiply_adds")
        side = self._side = self._choose(work) if self._device == "auto" else self._device
        before, launches, start = dict(meter.seconds), meter.launches, perf_counter()
        yield side
        whole_s, launches = perf_counter() - start, meter.launches - launches
        spent = {kind: seconds - before.get(kind, 0.0) for kind, seconds in meter.seconds.items()}
        for kind, seconds in (*spent.items(), ("python", whole_s - sum(spent.values()))):
            self.seconds[kind] += seconds
        self._made += launches
        if launches:  # planning varies far more from step to step than between devices
            self._race.observe(side, work, whole_s - spent.get("planning", 0.0), launches)

    def make_room(self, nbytes: float, idle: Iterable[Any]) -> None:
        """While the step's GPU has fewer bytes free, resident tensors leave it, in this order."""
        if self._side == "cpu" or not nbytes:
            return
        machine = this_machine()
        gpu = machine.gpus()[0][0]
        if (missing := nbytes - machine.free_bytes(gpu, nbytes)) <= 0:
            return
        for each in idle:
            data = getattr(each, "_data", each)
            if isinstance(data, Resident) and gpu in data.devices:
                data._leave(gpu)
                if (missing := missing - data.nbytes) <= 0:
                    return

    def _choose(self, multiply_adds: float) -> str:
        machine, race = this_machine(), self._race
        if not machine.has_looked_for_gpus:
            cpu_s, gpu_s = (race.seconds(side, multiply_adds) for side in SIDES)
            if (cpu_s - gpu_s) * max(self._calls - self._made, self._made) <= _CUDA_START_S:
                return "cpu"
        return race.choose(multiply_adds) if machine.gpus()[0] else "cpu"
