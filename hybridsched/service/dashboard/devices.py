"""The page of each device's utilisation, memory and PCIe rate."""

import math
import time
from collections.abc import Sequence
from typing import Any

from bokeh.models import DataRange1d, NumeralTickFormatter

from hybridsched.model.units import GIB
from hybridsched.runtime import vitals
from hybridsched.service.dashboard import plots
from hybridsched.service.dashboard.page import REFRESH_S, Card, Page

_WINDOW_S = 120
_CURVES = ("time", "busy", "memory", "into", "out")


class DevicesPage(Page):
    path, title = "devices", "Devices"

    def cards(self) -> Sequence[Card]:
        self._opened = time.monotonic()
        self._last: dict[str, dict[str, float]] = {}
        self._strokes = plots.new_source("colour", *_CURVES, *(f"last_{x}" for x in _CURVES))
        busy = self._plot("", ["busy"], end=1.03)
        busy.yaxis.formatter = NumeralTickFormatter(format="0%")
        return [
            Card("devices"),
            Card("utilisation", "Utilisation", busy, 4),
            Card("memory", "Memory in use", self._plot("GiB", ["memory"]), 4),
            Card("pcie", "PCIe rate", self._plot("GB/s", ["into", "out"]), 4),
        ]

    def update(self) -> None:
        readings = vitals.read(self.site.scheduler.identity(n_workers=-1)["workers"])
        rows = [(x, now, self.site.colours.of(x.name, x.kind)) for x, now in readings]
        self.show("devices", rows=rows)
        self.show("pcie", is_known=any(now.in_bytes_per_s is not None for _, now in readings))
        strokes, last, self._last = [], self._last, {}
        for device, now, colour in rows:
            point = self._last[device.name] = {
                "time": time.monotonic() - self._opened,
                "busy": _scaled(now.utilisation, 1),
                "memory": _scaled(now.used_bytes, GIB),
                "into": _scaled(now.in_bytes_per_s, 1e9),
                "out": _scaled(now.out_bytes_per_s, 1e9),
            }
            start = {f"last_{name}": x for name, x in last.get(device.name, point).items()}
            strokes.append({"colour": colour, **point, **start})
        if strokes:
            kept = int(len(strokes) * _WINDOW_S / REFRESH_S)
            self._strokes.stream(plots.as_columns(self._strokes, strokes), kept)

    def _plot(self, unit: str, curves: Sequence[str], **limits: Any) -> Any:
        plot = plots.new_plot(
            260,
            x_range=DataRange1d(follow="end", follow_interval=_WINDOW_S, range_padding=0),
            y_range=DataRange1d(start=0, range_padding=0.2, **limits),
            x_axis_label="seconds since this page was opened",
            y_axis_label=unit,
        )
        for curve, width in zip(curves, (2.5, 1)):
            ends = ("last_time", f"last_{curve}", "time", curve)
            style = {"color": "colour", "line_width": width, "line_cap": "round"}
            plot.segment(*ends, source=self._strokes, **style)
        return plot


def _scaled(value: float | None, unit: float) -> float:
    return math.nan if value is None else value / unit
