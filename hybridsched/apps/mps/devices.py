"""The device of each step of a run, and where the run's time went."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
    spilt_bytes: Mapping[str, int] = field(default_factory=dict)
    """Copied for want of room: from a GPU to the "host", and to "disk"."""


@dataclass(frozen=True)
class Need:
    """What some work asks of its device."""

    tensors: Sequence[Any]
    idle: Callable[[], Iterable[Any]]
    """All the others, with those that are needed last first."""
    nbytes: int
    """Of the new tensors that it holds at one time."""
    workspace_bytes: int
    """With less, its calls are cut into pieces."""


class Devices:
    """Runs a step's calls on its side, and keeps the run's times.

    `memory_limit` is for each call, unless there is a `keeper`: a loop whose limits hold for
    tensors and calls together.
    """

    def __init__(
        self, loop: hs.Loop, device: str, memory_limit: Any, keeper: hs.Loop | None = None
    ) -> None:
        self._start, self._steps = perf_counter(), {"cpu": 0, "gpu": 0}
        self._loop = loop
        self.device, self.memory_limit = device, memory_limit
        self.keeper, self._call_limit = keeper, memory_limit
        self.side = "gpu" if device == "gpu" else "cpu"
        self._shares = False

    @contextlib.contextmanager
    def step(self, multiply_adds: float, parts: int = 1) -> Iterator[None]:
        """So many layers or updates, of this much work each."""
        with self._loop.step(multiply_adds) as self.side:
            self._shares = self.device == "auto" and multiply_adds > _SHARED_WORK
            yield
            self._steps[self.side] += parts

    def with_room(self, need: Need, work: Callable[[], Result]) -> Result:
        """Free memory may be in fragments, so work that finds none is done again with all of it.

        If the device is ours to choose, the cores then take the rest of the step.
        """
        ample = 2 * (need.nbytes + need.workspace_bytes)
        for wanted in (ample, math.inf) if self.side == "gpu" else ():
            self._loop.make_room(wanted, need.idle())
            try:
                self._arrange(need)
                return work()
            except hs.MemoryLimitError:
                if wanted == math.inf and self.device == "gpu":
                    raise
        self.side = "cpu"
        self._arrange(need)
        return work()

    def contract(self, equation: str, *operands: hs.BlockTensor) -> Any:
        """From left to right."""
        return hs.contract(
            equation, *operands, optimize="none", device=self.side, memory_limit=self._call_limit
        )

    def compress(self, *arguments: Any, **keywords: Any) -> Any:
        """Beside a GPU, the cores may take the blocks that suit them."""
        device = "auto" if self._shares and self.side == "gpu" else self.side
        return hs.compress(*arguments, **keywords, device=device, memory_limit=self._call_limit)

    def record(self, converged: bool | None, records: list[Any]) -> Run:
        spent = self._loop.seconds
        seconds: dict[str, float] = {
            "contraction": spent["contraction"] + spent["vectors"],
            "truncation": spent["factorisation"],
        }
        seconds["python"] = perf_counter() - self._start - sum(seconds.values())
        return Run(seconds, dict(self._steps), converged, records, self._loop.spilt_bytes)

    def _arrange(self, need: Need) -> None:
        if self.keeper is not None:
            sizes = need.nbytes, need.workspace_bytes
            self._call_limit = self.keeper.arrange(need.tensors, need.idle(), *sizes, self.side)


def bond_work(leg: hs.Leg, states: int) -> float:
    """Roughly the multiply-adds of one product of the matrices that a bond and a site make."""
    sides = leg.sizes * float(states)
    return float(sides @ sides**2)
