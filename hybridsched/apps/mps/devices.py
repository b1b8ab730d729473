"""The device of each step of a run, and where the run's time went."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

import hybridsched as hs

Result = TypeVar("Result")
_SHARED_WORK = 1e8  # a smaller truncation is over before the cores could help a GPU


@dataclass(frozen=True)
class Run:
    """Of the call that made a state."""

    seconds: Mapping[str, float]
    """Waiting for "contraction" and "truncation" kernels, and all the rest as "python"."""
    steps: Mapping[str, int]
    """Layers or two-site updates on the "cpu" and on the "gpu"."""
    converged: bool | None
    records: list[Any]
    """What the callback left there, also before a resume."""


class Devices:
    """Runs a step's calls on its side, and keeps the run's times."""

    def __init__(self, name: str, device: str, memory_limit: Any, calls: float) -> None:
        self._start, self._steps = perf_counter(), {"cpu": 0, "gpu": 0}
        self._loop = hs.Loop(name, device, calls)
        self.device, self.memory_limit = device, memory_limit
        self.side = "gpu" if device == "gpu" else "cpu"
        self._shares = False

    @contextlib.contextmanager
    def step(self, multiply_adds: float, parts: int = 1) -> Iterator[None]:
        """So many layers or updates, of this much work each."""
        with self._loop.step(multiply_adds) as self.side:
            self._shares = self.device == "auto" and multiply_adds > _SHARED_WORK
            yield
            self._steps[self.side] += parts

    def with_room(
        self, nbytes: int, idle: Callable[[], Iterable[Any]], work: Callable[[], Result]
    ) -> Result:
        """Free memory may be in fragments, so work that finds none is done again with all of it.

        If the device is ours to choose, the cores then take the rest of the step.
        """
        for wanted in (nbytes, math.inf) if self.side == "gpu" else ():
            self._loop.make_room(wanted, idle())
            try:
                return work()
            except hs.MemoryLimitError:
                if wanted == math.inf and self.device == "gpu":
                    raise
        self.side = "cpu"
        return work()

    def contract(self, equation: str, *operands: hs.BlockTensor) -> Any:
        """From left to right."""
        return hs.contract(
            equation, *operands, optimize="none", device=self.side, memory_limit=self.memory_limit
        )

    def compress(self, *arguments: Any, **keywords: Any) -> Any:
        """Beside a GPU, the cores may take the blocks that suit them."""
        device = "auto" if self._shares and self.side == "gpu" else self.side
        return hs.compress(*arguments, **keywords, device=device, memory_limit=self.memory_limit)

    def record(self, converged: bool | None, records: list[Any]) -> Run:
        spent = self._loop.seconds
        seconds: dict[str, float] = {
            "contraction": spent["contraction"] + spent["vectors"],
            "truncation": spent["factorisation"],
        }
        seconds["python"] = perf_counter() - self._start - sum(seconds.values())
        return Run(seconds, dict(self._steps), converged, records)


def bond_work(leg: hs.Leg, states: int) -> float:
    """Roughly the multiply-adds of one product of the matrices that a bond and a site make."""
    sides = leg.sizes * float(states)
    return float(sides @ sides**2)
