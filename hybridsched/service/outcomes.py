"""Turns what a job has made and done into the items that the state keeps."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched import formats
from hybridsched.runtime.arrays import Blocked
from hybridsched.runtime.jobs.driver import Record
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.report import Report, StepRecord
from hybridsched.service.records import Detail, EventInfo, ResultInfo, StepInfo, TaskInfo
from hybridsched.service.state import DETAIL, ITEM_BYTES, result_name, storing, sync


@dataclasses.dataclass
class Outcome:
    results: list[ResultInfo] = dataclasses.field(default_factory=list)
    items: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """Those that are small; the others are on the disk."""


def npy_bytes(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.require(array, None, "C"), allow_pickle=False)
    return stream.getvalue()


def result_info(value: Any, nbytes: int) -> ResultInfo:
    kind: Any = "npz" if isinstance(value, Blocked) else "npy"
    return ResultInfo(dtype=str(value.dtype), shape=list(value.shape), format=kind, nbytes=nbytes)


def keep(values: Sequence[Any], detail: Detail, folder: Path) -> Outcome:
    """A lazy value is in its file already."""
    outcome, files = Outcome(), list[Path]()

    def put(name: str, data: bytes) -> int:
        if len(data) <= ITEM_BYTES:
            outcome.items[name] = data
        else:
            folder.mkdir(exist_ok=True)
            files.append(folder / name)
            files[-1].write_bytes(data)
        return len(data)

    with storing("the result"):
        for number, value in enumerate(values):
            path = folder / result_name(number)
            if isinstance(value, Blocked):
                folder.mkdir(exist_ok=True)
                formats.save(path, value)  # type: ignore[arg-type]
            if isinstance(value, Blocked | Lazy):
                files.append(path)
                nbytes = path.stat().st_size
            else:
                nbytes = put(path.name, npy_bytes(value := np.asarray(value)))
            outcome.results.append(result_info(value, nbytes))
        put(DETAIL, detail.model_dump_json().encode())
        if files:
            sync(*files, folder, folder.parent)
    return outcome


def detail_of(report: Report, record: Record) -> Detail:
    schedule, tasks = record.schedule, []
    planned = zip(schedule.graph.tasks, schedule.routes, report.tasks) if schedule else ()
    made = {task.target for task in schedule.graph.tasks} if schedule else set()
    for number, (task, route, told) in enumerate(planned):
        state: Any = "restored" if number in record.restored else "waiting"
        state = "running" if number in record.running else state
        tasks.append(
            TaskInfo(
                **vars(told),
                state="done" if told.actual_s is not None and state != "running" else state,
                kind=route.device.kind,
                reads=sorted(made.intersection(task.sources)),
                makes=task.target,
            )
        )
    return Detail.model_validate(
        vars(report)
        | {
            "tasks": tasks,
            "steps": [_step_info(step) for step in report.steps],
            "events": [EventInfo(**vars(event)) for event in record.timeline.events],
        }
    )


def _step_info(step: StepRecord) -> StepInfo:
    """JSON can spell a label, such as half of a surrogate pair, that UTF-8 cannot."""
    text = step.contraction.encode(errors="backslashreplace").decode()
    return StepInfo(**vars(dataclasses.replace(step, contraction=text)))
