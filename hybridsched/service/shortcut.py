"""Runs small contractions in the server, where they cost less than their way to a worker would."""

import asyncio
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridsched.api import Plan, make_plan
from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.model.subscripts import split_arguments
from hybridsched.runtime.calls import layout_of
from hybridsched.runtime.jobs.driver import Record
from hybridsched.runtime.lazy.array import Lazy, in_order
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options
from hybridsched.service import surveying
from hybridsched.service.outcomes import Outcome, detail_of, npy_bytes, result_info
from hybridsched.service.records import Detail, EventInfo
from hybridsched.service.requests import Survey
from hybridsched.service.state import DETAIL, ITEM_BYTES, result_name

DEVICE = "server"
_ON_LOOP_S = 0.0005  # about what the way to a thread and back costs a busy server
_QUEUED_RUNS = 4  # of the longest; beyond that the workers are quicker
_NOMINAL_ERROR = 4


@dataclass(eq=False)
class Known:
    """What holds for every submission of one form."""

    survey: Survey
    plan: Plan | None = None
    detail: bytes = b""
    seconds: float = 0.0
    """Predicted, and then as it last took."""
    is_warm: bool = False


class Shortcut:
    def __init__(self, longest_s: float, planning_s: float) -> None:
        self._longest_s, self._planning_s = longest_s, planning_s
        self._known, self._thread = Recent(256), ThreadPoolExecutor(1, "hybridsched-small")
        self._backlog_s, self._is_ready = 0.0, False

    async def warm_up(self) -> None:
        """The first plan calibrates, which no job should wait for."""
        if self._longest_s:
            square = np.ones((2, 2))
            arguments = ["ab,bc->ac", square, square]
            plan = await asyncio.to_thread(make_plan, arguments, Options(device="cpu"), False)
            await asyncio.to_thread(plan, square, square)
            self._is_ready = True

    async def study(self, arguments: Sequence[Any], options: Options) -> Known | None:
        """Of arrays in memory. None if there are too many to look at in the server."""
        key: Hashable = None
        if lazies := [each for each in arguments if type(each) is Lazy]:
            if sum(len(x._inputs) + 1 for x in in_order(lazies)) > 2 * surveying.LIGHT_TENSORS:
                return None
        else:
            subscripts, operands = split_arguments(arguments)
            if len(operands) > surveying.LIGHT_TENSORS:
                return None
            key = subscripts, layout_of(operands, None)[1], options, self._is_ready
        if known := self._known.get(key):
            return known
        studied = await asyncio.wrap_future(self._thread.submit(self._study, arguments, options))
        if key is not None:
            self._known.remember(key, studied, len(studied.detail))
        return studied

    def takes(self, known: Known) -> bool:
        return known.plan is not None and self._backlog_s <= _QUEUED_RUNS * self._longest_s

    async def run(self, known: Known, arguments: Sequence[Any]) -> tuple[Outcome, float]:
        """With the time that it took."""
        if known.is_warm and known.seconds < _ON_LOOP_S:
            return _run(known, arguments)
        self._backlog_s += (seconds := known.seconds)
        try:
            return await asyncio.wrap_future(self._thread.submit(_run, known, arguments))
        finally:
            self._backlog_s -= seconds

    def _study(self, arguments: Sequence[Any], options: Options) -> Known:
        found = surveying.survey(arguments, options, self._planning_s)
        is_plain = found.is_light and not found.is_graph and "gpu" not in found.needs
        if not (self._is_ready and is_plain and found.result_bytes[0] <= ITEM_BYTES):
            return Known(found)
        if surveying.rough_s(found, [NOMINAL_CPU]) > _NOMINAL_ERROR * self._longest_s:
            return Known(found)
        plan = make_plan(arguments, replace(options, device="cpu"), reused=False)
        if plan.predicted_s > self._longest_s:
            return Known(found)
        detail = detail_of(plan.report(), Record(plan._call.schedule))
        for task in detail.tasks:
            task.device, task.state = DEVICE, "done"
            task.rejected = {"workers": "the way there takes longer than the task"}
        for step in detail.steps:
            step.device = DEVICE
        return Known(found, plan, detail.model_dump_json().encode(), plan.predicted_s)


def with_time(detail: Detail, actual_s: float | None) -> Detail:
    """Jobs of one form share their detail, which so lacks the time of each."""
    if actual_s is not None and [task.device for task in detail.tasks] == [DEVICE]:
        detail.actual_s = detail.tasks[0].actual_s = actual_s
        times: dict[str, Any] = {"start_s": 0.0, "end_s": actual_s, "nbytes": 0}
        detail.events = [EventInfo(device=DEVICE, lane="compute", name="network 0", **times)]
    return detail


def _run(known: Known, arguments: Sequence[Any]) -> tuple[Outcome, float]:
    assert known.plan is not None
    start_s = time.perf_counter()
    with np.errstate(all="ignore"):
        value = np.asarray(known.plan(*split_arguments(arguments)[1]))
    known.seconds, known.is_warm = (seconds := time.perf_counter() - start_s), True
    data = npy_bytes(value)
    items = {result_name(0): data, DETAIL: known.detail}
    return Outcome([result_info(value, len(data))], items), seconds
