"""The device of each step of a run, and where the run's time went."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import hybridsched as hs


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
        self.loop = hs.Loop(name, device, calls)
        self.device, self.memory_limit = device, memory_limit
        self.side = "gpu" if device == "gpu" else "cpu"

    def begin(self, multiply_adds: float) -> None:
        """A layer or an update, within one of the loop's steps."""
        self.side = self.loop.part(multiply_adds)
        self._steps[self.side] += 1

    def contract(self, equation: str, *operands: hs.BlockTensor) -> Any:
        """From left to right."""
        return hs.contract(
            equation, *operands, optimize="none", device=self.side, memory_limit=self.memory_limit
        )

    def compress(self, *arguments: Any, **keywords: Any) -> Any:
        """Beside a GPU, the cores may take the blocks that suit them."""
        device = "auto" if self.device == "auto" and self.side == "gpu" else self.side
        return hs.compress(*arguments, **keywords, device=device, memory_limit=self.memory_limit)

    def record(self, converged: bool | None, records: list[Any]) -> Run:
        spent = self.loop.seconds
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
