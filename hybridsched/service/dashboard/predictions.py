"""Predicted against actual time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bokeh.models import FixedTicker, Range1d

from hybridsched.model.units import format_seconds
from hybridsched.runtime.display.colours import GREY
from hybridsched.runtime.display.text import shortened
from hybridsched.service.dashboard import plots
from hybridsched.service.records import TaskInfo

_MOST_POINTS = 500
_FAR_S = (1e-9, 1e9)


class Point(NamedTuple):
    name: str
    predicted_s: float
    actual_s: float
    colour: str


@dataclass
class Tally:
    tasks: int = 0
    predicted_s: float = 0.0
    actual_s: float = 0.0


@dataclass(frozen=True)
class Timings:
    sample: list[tuple[int, TaskInfo]]
    timed: int
    by_device: dict[str, Tally]


def timings_of(tasks: Iterable[TaskInfo]) -> Timings:
    timed = []
    tallies: dict[str, Tally] = {}
    for number, task in enumerate(tasks):
        if task.actual_s and task.predicted_s:  # zero has no place on a logarithmic axis
            timed.append((number, task))
            tally = tallies.get(task.device) or tallies.setdefault(task.device, Tally())
            tally.tasks += 1
            tally.predicted_s += task.predicted_s
            tally.actual_s += task.actual_s
    return Timings(timed[:: math.ceil(len(timed) / _MOST_POINTS) or 1], len(timed), tallies)


class PredictionsPlot:
    def __init__(self, height: int) -> None:
        self._source = plots.new_source("x", "y", "colour", "name", "predicted", "actual")
        self._drawn: Sequence[Point] = []
        self.plot = plot = plots.new_plot(
            height,
            x_range=Range1d(start=1e-3, end=1),
            y_range=Range1d(start=1e-3, end=1),
            x_axis_type="log",
            y_axis_type="log",
            x_axis_label="predicted",
            y_axis_label="actual",
        )
        low, high = ([x * factor for x in _FAR_S] for factor in (0.5, 2))
        plot.varea(x=_FAR_S, y1=low, y2=high, color=GREY, alpha=0.1)
        plot.line(_FAR_S, _FAR_S, color=GREY)
        dots = plot.scatter("x", "y", size=8, color="colour", fill_alpha=0.6, source=self._source)
        plots.add_hover(plot, dots, "name", "predicted", "actual")
        plot.axis.ticker = self._ticker = FixedTicker()
        plot.axis.formatter = plots.seconds_ticks()

    def draw(self, points: Sequence[Point]) -> None:
        if points == self._drawn:
            return
        self._drawn = points
        if times := [x for point in points for x in (point.predicted_s, point.actual_s)]:
            # Whole decades, so that the axes seldom move while the job runs.
            low = math.floor(math.log10(min(times) / 1.1))
            high = math.ceil(math.log10(max(times) * 1.1))
            for each in (self.plot.x_range, self.plot.y_range):
                each.update(start=10.0**low, end=10.0**high)
            powers = range(low, high + 1, math.ceil((high - low) / 5))
            digits = (1, 3) if high - low <= 2 else (1,)
            self._ticker.ticks = [digit * 10.0**power for power in powers for digit in digits]
        rows = [
            {
                "x": point.predicted_s,
                "y": point.actual_s,
                "colour": point.colour,
                "name": shortened(point.name, 80),
                "predicted": format_seconds(point.predicted_s),
                "actual": format_seconds(point.actual_s),
            }
            for point in points
        ]
        plots.fill(self._source, rows)
