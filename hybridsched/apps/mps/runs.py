"""What TEBD and DMRG share: their settings, their record, and a state that is finished lazily."""

import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.canonical import canonical_form
from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.sites import Array, Site
from hybridsched.apps.mps.state import State
from hybridsched.errors import InputError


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
        self._is_free, self.memory_limit = device == "auto", memory_limit
        self.side = "gpu" if device == "gpu" else "cpu"

    @contextlib.contextmanager
    def step(self, multiply_adds: float, kind: str = "") -> Iterator[None]:
        """Only steps of one kind are compared by their work."""
        if kind not in self._loops:
            self._loops[kind] = self._new_loop(kind)
        with self._loops[kind].step(multiply_adds) as self.side:
            yield

    def contract(self, equation: str, *operands: hs.BlockTensor) -> Any:
        """From left to right."""
        return hs.contract(
            equation, *operands, optimize="none", device=self.side, memory_limit=self.memory_limit
        )

    def compress(self, *arguments: Any, **keywords: Any) -> Any:
        """Beside a GPU, the cores may take the blocks that suit them."""
        device = "auto" if self._is_free and self.side == "gpu" else self.side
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


class RoughState(State):
    """Tensors whose Schmidt values are not exactly known. Reading either makes them canonical."""

    def __init__(
        self,
        sites: Sequence[Site],
        rough: Callable[[], Sequence[hs.BlockTensor]],
        time: float,
        discarded: float,
        run: Run | None,
        device: str,
    ) -> None:
        self._describe(sites, time, discarded, run)
        self.rough, self._device = rough, device

    @property
    def tensors(self) -> Sequence[hs.BlockTensor]:
        return self._form[0]

    @property
    def schmidt(self) -> Sequence[Array]:
        return self._form[1]

    @cached_property
    def _form(self) -> tuple[Sequence[hs.BlockTensor], Sequence[Array]]:
        tensors, schmidt = canonical_form(self.rough(), device=self._device)
        self.rough = lambda: tensors
        return tensors, schmidt


def check_start(model: Model, state: Any, callback: Any, method: str) -> None:
    check_model(model)
    if not isinstance(state, State):
        raise InputError(
            f"{method} starts from a State, such as neel(model), not {type(state).__name__}"
        )
    state.check_fits(model)
    if len(model) < 2:
        raise InputError(f"{method} needs at least 2 sites")
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r:.80}")


def number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite real number, not {value!r:.80}")
    if not least <= float(value) <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be {bounds}, not {value}")
    return float(value)


def is_true(answer: Any) -> bool:
    """A callback that happens to return a count or a list must not stop the run."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


@contextlib.contextmanager
def progress_bar(is_shown: bool, name: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of the units done and a remark. The bar goes to standard error."""
    if not is_shown:
        yield lambda done, remark: None
        return
    from rich import progress
    from rich.console import Console

    columns = *progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[remark]}")
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(name, total=total, remark="")
        yield lambda done, remark: bar.update(task, completed=done, remark=remark)


def wait_for(job: Any) -> Any:
    try:
        return job.result()
    finally:
        job.cancel()  # after an interrupt; an ended job stays as it is
