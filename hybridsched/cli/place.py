"""Where a workload's command computes: the options that they all take, as one argument."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hybridsched.cli.options import (
    CpuWorkers,
    Device,
    Gpus,
    InProcess,
    Limit,
    Scheduler,
    check_one_place,
    opened_cluster,
)
from hybridsched.runtime.request import parse_options


@dataclass(frozen=True)
class Place:
    device: Device = "auto"
    memory_limit: Limit = None
    scheduler: Scheduler = None
    in_process: InProcess = False
    cpu_workers: CpuWorkers = None
    gpus: Gpus = None

    def __post_init__(self) -> None:
        parse_options(None, "auto", self.device, self.memory_limit)
        check_one_place(self.in_process, self.scheduler, *self._workers)

    @property
    def asks_for_cluster(self) -> bool:
        return bool(self.scheduler) or self.cpu_workers is not None or self.gpus is not None

    def keywords(self, stack: ExitStack, embeds: bool = False) -> dict[str, Any]:
        """For the workload. A cluster closes with the stack; with `embeds`, one is the default."""
        cluster = None
        if self.asks_for_cluster or (embeds and not self.in_process):
            cluster = opened_cluster(stack, self.device, self.scheduler, *self._workers)
        return {"device": self.device, "memory_limit": self.memory_limit, "cluster": cluster}

    @property
    def _workers(self) -> tuple[Any, ...]:
        return self.cpu_workers, self.gpus


def placed(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer an option for each field of the command's argument `place`."""
    given = inspect.signature(command).parameters
    kind = given["place"].annotation
    fields = inspect.signature(kind).parameters
    parameters = [
        each.replace(kind=given[name].kind)
        for name in given
        for each in (fields.values() if name == "place" else [given[name]])
    ]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        place = kind(**{name: options.pop(name) for name in fields})
        command(**options, place=place)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
