"""A timeline's bars. In a long one a bar stands for neighbouring events."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, get_args

from hybridsched.model.spans import Lane
from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.display.text import shortened

_MOST_BARS, _MOST_DEVICES = 1500, 32
_LANES: tuple[Lane, ...] = get_args(Lane)


class Timed(Protocol):
    """An event of a timeline, or the service's record of one."""

    @property
    def device(self) -> str: ...
    @property
    def lane(self) -> Lane: ...
    @property
    def name(self) -> str: ...
    @property
    def start_s(self) -> float: ...
    @property
    def end_s(self) -> float: ...
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Bars:
    rows: list[tuple[str, Lane]]
    bars: list[dict[str, Any]]
    events: int
    hidden_devices: int
    is_merged: bool


def bars_of(events: Sequence[Timed], devices: Sequence[str], most: int = _MOST_BARS) -> Bars:
    """For the first of the devices, in their order."""
    lanes: defaultdict[tuple[str, Lane], list[Timed]] = defaultdict(list)
    for event in events:
        lanes[event.device, event.lane].append(event)
    active = [name for name in devices if any((name, lane) in lanes for lane in _LANES)]
    rows = [(x, lane) for x in active[:_MOST_DEVICES] for lane in _LANES if (x, lane) in lanes]
    shown = sum(len(lanes[row]) for row in rows)
    end_s = max((event.end_s for event in events), default=0.0)
    bin_s = end_s / (most // len(rows)) if shown > most else 0.0
    bars = [
        _bar(number, group)
        for number, row in enumerate(rows)
        for group in _groups(lanes[row], bin_s)
    ]
    return Bars(rows, bars, len(events), len(active[_MOST_DEVICES:]), len(bars) < shown)


def _groups(events: Sequence[Timed], bin_s: float) -> Iterator[Sequence[Timed]]:
    bins: defaultdict[int, list[Timed]] = defaultdict(list)
    for number, event in enumerate(events):
        bins[math.floor(event.start_s / bin_s) if bin_s else number].append(event)
    yield from bins.values()


def _bar(row: int, events: Sequence[Timed]) -> dict[str, Any]:
    first, nbytes = events[0], sum(event.nbytes for event in events)
    others = f" and {len(events) - 1:,} more" if len(events) > 1 else ""
    return {
        "row": row,
        "left": min(event.start_s for event in events),
        "right": max(event.end_s for event in events),
        "alpha": 0.7 if first.lane == "compute" else 0.25,
        "task": shortened(first.name, 80) + others,
        "took": format_seconds(sum(event.end_s - event.start_s for event in events)),
        "copied": format_bytes(nbytes) if nbytes else "–",
    }
