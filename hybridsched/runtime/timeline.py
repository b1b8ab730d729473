"""When each device copied and computed, as a trace for Perfetto or as a picture."""

import heapq
import importlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, get_args

from hybridsched.errors import InputError
from hybridsched.model.spans import Lane
from hybridsched.model.units import format_seconds
from hybridsched.storage.files import as_path, replacing, writing

_LANES: tuple[Lane, ...] = get_args(Lane)
_COLOURS = dict(zip(_LANES, ("#0072b2", "#e69f00", "#009e73")))
_PICTURES = (".png", ".svg", ".pdf")
_WIDTH_INCHES, _DPI = 11, 150
_MOST_VECTOR_BARS = 5000


@dataclass(frozen=True)
class Event:
    """Times are from the job's start."""

    device: str
    lane: Lane
    name: str
    start_s: float
    end_s: float
    nbytes: int = 0


@dataclass(frozen=True, repr=False)
class Timeline:
    events: tuple[Event, ...]
    simulated: bool = False

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .json, which Perfetto opens, or as a .png, .svg or .pdf picture."""
        file = check_timeline_path(path)
        with replacing(file) as stream:
            if file.suffix.lower() == ".json":
                stream.write(json.dumps(_trace(self), default=int).encode())
            else:
                _draw(self, stream, file.suffix[1:].lower())

    def busy_s(self) -> dict[str, dict[Lane, float]]:
        """Events that overlap count once. A lane without events is left out."""
        return {
            device: {lane: sum(b - a for a, b in _merged(each)) for lane, each in lanes.items()}
            for device, lanes in _by_lane(self).items()
        }

    def __repr__(self) -> str:
        devices = len({event.device for event in self.events})
        return (
            f"<Timeline{', simulated' * self.simulated}: {len(self.events):,} events on "
            f"{devices} device{'s' * (devices != 1)} in {format_seconds(_end_s(self))}>"
        )

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import timeline_page

        return timeline_page(self)


def check_timeline_path(path: str | os.PathLike[str]) -> Path:
    """Raise what `Timeline.save` would, before there is any work to lose."""
    file = Path(os.path.expanduser(as_path(path)))
    if file.suffix.lower() not in (".json", *_PICTURES):
        raise InputError(f"{file}: the name of a timeline ends in .json, .png, .svg or .pdf")
    with writing(file):
        if file.is_dir():
            raise InputError(f"{file} is a directory")
        if not file.parent.is_dir():
            raise InputError(f"{file}: the folder {file.parent} does not exist")
        if not os.access(file.parent, os.W_OK):
            raise InputError(f"{file}: the folder {file.parent} is read-only")
    if file.suffix.lower() in _PICTURES:
        try:
            importlib.import_module("matplotlib.figure")
        except ImportError as error:
            raise InputError(
                f"a picture needs matplotlib ({error}); install hybridsched with the extra plot, "
                "or save the timeline as .json"
            ) from None
    return file


def _end_s(timeline: Timeline) -> float:
    return max((event.end_s for event in timeline.events), default=0.0)


def _by_lane(timeline: Timeline) -> dict[str, dict[Lane, list[Event]]]:
    """Devices in natural order, gpu2 before gpu10, and events by their start."""
    found: dict[str, dict[Lane, list[Event]]] = {}
    for event in sorted(timeline.events, key=lambda each: each.start_s):
        found.setdefault(event.device, {}).setdefault(event.lane, []).append(event)
    names = sorted(found, key=lambda name: re.sub(r"\d+", lambda x: x[0].zfill(12), name))
    return {name: {x: found[name][x] for x in _LANES if x in found[name]} for name in names}


def _merged(events: Sequence[Event], gap_s: float = 0.0) -> list[list[float]]:
    spans: list[list[float]] = []
    for event in events:
        if spans and event.start_s <= spans[-1][1] + gap_s:
            spans[-1][1] = max(spans[-1][1], event.end_s)
        else:
            spans.append([event.start_s, max(event.start_s, event.end_s)])
    return spans


def _trace(timeline: Timeline) -> dict[str, Any]:
    """Chrome's trace event format, whose times are in microseconds."""
    records: list[dict[str, Any]] = []
    thread = 0

    def describe(kind: str, name: str, **ids: int) -> None:
        order = {"sort_index": len(records)}
        records.append({"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **ids})
        records.append({"ph": "M", "name": f"{kind}_sort_index", "args": order, **ids})

    devices = _by_lane(timeline)
    for process, (device, lanes) in enumerate(devices.items(), 1):
        describe("process", device + " (simulated)" * timeline.simulated, pid=process)
        for lane, events in lanes.items():
            for number, track in enumerate(_tracks(events), 1):
                thread += 1
                ids = {"pid": process, "tid": len(devices) + thread}
                describe("thread", lane if number == 1 else f"{lane} {number}", **ids)
                records.extend(record | ids for record in track)
    return {"traceEvents": records, "otherData": {"simulated": timeline.simulated}}


def _tracks(events: Sequence[Event]) -> list[list[dict[str, Any]]]:
    """Perfetto drops events that overlap on one track, so times are compared as it rounds them."""
    tracks: list[list[dict[str, Any]]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for event in events:
        start_ns = round(event.start_s * 1e9)
        end_ns = max(round(event.end_s * 1e9), start_ns)
        while busy and busy[0][0] <= start_ns:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        number = heapq.heappop(free)
        heapq.heappush(busy, (end_ns, number))
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        details = {"args": {"bytes": event.nbytes}} if event.nbytes else {}
        tracks[number].append({"ph": "X", "name": event.name, "cat": event.lane} | times | details)
    return tracks


def _draw(timeline: Timeline, stream: IO[bytes], kind: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    devices, end_s = _by_lane(timeline), _end_s(timeline) or 1.0
    unit_s, unit = next(x for x in ((1, "s"), (1e-3, "ms"), (0, "µs")) if end_s >= x[0])
    unit_s = unit_s or 1e-6
    row_inches = min(max(8 / max(len(devices), 1), 0.16), 0.8)
    height = min(1.6 + row_inches * len(devices), 60)
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    axes = figure.add_subplot()
    for row, lanes in enumerate(devices.values()):
        axes.axhspan(row - 0.46, row + 0.46, color="0.95", linewidth=0, zorder=0)
        for lane, events in lanes.items():
            axes.broken_barh(
                [(start / unit_s, length / unit_s) for start, length in _bars(events, end_s)],
                (row - 0.42 + 0.28 * _LANES.index(lane), 0.28),
                facecolor=_COLOURS[lane],
                linewidth=0,
                rasterized=len(timeline.events) > _MOST_VECTOR_BARS,
            )
    step = math.ceil(len(devices) / 400) or 1
    names = [name if len(name) <= 40 else f"…{name[-39:]}" for name in devices][::step]
    size = 10 if row_inches > 0.2 else 7
    axes.set_yticks(range(0, len(devices), step), names, parse_math=False, usetex=False, size=size)
    axes.set(xlim=(0, end_s / unit_s), ylim=(max(len(devices), 1) - 0.5, -0.5))
    axes.set_xlabel(f"{'simulated ' * timeline.simulated}time ({unit})")
    axes.tick_params(axis="x", top=height > 10, labeltop=height > 10)
    title = "Timeline (simulated)" if timeline.simulated else "Timeline"
    axes.set_title(f"{title}: {format_seconds(_end_s(timeline))}", loc="left")
    keys = [Patch(color=colour, label=lane) for lane, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    figure.savefig(stream, format=kind, dpi=_DPI)


def _bars(events: Sequence[Event], end_s: float) -> Iterator[tuple[float, float]]:
    """Starts and lengths, of at least a pixel so that no event vanishes."""
    pixel_s = end_s / (_WIDTH_INCHES * _DPI)
    return ((start, max(end - start, pixel_s)) for start, end in _merged(events, pixel_s / 2))
