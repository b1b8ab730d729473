"""Stretches of time in which a device copied or computed."""

from typing import Literal, NamedTuple

Lane = Literal["copy in", "compute", "copy out"]


class Span(NamedTuple):
    """Times are those of `time.perf_counter`."""

    lane: Lane
    start_s: float
    end_s: float
    nbytes: int = 0
