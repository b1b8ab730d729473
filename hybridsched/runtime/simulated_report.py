"""The report of work on a machine that was only described."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hybridsched.cost.machines import MachineProfile
from hybridsched.cost.profile import Device
from hybridsched.model.units import format_seconds
from hybridsched.runtime.display.text import Sheet, printable
from hybridsched.runtime.report import Report
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.scheduling.simulator import Played

_SHOWN_DEVICES = 12


@dataclass(frozen=True, repr=False)
class SimulatedReport(Report):
    """Made by `simulate`. Nothing in it was measured."""

    simulated: ClassVar[bool] = True
    machine: str
    hosts: int
    gpus: int
    """In all."""
    price_per_hour: float | None
    """Of each host."""
    cost: float | None
    """Of all hosts for the predicted time, in the price's currency."""
    busy: dict[str, float]
    """The share of that time in which each device computes."""
    _timeline: Timeline

    def timeline(self) -> Timeline:
        return self._timeline

    def busy_share(self, kind: str) -> float | None:
        """The mean over the devices of a kind, 'cpu' or 'gpu', if there are any."""
        shares = self._shares(kind)
        return statistics.fmean(shares) if shares else None

    def to_dict(self) -> dict[str, Any]:
        record = Report.to_dict(dataclasses.replace(self, _timeline=Timeline(())))
        del record["_timeline"]
        return {"simulated": True, **record}

    def __repr__(self) -> str:
        return f"{self._headline()}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import report_page

        return report_page(self, self._timeline, self._headline())

    def _headline(self) -> str:
        cost = "no price is given"
        if self.cost is not None:
            cost = f"cost {self.cost:.3g} at {self.price_per_hour:g} for each host and hour"
        return (
            f"simulated on {printable(self.machine)} ({self.hosts:,} host{'s' * (self.hosts > 1)}, "
            f"{self.gpus:,} GPU{'s' * (self.gpus != 1)}): "
            f"{format_seconds(self.predicted_s)}, {cost}"
        )

    def _sheets(self) -> dict[str, Sheet]:
        return super()._sheets() | ({"Devices": self._busy_sheet()} if self.busy else {})

    def _shares(self, kind: str) -> list[float]:
        return [x for name, x in self.busy.items() if name.rpartition("-")[2].startswith(kind)]

    def _busy_sheet(self) -> Sheet:
        if len(self.busy) <= _SHOWN_DEVICES:
            rows = [(name, f"{share:.0%}") for name, share in self.busy.items()]
            return Sheet(("device", "busy (simulated)"), rows)
        summary = [
            (kind, len(shares), *(f"{each(shares):.0%}" for each in (statistics.fmean, min, max)))
            for kind in ("cpu", "gpu")
            if (shares := self._shares(kind))
        ]
        return Sheet(("kind", "devices", "busy (simulated)", "least", "most"), summary)


def simulated_report(
    report: Report, machine: MachineProfile, devices: Sequence[Device], played: Sequence[Played]
) -> SimulatedReport:
    events = (
        Event(device, lane, f"{name} {number}", start_s, end_s, nbytes)
        for number, (device, name, spans) in enumerate(played)
        for lane, start_s, end_s, nbytes in spans
        if end_s > start_s
    )
    timeline, price = Timeline(tuple(events), simulated=True), machine.price_per_hour
    busy_s, seconds = timeline.busy_s(), report.predicted_s
    return SimulatedReport(
        **vars(report),
        machine=machine.name,
        hosts=machine.hosts,
        gpus=machine.hosts * machine.gpus,
        price_per_hour=price,
        cost=None if price is None else price * machine.hosts * seconds / 3600,
        busy={x.name: busy_s.get(x.name, {}).get("compute", 0.0) / seconds for x in devices},
        _timeline=timeline,
    )
