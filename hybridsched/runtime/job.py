"""A submitted contraction or function."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from distributed import Client, Future

from hybridsched.backends.host_memory import Array
from hybridsched.errors import ClusterError, HybridschedError, JobCancelledError
from hybridsched.model.units import MIB
from hybridsched.runtime.arrays import host_copy
from hybridsched.runtime.dispatch import Dispatched
from hybridsched.runtime.report import Report
from hybridsched.runtime.tasks import Outcome, Timing, host_value
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.router import Schedule

Status = Literal["queued", "running", "finished", "failed", "cancelled"]

# A result in shared memory keeps two file descriptors open, which only a large one is worth.
_UNCOPIED_BYTES = 32 * MIB


def _has_started(client: Client, futures: "list[Future[Any]]") -> bool:
    if any(each.done() for each in futures):
        return True
    try:
        executing = {key for stacks in client.call_stack().values() for key in stacks}
    except OSError:  # a worker or the scheduler is going; the futures will tell what came of it
        return False
    return any(each.key in executing for each in futures)


class Job:
    """Made by `submit` or `call`."""

    def __init__(
        self,
        schedule: Schedule | None,
        started: float,
        deliver: Callable[[Array], Any],
        reporter: Callable[[Schedule | None, Mapping[int, float], float | None], Report],
        is_function: bool = False,
    ) -> None:
        self._schedule, self._started = schedule, started
        self._deliver, self._reporter, self._is_function = deliver, reporter, is_function
        self._share = 0.0
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._status: Status = "queued"
        self._value: Any = None
        self._error: BaseException | None = None
        self._actual_s: float | None = None
        self._timings: dict[int, Timing] = {}
        self._live: tuple[Client, Ledger, Dispatched] | None = None

    @property
    def status(self) -> Status:
        """'queued', 'running', 'finished', 'failed' or 'cancelled'."""
        if self._status == "queued" and not self._is_function and (live := self._live):
            started = _has_started(live[0], live[2].task_futures)
            with self._lock:
                if started and self._status == "queued":
                    self._status = "running"
        return self._status

    @property
    def progress(self) -> float:
        """The share of the predicted work that is done: in whole tasks, or as a function says."""
        if not (self._schedule and (live := self._live)):
            return float(self._status == "finished")
        if self._is_function:
            return self._share
        seconds = [route.predicted_s for route in self._schedule.routes]
        finished = (each.status == "finished" for each in live[2].task_futures)
        return sum(s for s, done in zip(seconds, finished) if done) / sum(seconds)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended, in any way, within `timeout` seconds."""
        return self._ended.wait(timeout)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, or raise the job's error; `TimeoutError` after `timeout` seconds."""
        if not self.wait(timeout):
            raise TimeoutError(f"the job is still {self.status} after {timeout} s")
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Drop the tasks that wait; a running one stops after its piece, or at its next check."""
        self._end("cancelled", error=JobCancelledError("the job was cancelled"))

    def report(self) -> Report:
        """The routes with their reasons and, once the job has finished, their actual times."""
        task_s = {number: timing.seconds for number, timing in self._timings.items()}
        report = self._reporter(self._schedule, task_s, self._actual_s)
        records = list(report.tasks)
        for number, timing in self._timings.items():
            if (record := records[number]).device != timing.worker:
                rejected = {
                    **record.rejected,
                    record.device: "it left the cluster before the task ended",
                }
                rejected.pop(timing.worker, None)
                records[number] = replace(record, device=timing.worker, rejected=rejected)
        return replace(report, tasks=tuple(records))

    def __repr__(self) -> str:
        report = self.report()
        what = report.tasks[0].name if self._is_function else f"{report.dtype}{list(report.shape)}"
        return f"<Job {self._status}: {what}>"

    def _hear(self, share: float) -> None:
        """A function has started, or come further."""
        with self._lock:
            self._share = share
            if self._status == "queued":
                self._status = "running"

    def _follow(self, client: Client, ledger: Ledger, dispatched: Dispatched) -> None:
        assert self._schedule is not None and dispatched.last is not None
        self._live = client, ledger, dispatched
        for future, route in zip(dispatched.task_futures, self._schedule.routes):
            ledger.add(future.key, route.device.name, route.predicted_s)
            future.add_done_callback(lambda done: ledger.remove(done.key))
        dispatched.last.add_done_callback(self._collect)

    def _collect(self, future: "Future[Outcome]") -> None:
        if (live := self._live) is None:
            return
        try:
            outcome, lease = future.result(), live[2].result
            array = host_value(outcome.value) if lease is None else np.asarray(lease)
            if lease is not None and array.nbytes < _UNCOPIED_BYTES:
                array = host_copy(array)
            self._timings = dict(outcome.timings)
            self._end("finished", self._deliver(array))
        except HybridschedError as error:
            self._end("failed", error=error)
        except BaseException as error:  # Dask's cancellation is no Exception in every release
            failure = ClusterError(f"the job failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
            self._end("failed", error=failure)

    def _end(self, status: Status, value: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            if self._status not in ("queued", "running"):
                return
            self._status, self._value, self._error = status, value, error
            self._actual_s = time.perf_counter() - self._started if status == "finished" else None
            live, self._live = self._live, None
        try:
            if live is not None:
                self._release(*live)
        finally:
            self._ended.set()

    def _release(self, client: Client, ledger: Ledger, dispatched: Dispatched) -> None:
        assert self._schedule is not None
        for number, timing in self._timings.items():
            route = self._schedule.routes[number]
            # A function's prediction is its caller's, and says nothing about the worker.
            if route.device.name == timing.worker and not self._is_function:
                ledger.observe(timing.worker, route.demand.total_s, timing.seconds)
        futures = [*dispatched.task_futures, *dispatched.other_futures]
        for future in futures:
            ledger.remove(future.key)
        if self._status != "finished":
            for lease in dispatched.leases:
                lease.block.reusable = False  # a task may still be writing to it
            if client.status == "running":
                client.cancel(futures)
        for future in futures:
            future.release()
        dispatched.leases.clear()
        dispatched.result = None
