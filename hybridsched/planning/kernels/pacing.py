"""Lets a search in the background share the interpreter with the thread that feeds the GPU."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_TURN_S = 3e-4  # Python itself would make another thread wait 5 ms, after each of its launches


def paced(items: Iterable[Item]) -> Iterator[Item]:
    since = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - since > _TURN_S:
            time.sleep(0)
            since = time.perf_counter()
