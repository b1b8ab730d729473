"""The page of the viewer's jobs."""

from collections.abc import Sequence
from typing import get_args

from hybridsched.errors import InputError
from hybridsched.service.dashboard.page import Card, Page
from hybridsched.service.records import ENDED, Status

_ROWS = 25


class JobsPage(Page):
    path, title = "jobs", "Jobs"

    def cards(self) -> Sequence[Card]:
        return [Card("load"), Card("active", "Running and queued"), Card("ended", "Ended")]

    def update(self) -> None:
        jobs, viewer = self.site.jobs, self.viewer
        self.show(
            "load",
            counts=jobs.counts(),
            admitted=jobs.admitted_bytes,
            budget=jobs.budget_bytes,
            disk=jobs.free_disk_bytes(),
            workers=len(self.site.scheduler.running),
        )
        running, queued = (jobs.page(viewer, x, _ROWS + 1) for x in ("running", "queued"))
        self.show(
            "active",
            jobs=running[:_ROWS] + sorted(queued[:_ROWS], key=lambda job: (-job.priority, job.id)),
            most=_ROWS if max(len(running), len(queued)) > _ROWS else None,
        )
        self._show_ended()

    def _show_ended(self) -> None:
        choices = [status for status in get_args(Status) if status in ENDED]
        chosen, before = self.argument("status"), self.argument("before")
        status = next((each for each in choices if each == chosen), None)
        try:
            found = [
                job
                for each in ([status] if status else choices)
                for job in self.site.jobs.page(self.viewer, each, _ROWS + 1, before)
            ]
        except InputError:  # the job `before` is no longer kept
            found = []
        found.sort(key=lambda job: job.id, reverse=True)  # the order in which `before` counts
        self.show(
            "ended",
            jobs=found[:_ROWS],
            choices=choices,
            status=status,
            has_newer=before is not None,
            has_older=len(found) > _ROWS,
        )
