"""The device of each step of a run, and where the run's time went."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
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
    """Layers, updates and first environments on the "cpu" and on the "gpu"."""
    converged: bool | None
    records: list[Any]
    """What the callback left there, also before a resume."""


class Devices:
    """Gives each step the keywords for its calls, and keeps the run's times."""

    def __init__(self, name: Any, device: str, memory_limit: Any, steps: int) -> None:
        self._start = perf_counter()
        self._new_loop = lambda kind: hs.Loop((name, kind), device, steps)
        self._loops = {"": self._new_loop("")}
        self.device, self.memory_limit = device, memory_limit
        self.side = "gpu" if device == "gpu" else "cpu"

    @contextlib.contextmanager
    def step(self, multiply_adds: float, kind: str = "", is_typical: bool = True) -> Iterator[None]:
        """Only steps of one kind are compared by their work."""
        if kind not in self._loops:
            self._loops[kind] = self._new_loop(kind)
        with self._loops[kind].step(multiply_adds, is_typical) as self.side:
            yield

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
        spent, steps = Counter[str](), Counter[str]()
        for loop in self._loops.values():
            spent.update(loop.seconds)
            steps.update(loop.steps)
        seconds: dict[str, float] = {
            "contraction": spent["contraction"] + spent["vectors"],
            "truncation": spent["factorisation"],
        }
        seconds["python"] = perf_counter() - self._start - sum(seconds.values())
        return Run(seconds, dict(steps), converged, records)


def bond_work(leg: hs.Leg, states: int) -> float:
    """Roughly the multiply-adds of one product of the matrices that a bond and a site make."""
    sides = leg.sizes * float(states)
    return float(sides @ sides**2)
