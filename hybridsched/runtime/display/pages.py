"""What a notebook shows of reports, timelines, jobs and clusters."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.display import pictures
from hybridsched.runtime.display.bars import bars_of
from hybridsched.runtime.display.colours import Colours
from hybridsched.runtime.display.markup import facts, keyed, link, note, page, section, table, tag
from hybridsched.runtime.display.pictures import Mark
from hybridsched.runtime.display.text import Sheet, more, shortened

if TYPE_CHECKING:
    from hybridsched.runtime.report import Report
    from hybridsched.runtime.timeline import Timeline

_MOST_BARS, _MOST_KEYS, _MOST_DEVICES, _MOST_OPEN_ROWS = 400, 12, 32, 8


class Offer(NamedTuple):
    """A cluster's device."""

    name: str
    kind: str
    model: str
    memory_bytes: int


def report_page(report: "Report", timeline: "Timeline | None" = None, title: str = "") -> str:
    parts = _report_parts(report, timeline, shows_done=False)
    return page(title or report._subject(), *([note(report._subject())] if title else []), *parts)


def timeline_page(timeline: "Timeline") -> str:
    return page(repr(timeline).strip("<>"), *_timeline_parts(timeline, {}))


def job_page(
    name: str,
    status: str,
    progress: float,
    remarks: Sequence[object],
    report: "Report | None",
    timeline: "Timeline | None",
) -> str:
    parts = [note(pictures.share(progress), f"{progress:.0%}")] if status == "running" else []
    parts += [note(each) for each in remarks if each]
    if report is not None:
        parts += [note(report._subject()), *_report_parts(report, timeline, status != "finished")]
    return page(f"{name}: {status}", *parts)


def cluster_page(title: str, dashboard: str, devices: Sequence[Offer], remark: str | None) -> str:
    parts, colours = [note("Dashboard: ", link(dashboard))] if dashboard else [], Colours()
    most_bytes, rows = max((each.memory_bytes for each in devices), default=0) or 1, []
    for name, kind, model, nbytes in devices[:_MOST_DEVICES]:
        colour = colours.of(name, kind)
        memory = tag("span", pictures.share(nbytes / most_bytes, colour), format_bytes(nbytes))
        rows.append((keyed(name, colour), kind.upper(), model, memory))
    if rows:
        head = "device", "kind", "model", "memory for a task"
        parts += _sheet(Sheet(head, rows, more(len(devices) - len(rows), "devices")))
    return page(title, *parts, *([note(remark)] if remark else []))


def _report_parts(report: "Report", timeline: "Timeline | None", shows_done: bool) -> list[Markup]:
    wires, colours = report._task_wires, _colours(report)
    parts = [facts(report._totals())]
    if report._step_wires:
        marks = [
            Mark(
                colours[x.device],
                x.predicted_s,
                f"step {x.step}: {x.contraction}, {x.kernels}, {format_seconds(x.predicted_s)}",
            )
            for x in report.steps
        ]
        picture = pictures.tree(report._step_wires, marks)
        parts.append(section("Tree; larger steps take longer", picture))
    if len(wires) > 1:
        marks = [
            Mark(
                colours[x.device],
                x.predicted_s,
                f"task {i}: {shortened(x.name, 60)} on {shortened(x.device, 60)}",
                not shows_done or x.actual_s is not None,
            )
            for i, x in enumerate(report.tasks)
        ]
        title = f"Graph of {len(wires):,} tasks" + "; pale ones are not done" * shows_done
        parts.append(section(title, pictures.graph(wires, marks)))
    if len(parts) > 1:
        keys = [keyed(*each) for each in list(colours.items())[:_MOST_KEYS]]
        parts.append(note(Markup(" ").join(keys), more(len(colours) - len(keys), "devices")))
    if timeline is not None and timeline.events:
        title = "Timeline" + " (simulated)" * timeline.simulated
        parts.append(section(title, *_timeline_parts(timeline, colours)))
    for title, sheet in report._sheets().items():
        parts.append(section(title, *_sheet(sheet), is_open=len(sheet.rows) <= _MOST_OPEN_ROWS))
    return parts


def _timeline_parts(timeline: "Timeline", known: Mapping[str, str]) -> list[Markup]:
    if not timeline.events:
        return []
    devices, fresh = list(timeline.busy_s()), Colours()
    colours = {name: known.get(name) or fresh.of(name, _kind(name)) for name in devices}
    found = bars_of(timeline.events, devices, _MOST_BARS)
    hidden = [note(more(found.hidden_devices, "devices"))] if found.hidden_devices else []
    return [pictures.timeline(found, colours), *hidden]


def _colours(report: "Report") -> dict[str, str]:
    kinds, colours = {wire.device: wire.kind for wire in report._task_wires}, Colours()
    names = sorted({x.device for x in report.tasks} | {x.device for x in report.steps})
    return {name: colours.of(name, kinds.get(name) or _kind(name)) for name in names}


def _kind(device: str) -> str:
    """Where only its name is known: gpu0, host-gpu0 or gpu-worker."""
    is_gpu = device.startswith("gpu-") or device.rpartition("-")[2].startswith("gpu")
    return "gpu" if is_gpu else "cpu"


def _sheet(sheet: Sheet) -> list[Markup]:
    return [table(sheet.head, sheet.rows), *([note(sheet.more)] if sheet.more else [])]
