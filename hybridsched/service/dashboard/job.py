"""The pages of one job. Without an id they follow the viewer's latest."""

import asyncio
import heapq
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from hybridsched.errors import UnknownJobError
from hybridsched.runtime.display.bars import bars_of
from hybridsched.runtime.display.colours import GREY
from hybridsched.service.dashboard.graph import GraphPlot, graph_of, state_of
from hybridsched.service.dashboard.page import Card, Page
from hybridsched.service.dashboard.predictions import Point, PredictionsPlot, Timings, timings_of
from hybridsched.service.dashboard.timeline import TimelinePlot, totals_of
from hybridsched.service.records import ENDED, Detail, JobInfo

Result = TypeVar("Result")

_SHOWN_STEPS, _SHOWN_TASKS, _RECENT_JOBS = 12, 50, 100
_LARGE = 2000  # tasks and events; beyond it, going through them would hold up the loop


class _OneJob(Page):
    _job: JobInfo | None = None
    _studied: JobInfo | None = None
    _detail = Detail()
    _colours: dict[str, str]

    async def draw(self) -> None:
        raise NotImplementedError

    def update(self) -> None:
        wanted = self.argument("id")
        before, self._job = self._job, self._find(wanted)
        if before and self._job and (before.id, before.status) != (self._job.id, self._job.status):
            self.study_soon()
        self.show("heading", job=self._job, wanted=wanted)

    async def study(self) -> None:
        if (job := self._job) is None or (job.status != "running" and job == self._studied):
            return
        job = job.model_copy()
        try:
            self._detail = detail = await self.site.jobs.detail(self.viewer, job.id)
        except UnknownJobError:
            return
        self._studied = job
        kinds = await self._digest(lambda: _kinds(detail))
        self._colours = {name: self.site.colours.of(name, kind) for name, kind in kinds.items()}
        await self.draw()

    @property
    def _has_ended(self) -> bool:
        return self._studied is not None and self._studied.status in ENDED

    def _find(self, job_id: str | None) -> JobInfo | None:
        jobs, viewer = self.site.jobs, self.viewer
        if job_id is None:
            return next(iter(jobs.page(viewer, "running", 1) or jobs.page(viewer, None, 1)), None)
        try:
            return jobs.info(viewer, job_id)
        except UnknownJobError:
            return None

    async def _digest(self, work: Callable[[], Result]) -> Result:
        is_large = len(self._detail.tasks) + len(self._detail.events) > _LARGE
        return await asyncio.to_thread(work) if is_large else work()

    async def _draw_graph(self, plot: GraphPlot) -> None:
        tasks = self._detail.tasks
        graph = await self._digest(lambda: graph_of(tasks, self._has_ended))
        plot.draw(graph, self._colours)
        self.show(
            "graph",
            tasks=len(tasks),
            layout=graph.layout,
            colours=self._colours,
            has_ended=self._has_ended,
        )

    async def _draw_timeline(self, plot: TimelinePlot) -> None:
        bars = await self._digest(lambda: bars_of(self._detail.events, list(self._colours)))
        plot.draw(bars, self._colours)
        self.show("timeline", bars=bars, has_ended=self._has_ended)

    async def _draw_predictions(self, plot: PredictionsPlot) -> Timings:
        timings = await self._digest(lambda: timings_of(self._detail.tasks))
        plot.draw(
            [
                Point(f"{i}: {x.name}", x.predicted_s, x.actual_s or 0.0, self._colours[x.device])
                for i, x in timings.sample
            ]
        )
        self.show("predictions", timings=timings, has_ended=self._has_ended)
        return timings


class JobPage(_OneJob):
    path, title = "job", "Job Overview"

    def cards(self) -> Sequence[Card]:
        self._graph, self._timeline = GraphPlot(230), TimelinePlot(20)
        self._predictions = PredictionsPlot(230)
        return [
            Card("heading"),
            Card("graph", "Graph", self._graph.plot, 8),
            Card("predictions", "Predicted and actual time", self._predictions.plot, 4),
            Card("timeline", "Copies and compute", self._timeline.plot),
            Card("steps", "Plan"),
        ]

    async def draw(self) -> None:
        await self._draw_graph(self._graph)
        await self._draw_predictions(self._predictions)
        await self._draw_timeline(self._timeline)
        steps = self._detail.steps
        slowest = heapq.nlargest(_SHOWN_STEPS, steps, key=lambda step: step.predicted_s)
        slowest.sort(key=lambda step: (step.task, step.step))
        self.show("steps", detail=self._detail, steps=slowest, has_ended=self._has_ended)


class TimelinePage(_OneJob):
    path, title = "timeline", "Job Timeline"

    def cards(self) -> Sequence[Card]:
        self._timeline = TimelinePlot(36)
        return [
            Card("heading"),
            Card("timeline", "Copies and compute", self._timeline.plot),
            Card("lanes", "Busy time"),
        ]

    async def draw(self) -> None:
        await self._draw_timeline(self._timeline)
        events = self._detail.events
        totals, end_s = await self._digest(
            lambda: (totals_of(events), max((x.end_s for x in events), default=0.0))
        )
        self.show("lanes", totals=totals, end_s=end_s, colours=self._colours)


class PredictionsPage(_OneJob):
    path, title = "predictions", "Job Predictions"

    def cards(self) -> Sequence[Card]:
        self._tasks, self._jobs = PredictionsPlot(340), PredictionsPlot(340)
        return [
            Card("heading"),
            Card("predictions", "This job's tasks", self._tasks.plot, 6),
            Card("recent", "Recent jobs", self._jobs.plot, 6),
            Card("tallies", "This job by device"),
        ]

    def update(self) -> None:
        super().update()
        points = [
            Point(job.name or job.id, job.predicted_s, job.actual_s, GREY)
            for job in self.site.jobs.page(self.viewer, "finished", _RECENT_JOBS)
            if job.predicted_s and job.actual_s
        ]
        self._jobs.draw(points)
        self.show("recent", count=len(points))

    async def draw(self) -> None:
        timings = await self._draw_predictions(self._tasks)
        self.show("tallies", tallies=timings.by_device, colours=self._colours)


class RoutesPage(_OneJob):
    path, title = "routes", "Job Routes"

    def cards(self) -> Sequence[Card]:
        self._graph = GraphPlot(280, on_choice=self._show_routes)
        self._colours = {}
        return [
            Card("heading"),
            Card("graph", "Graph", self._graph.plot),
            Card("routes", "Why each task goes where it does"),
        ]

    async def draw(self) -> None:
        await self._draw_graph(self._graph)
        self._show_routes()

    def _show_routes(self) -> None:
        tasks = self._detail.tasks
        chosen = [number for number in self._graph.chosen() if number < len(tasks)]
        numbers = chosen or range(len(tasks))
        self.show(
            "routes",
            rows=[
                (i, tasks[i], state_of(tasks[i], self._has_ended)) for i in numbers[:_SHOWN_TASKS]
            ],
            count=len(numbers),
            is_chosen=bool(chosen),
            colours=self._colours,
        )


def _kinds(detail: Detail) -> dict[str, str]:
    """Of the job's devices, in natural order. One that lost its tasks is only in events."""
    kinds = {name: "gpu" if "gpu" in name else "cpu" for name in {x.device for x in detail.events}}
    kinds |= {task.device: task.kind for task in detail.tasks}
    names = sorted(kinds, key=lambda name: re.sub(r"\d+", lambda x: x[0].zfill(12), name))
    return {name: kinds[name] for name in names}
