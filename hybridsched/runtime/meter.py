"""Adds up the time that a thread has spent on planning, and waiting for each kind of kernel."""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Literal, ParamSpec, TypeVar

Kind = Literal["contraction", "factorisation", "vectors", "planning"]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Meter(threading.local):
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.launches = 0


meter = _Meter()


def metered(kind: Kind, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def timed(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        start = perf_counter()
        result = function(*arguments, **keywords)
        meter.seconds[kind] += perf_counter() - start
        meter.launches += kind != "planning"
        return result

    return timed
