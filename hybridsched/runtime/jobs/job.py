"""A submitted contraction, graph or function."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, Protocol

from distributed import Client, Future

from hybridsched.errors import ClusterError, HybridschedError, JobCancelledError
from hybridsched.runtime.jobs.driver import Record
from hybridsched.runtime.report import Report
from hybridsched.runtime.timeline import Timeline
from hybridsched.scheduling.router import Schedule

Status = Literal["queued", "running", "finished", "failed", "cancelled"]
Reporter = Callable[[Schedule | None, Mapping[int, float], float | None], Report]

_ASKING_S = 1.0


class Live(Protocol):
    """The part of a job that is on the cluster."""

    @property
    def has_started(self) -> bool: ...

    @property
    def share_done(self) -> float: ...

    def record(self) -> Record:
        """What has happened so far."""

    def stop(self, has_finished: bool) -> Record:
        """Let go of all that the job holds there."""


def has_started(client: Client, futures: "Sequence[Future[Any]]") -> bool:
    if not futures or any(each.done() for each in futures):
        return bool(futures)
    assert client.scheduler is not None
    try:
        keys = [each.key for each in futures]
        stacks = client.sync(client.scheduler.call_stack, keys=keys, callback_timeout=_ASKING_S)
    except (KeyError, OSError):  # a task is on its way still, or a worker is stalled or going
        return False
    return any(stacks.values())


class Job:
    """Made by `submit` or `call`. `await job` is `result` for an event loop."""

    def __init__(self, schedule: Schedule | None, started: float, reporter: Reporter) -> None:
        self._record, self._started, self._reporter = Record(schedule), started, reporter
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._status: Status = "queued"
        self._value: Any = None
        self._error: BaseException | None = None
        self._actual_s: float | None = None
        self._live: Live | None = None
        self._listeners: list[Callable[[], object]] = []

    @property
    def status(self) -> Status:
        """'queued', 'running', 'finished', 'failed' or 'cancelled'."""
        if self._status == "queued" and (live := self._live) and live.has_started:
            with self._lock:
                if self._status == "queued":
                    self._status = "running"
        return self._status

    @property
    def progress(self) -> float:
        """The share of the predicted work that is done: in whole tasks, or as a function says."""
        return live.share_done if (live := self._live) else float(self._status == "finished")

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended, in any way, within `timeout` seconds."""
        return self._ended.wait(timeout)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, or raise the job's error; `TimeoutError` after `timeout` seconds."""
        if not self.wait(timeout):
            raise TimeoutError(f"the job is still {self._status} after {timeout} s")
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Drop the tasks that wait; a running one stops after its piece, or at its next check."""
        self._end("cancelled", error=JobCancelledError("the job was cancelled"))

    def report(self) -> Report:
        """The routes with their reasons: as taken so far, and for the other tasks as forecast."""
        return self._report(self._so_far())

    def timeline(self) -> Timeline:
        """Each device's copies and compute, in the tasks that have finished."""
        return self._so_far().timeline

    def __repr__(self) -> str:
        report = self.report()
        what = f"{report.dtype}{list(report.shape)}" if report.operands else report.tasks[0].name
        return f"<Job {self._status}: {what}>"

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import job_page

        status, record = self.status, self._so_far()
        error = status == "failed" and f"{type(self._error).__name__}: {self._error}"
        return job_page(
            "Job", status, self.progress, [error], self._report(record), record.timeline
        )

    def __await__(self) -> Generator[Any, None, Any]:
        """The job goes on if whoever awaits it is cancelled."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(ended.set)

        self._when_ended(notify)
        yield from ended.wait().__await__()
        return self.result()

    def _so_far(self) -> Record:
        return live.record() if (live := self._live) else self._record

    def _report(self, record: Record) -> Report:
        return self._reporter(record.schedule, record.task_s, self._actual_s)

    def _when_ended(self, notify: Callable[[], object]) -> None:
        """It is called once, from any thread, and must not block."""
        with self._lock:
            if not self._ended.is_set():
                self._listeners.append(notify)
                return
        notify()

    def _follow(self, live: Live) -> None:
        self._live = live

    def _finish(self, deliver: Callable[[], Any]) -> None:
        try:
            value = deliver()
        except BaseException as error:
            self._fail(error)
        else:
            self._end("finished", value)

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, HybridschedError):
            cause, error = error, ClusterError(f"the job failed: {type(error).__name__}: {error}")
            error.__cause__ = cause
        self._end("failed", error=error)

    def _end(self, status: Status, value: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            if self._status not in ("queued", "running"):
                return
            self._status, self._value, self._error = status, value, error
            self._actual_s = time.perf_counter() - self._started if status == "finished" else None
            live, self._live = self._live, None
        try:
            if live is not None:
                self._record = live.stop(status == "finished")
        finally:
            with self._lock:
                self._ended.set()
                listeners, self._listeners = self._listeners, []
            for notify in listeners:
                notify()
