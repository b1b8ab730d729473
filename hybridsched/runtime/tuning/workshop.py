"""Makes one card's kernels on threads that no caller waits for."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from hybridsched.backends.gpu import generator
from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.generated import Compiler, GeneratedKernel, chip_of
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.cost.tilings import Rates
from hybridsched.errors import DeviceError
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import Chip, Tiling
from hybridsched.runtime.tuning import records

Made = TypeVar("Made")

log = logging.getLogger("hybridsched.tuning")
_BACKGROUND_THREADS = 4


@dataclass(frozen=True)
class Built:
    tiling: Tiling
    source: generator.Source
    binary: bytes


class Workshop:
    def __init__(self, card: Card, profile: Callable[[], Profile], cores: int) -> None:
        self._card, self._profile = card, profile
        self.choices = records.Choices(card.describe()[0])
        spare = min(max(cores // 2, 1), _BACKGROUND_THREADS)
        self._pools = [ThreadPoolExecutor(n, "hybridsched-compile") for n in (spare, cores)]

    @property
    def chip(self) -> Chip:
        return chip_of(self._card)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler.of(self._card)

    def rates(self, problem: Problem) -> Rates:
        profile = self._profile()
        return Rates(multiply_add_rate(problem.dtype, profile), profile.memory_bytes_per_s)

    def start(self, job: Callable[[], Made], is_awaited: bool) -> "Future[Made | None]":
        """A job that fails gives None, and so does one that would hold up the process's end."""

        pool = self._pools[is_awaited]

        def run() -> Made | None:
            try:
                pool.submit(int)  # refused once the process has begun to end
            except RuntimeError:
                return None
            try:
                return job()
            except Exception:  # the libraries can still do the work
                log.warning("a kernel could not be generated", exc_info=True)
                return None

        try:
            return pool.submit(run)
        except RuntimeError:  # pools close when the main thread ends
            closed: Future[Made | None] = Future()
            closed.set_result(None)
            return closed

    def build(self, problem: Problem, tiling: Tiling) -> Built:
        source = generator.render(problem, tiling, self.chip.tensor_cores)
        binary = records.read_binary((source.text, self._compiler))
        return Built(tiling, source, binary or self._compiler.compile(source))

    def stored(self, problem: Problem, tiling: Tiling) -> Built | None:
        source = generator.render(problem, tiling, self.chip.tensor_cores)
        binary = records.read_binary((source.text, self._compiler))
        return None if binary is None else Built(tiling, source, binary)

    def keep(self, built: Built) -> None:
        records.write_binary((built.source.text, self._compiler), built.binary)

    def load(self, problem: Problem, built: Built) -> GeneratedKernel | None:
        try:
            return GeneratedKernel(self._card, problem, built.source, built.binary)
        except DeviceError as error:
            log.warning("%s", error)
            return None
