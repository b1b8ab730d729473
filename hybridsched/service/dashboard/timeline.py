"""When each device copied and computed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bokeh.models import DataRange1d, FactorRange

from hybridsched.model.spans import Lane
from hybridsched.runtime.display.bars import Bars
from hybridsched.runtime.display.text import shortened
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.service.dashboard import plots
from hybridsched.service.records import EventInfo


@dataclass(frozen=True)
class LaneTotal:
    busy_s: float
    nbytes: int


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
