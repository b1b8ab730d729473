"""When each device copied and computed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from bokeh.models import DataRange1d, FactorRange

from hybridsched.model.spans import Lane
from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.service.dashboard import plots
from hybridsched.service.dashboard.markup import shortened
from hybridsched.service.records import EventInfo

_MOST_BARS, _MOST_DEVICES = 1500, 32
_LANES: tuple[Lane, ...] = get_args(Lane)


@dataclass(frozen=True)
class Bars:
    rows: list[tuple[str, Lane]]
    bars: list[dict[str, Any]]
    events: int
    hidden_devices: int
    is_merged: bool


@dataclass(frozen=True)
class LaneTotal:
    busy_s: float
    nbytes: int


def bars_of(events: Sequence[EventInfo], devices: Sequence[str]) -> Bars:
    """For the first of the devices, in their order."""
    lanes: defaultdict[tuple[str, Lane], list[EventInfo]] = defaultdict(list)
    for event in events:
        lanes[event.device, event.lane].append(event)
    active = [name for name in devices if any((name, lane) in lanes for lane in _LANES)]
    rows = [(x, lane) for x in active[:_MOST_DEVICES] for lane in _LANES if (x, lane) in lanes]
    shown = sum(len(lanes[row]) for row in rows)
    end_s = max((event.end_s for event in events), default=0.0)
    bin_s = end_s / (_MOST_BARS // len(rows)) if shown > _MOST_BARS else 0.0
    bars = [
        _bar(number, group)
        for number, row in enumerate(rows)
        for group in _groups(lanes[row], bin_s)
    ]
    return Bars(rows, bars, len(events), len(active[_MOST_DEVICES:]), len(bars) < shown)


def totals_of(events: Sequence[EventInfo]) -> dict[str, dict[Lane, LaneTotal]]:
    moved: defaultdict[tuple[str, Lane], int] = defaultdict(int)
    for event in events:
        moved[event.device, event.lane] += event.nbytes
    timeline = Timeline(tuple(Event(x.device, x.lane, "", x.start_s, x.end_s) for x in events))
    return {
        device: {lane: LaneTotal(busy_s, moved[device, lane]) for lane, busy_s in lanes.items()}
        for device, lanes in timeline.busy_s().items()
    }


class TimelinePlot:
    def __init__(self, row_pixels: int) -> None:
        self._row_pixels = row_pixels
        self._source = plots.new_source(
            "row", "left", "right", "colour", "alpha", "task", "took", "copied"
        )
        self.plot = plot = plots.new_plot(
            160,
            "xpan,xbox_zoom,xwheel_zoom,reset",
            x_range=DataRange1d(start=0, range_padding=0.02),
            y_range=FactorRange(factors=[""], group_padding=0.5),
        )
        bars = plot.hbar(
            y="row",
            left="left",
            right="right",
            height=0.8,
            color="colour",
            fill_alpha="alpha",
            source=self._source,
        )
        plots.add_hover(plot, bars, "task", "took", "copied")
        plot.xaxis.formatter = plots.seconds_ticks()
        plot.ygrid.visible = False
        plot.yaxis.group_label_orientation = "horizontal"
        plot.yaxis.group_text_color = "#222222"
        plot.yaxis.separator_line_color = None

    def draw(self, found: Bars, colours: Mapping[str, str]) -> None:
        labels = _labels([device for device, _ in found.rows])
        rows = [(labels[device], lane) for device, lane in found.rows]
        if rows:
            self.plot.y_range.factors = rows[::-1]
            self.plot.height = 50 + len(rows) * (self._row_pixels if len(rows) < 16 else 16)
        placed = [
            bar | {"row": rows[bar["row"]], "colour": colours[found.rows[bar["row"]][0]]}
            for bar in found.bars
        ]
        plots.fill(self._source, placed)


def _labels(devices: Sequence[str]) -> dict[str, str]:
    """Short, and still distinct, as factors must be."""
    labels = {name: shortened(name if len(name) <= 24 else f"…{name[-23:]}") for name in devices}
    if len(set(labels.values())) == len(labels):
        return labels
    return {name: f"{label} ({i})" for i, (name, label) in enumerate(labels.items(), 1)}


def _groups(events: Sequence[EventInfo], bin_s: float) -> Iterator[Sequence[EventInfo]]:
    bins: defaultdict[int, list[EventInfo]] = defaultdict(list)
    for number, event in enumerate(events):
        bins[math.floor(event.start_s / bin_s) if bin_s else number].append(event)
    yield from bins.values()


def _bar(row: int, events: Sequence[EventInfo]) -> dict[str, Any]:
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
