"""Waits for a job on behalf of a call that blocks."""

from collections.abc import Callable
from typing import Any

_NEWS_EVERY_S = 0.1


def result_of(job: Any, progress: Callable[[float], object] | None = None) -> Any:
    """The job is cancelled if the caller is interrupted, or if `progress` raises."""
    try:
        while progress and not job.wait(_NEWS_EVERY_S):
            progress(job.progress)
        return job.result()
    finally:
        job.cancel()  # an ended job stays as it is
