"""`Loop`: one device for each step of a solver, chosen by the clock."""

import contextlib
import math
import numbers
from collections.abc import Hashable, Iterator
from time import perf_counter
from typing import get_args

from hybridsched.errors import InputError
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.meter import Kind, meter
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import parse_device
from hybridsched.scheduling.races import SIDES, Race

_CUDA_START_S = 1.0
_races = Recent(256)


class Loop:
    """For steps of a few block-sparse calls whose shapes keep changing.

    Routed one by one, such calls pay for pricing every device, and stay wherever their operands
    happen to be. Loops of equal `name` in one process learn from each other. `steps` is how many
    are expected, so that a short loop does not start CUDA for less than that costs.
    """

    def __init__(self, name: Hashable, device: str = "auto", steps: float = math.inf) -> None:
        machine, self._device, self._steps = this_machine(), parse_device(device), steps
        if self._device == "gpu":
            machine.require_gpus()
        if (race := _races.get(name)) is None:
            _races.remember(name, race := Race(machine.cpu.team.threads), 0)
        self._race: Race = race
        self.steps = dict.fromkeys(SIDES, 0)
        """How many ran on each side."""
        self.seconds = dict.fromkeys((*get_args(Kind), "python"), 0.0)
        """The steps' time: waiting for each kind of kernel, planning, and all the rest."""
        self._last = "cpu"

    @contextlib.contextmanager
    def step(self, multiply_adds: float, is_typical: bool = True) -> Iterator[str]:
        """Gives "cpu" or "gpu", for the calls of a step with roughly so much work.

        A step that is not typical only prepares for one of this size, and teaches nothing.
        """
        if not (isinstance(multiply_adds, numbers.Real) and 0 <= float(multiply_adds) < math.inf):
            raise InputError(f"multiply_adds must be a number from 0, not {multiply_adds!r:.80}")
        side = self._choose(multiply_adds, is_typical) if self._device == "auto" else self._device
        before, start, self._last = dict(meter.seconds), perf_counter(), side
        yield side
        whole_s = perf_counter() - start
        spent = {kind: seconds - before.get(kind, 0.0) for kind, seconds in meter.seconds.items()}
        for kind, seconds in (*spent.items(), ("python", whole_s - sum(spent.values()))):
            self.seconds[kind] += seconds
        self.steps[side] += 1
        if is_typical:  # planning varies far more from step to step than between devices
            self._race.observe(side, multiply_adds, whole_s - spent.get("planning", 0.0))

    def _choose(self, multiply_adds: float, may_try: bool) -> str:
        machine, race = this_machine(), self._race
        if not machine.has_looked_for_gpus:
            gain_s = race.seconds("cpu", multiply_adds) - race.seconds("gpu", multiply_adds)
            done = sum(self.steps.values())
            if not gain_s * max(self._steps - done, done) > _CUDA_START_S:
                return "cpu"
        return race.choose(multiply_adds, self._last, may_try) if machine.gpus()[0] else "cpu"
