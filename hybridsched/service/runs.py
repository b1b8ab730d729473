"""One start of a job that has been admitted: plan it, run it on the workers, keep its results."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hybridsched.formats.incoming import read_light
from hybridsched.runtime.hosting import Host
from hybridsched.runtime.jobs.job import Job
from hybridsched.runtime.jobs.journal import Journal
from hybridsched.runtime.jobs.terms import Terms
from hybridsched.runtime.request import Paths
from hybridsched.runtime.roster import Member
from hybridsched.scheduling.admission import Claim
from hybridsched.scheduling.live import store_bytes
from hybridsched.service import helper
from hybridsched.service.helpers import Helpers
from hybridsched.service.outcomes import Outcome, detail_of, keep
from hybridsched.service.records import Detail
from hybridsched.service.requests import Request
from hybridsched.service.settings import Settings
from hybridsched.service.state import UPLOAD, State, result_name, storing
from hybridsched.service.surveying import FILED_BYTES, is_open_search
from hybridsched.storage import Stored

Value = TypeVar("Value")

_SEARCH_SHARE = 0.2  # of the planning time, for each of the two searches that we choose to make


@dataclass(frozen=True)
class Plant:
    """What all runs share."""

    settings: Settings
    state: State
    host: Host
    helpers: Helpers = field(default_factory=Helpers)
    threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(32, "hybridsched-runs")
    )
    has_own_workers: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the workers that the service starts itself have joined."""


class Run:
    """`work_bytes` is what its plan may use of host memory."""

    def __init__(self, plant: Plant, claim: Claim, request: Request, work_bytes: int) -> None:
        self._plant, self._claim, self._request = plant, claim, request
        self._work_bytes, self._folder = work_bytes, plant.state.job_folder(claim.id)
        self._members: Sequence[Member] = plant.host.members
        self._journal: Journal | None = None
        self._job: Job | None = None
        self._files: Sequence[Stored] = ()
        self._began_s, self._first_share = 0.0, 0.0
        self.predicted_s: float | None = None
        self.restored_tasks = 0

    @property
    def progress(self) -> float | None:
        return self._job.progress if self._job and self._began_s else None

    @property
    def saved_tasks(self) -> int:
        return self._journal.saved if self._journal else 0

    @property
    def actual_s(self) -> float | None:
        return self._job._actual_s if self._job else None

    @property
    def waits_for(self) -> str | None:
        if not (self._job and self._began_s):
            return "its plan"
        if not self._plant.host.members:
            return "a worker"
        return getattr(self._job._live, "waits_for", None)

    @property
    def left_s(self) -> float | None:
        """By the prediction at first, and more and more by the pace so far."""
        if (progress := self.progress) is None or self.predicted_s is None:
            return None
        elapsed_s, done = time.monotonic() - self._began_s, progress - self._first_share
        trusted = 0.05  # the share of work that the prediction counts as
        if not done:
            return max(self.predicted_s * (1 - progress) - elapsed_s, 0.0)
        return (1 - progress) * (elapsed_s + trusted * self.predicted_s) / (done + trusted)

    async def start(self) -> int:
        """Gives how much of `work_bytes` the plan leaves unused."""
        arguments, terms = await self._plan()
        members = self._plant.host.members
        if members and terms.needs <= {each.device.kind for each in members}:
            self._members = members  # otherwise it starts with those that left, and waits
        await self._in_thread(self._submit, arguments, terms)
        return self._begin()

    async def finish(self) -> Outcome:
        assert self._job is not None
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._job._when_ended(lambda: loop.call_soon_threadsafe(ended.set))
        await ended.wait()
        if self._files and self._job.status == "finished":
            limit_s = self._plant.settings.max_planning
            await self._plant.helpers.call(
                helper.check_unchanged, self._files, limit_s=limit_s, is_quick=True
            )
        return await self._in_thread(self._keep, self._job)

    async def detail(self) -> Detail:
        return await asyncio.to_thread(_detail, self._job) if self._job else Detail()

    async def stop(self) -> None:
        """Frees the devices, and waits for the tasks that are being saved."""
        if self._journal or (self._job and not self._job.wait(0)):
            await self._in_thread(self._stop)

    async def _plan(self) -> tuple[Sequence[Any], Terms]:
        plant, request, claim = self._plant, self._request, self._claim
        options, limits = request.choices.options, plant.settings.limits
        upload = plant.state.item(claim.id, UPLOAD)
        terms = Terms(claim.user, claim.priority, needs=claim.needs)
        recipe = plant.host.recipe(self._members, options, self._work_bytes, None)
        is_quick = claim.is_brief and request.survey.is_light
        data = upload if is_quick and isinstance(upload, bytes) else None
        if data and (arguments := read_light(data, request.kind, limits)):
            return arguments, replace(terms, recipe=recipe)
        journal = self._journal = Journal(self._folder / "tasks")
        earlier = await self._in_thread(journal.recipe)
        recipe = earlier or recipe
        planning_s, known = plant.settings.max_planning, recipe.paths.known if recipe.paths else {}
        recipe = replace(recipe, paths=Paths(known, _SEARCH_SHARE * planning_s))
        source = helper.Source(upload, request.kind, limits, self._folder)
        may_search = request.survey.is_graph or is_open_search(options)
        rehearsed = await plant.helpers.call(
            *(helper.plan, source, options, request.survey.is_graph, recipe),
            limit_s=planning_s,
            is_quick=is_quick or (claim.is_brief and not may_search),
        )
        journal.inputs, self._files = rehearsed.inputs, rehearsed.files
        recipe = replace(recipe, paths=rehearsed.paths)
        return rehearsed.arguments, replace(terms, recipe=recipe, journal=journal)

    def _submit(self, arguments: Sequence[Any], terms: Terms) -> None:
        survey, outs = self._request.survey, None
        if survey.is_graph:
            outs = [
                self._folder / result_name(number) if nbytes > FILED_BYTES else None
                for number, nbytes in enumerate(survey.result_bytes)
            ]
            if any(outs):
                with storing("the result"):
                    self._folder.mkdir(exist_ok=True)
        options = self._request.choices.options
        self._job = self._plant.host.start(self._members, arguments, outs, options, terms)
        if self._journal:
            self.restored_tasks = len(self._job._so_far().restored)

    def _begin(self) -> int:
        assert self._job is not None
        self._began_s, self._first_share = time.monotonic(), self._job.progress
        if (schedule := self._job._record.schedule) is None:
            return self._work_bytes
        self.predicted_s = schedule.predicted_s
        near = [x for x in schedule.routes if x.device.kind == "cpu" and not x.device.host]
        largest = max((x.demand.workspace_bytes for x in near), default=0)
        tasks_bytes = largest * len({x.device.name for x in near})
        return max(
            self._work_bytes - store_bytes(schedule.graph, schedule.snapshot) - tasks_bytes, 0
        )

    def _keep(self, job: Job) -> Outcome:
        value = job.result()
        values = value if len(self._request.survey.result_bytes) > 1 else [value]
        return keep(values, _detail(job), self._folder)

    def _stop(self) -> None:
        if self._job:
            self._job.cancel()
            self._job.wait()
        if self._journal:
            self._journal.close()

    async def _in_thread(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Once it has begun, cancelling waits for its end, so that `stop` finds what it made."""
        running = asyncio.wrap_future(self._plant.threads.submit(function, *arguments))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise


def _detail(job: Job) -> Detail:
    record = job._so_far()
    return detail_of(job._report(record), record)
