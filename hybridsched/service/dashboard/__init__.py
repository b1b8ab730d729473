"""Our pages in Dask's dashboard."""

from typing import TYPE_CHECKING

from distributed import Scheduler

if TYPE_CHECKING:
    from hybridsched.service.jobs import Jobs


def install(scheduler: Scheduler, jobs: "Jobs") -> None:
    """On the scheduler's loop, once it has started with a dashboard."""
