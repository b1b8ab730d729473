"""What the server holds in memory of a job that has not ended."""

import asyncio
import time
from typing import Any

from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.model.units import MIB
from hybridsched.scheduling.admission import Claim
from hybridsched.service import surveying
from hybridsched.service.records import JobInfo, Problem, ResultInfo, Status
from hybridsched.service.requests import Request
from hybridsched.service.runs import Plant, Run

_BRIEF_S, _BRIEF_BYTES = 0.25, 128 * MIB
_LONELY_STRIKES = 5


class Entry:
    """`strikes` counts its starts since it last came further or was stopped in order.

    A job with many may be what kills the server, so it runs alone, and others take no blame.
    """

    def __init__(self, info: JobInfo, request: Request, strikes: int = 0) -> None:
        self.info, self.request, self.strikes = info, request, strikes
        self.claim = Claim(info.id, info.user, info.priority, 0, False)
        self.run: Run | None = None
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[JobInfo] = loop.create_future()
        self.dismissed: asyncio.Future[Any] = loop.create_future()
        self.is_kept = False
        """Whether it was dismissed only until the next start of the service."""
        self._work_bytes, self._noted = 0, (info.progress, 0)

    def project(self, plant: Plant) -> None:
        """Raises if the service can never have room for it."""
        found, choices, claim = self.request.survey, self.request.choices, self.claim
        devices = (member.device for member in plant.host.members)
        profiles = [x.profile for x in devices if choices.device in ("auto", x.kind)]
        held_bytes = surveying.held_bytes(found)
        claim.is_brief = (
            surveying.rough_s(found, profiles or [NOMINAL_CPU]) <= _BRIEF_S
            and held_bytes <= _BRIEF_BYTES
        )
        self._work_bytes = surveying.work_bytes(
            found, claim.is_brief, plant.settings.memory, choices.host_bytes
        )
        claim.nbytes = self.info.memory_bytes = held_bytes + self._work_bytes
        claim.needs, claim.is_alone = frozenset(found.needs), self.strikes >= _LONELY_STRIKES

    def begin(self, plant: Plant) -> Run:
        info = self.info
        info.status, info.started_at = "running", info.started_at or time.time()
        info.starts, self.strikes = info.starts + 1, self.strikes + 1
        self.run = Run(plant, self.claim, self.request, self._work_bytes)
        return self.run

    def has_come_further(self) -> bool:
        """Since the last call."""
        assert self.run is not None
        before, self._noted = self._noted, (self.run.progress or 0.0, self.run.saved_tasks)
        if self._noted[1] > before[1]:
            self.strikes = 1
        return self._noted != before and self.run.progress is not None

    def view(self, waits_for: str | None) -> JobInfo:
        now: dict[str, Any] = {"waits_for": waits_for, "left_s": None}
        if run := self.run:
            now = {"waits_for": run.waits_for, "left_s": run.left_s}
            if (progress := run.progress) is not None:
                now |= {"progress": progress, "predicted_s": run.predicted_s}
                now |= {"restored_tasks": run.restored_tasks, "memory_bytes": self.claim.nbytes}
        return self.info.model_copy(update=now)

    def final(self, status: Status, results: list[ResultInfo], problem: Problem | None) -> JobInfo:
        info = self.view(None)
        info.status, info.ended_at, info.results, info.problem = (
            status,
            time.time(),
            results,
            problem,
        )
        info.waits_for = info.left_s = None
        if status == "finished" and self.run:
            info.progress, info.actual_s = 1.0, self.run.actual_s
        return info
