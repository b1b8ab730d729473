"""The thread that tells a connection's jobs of finished tasks, and of workers that come or go."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from distributed import Client

from hybridsched.errors import ClusterError
from hybridsched.runtime.roster import Member

_TICK_S = 0.25
_WOKEN_JOBS = 32  # the oldest may take a slot as it comes free; the others at the next tick


class Running(Protocol):
    @property
    def in_flight(self) -> int: ...

    def advance(self) -> None: ...

    def meet(self, everyone: Sequence[Member]) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Conductor:
    """It runs only while there are jobs. An error in a job's turn ends that job alone."""

    def __init__(self, client: Client, members: Callable[[], list[Member]]) -> None:
        self._client, self._members = client, members
        self.lock = threading.RLock()
        self._jobs: dict[Running, None] = {}
        self._news: queue.SimpleQueue[tuple[Running, Callable[[], None]]] = queue.SimpleQueue()
        self._addresses: set[str] | None = None
        self._thread: threading.Thread | None = None

    def add(self, job: Running) -> None:
        with self.lock:
            self._jobs[job], self._addresses = None, None
            self._turn(job, job.advance)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="hybridsched-jobs", daemon=True
                )
                self._thread.start()

    def remove(self, job: Running) -> None:
        self._jobs.pop(job, None)

    def post(self, job: Running, action: Callable[[], None]) -> None:
        if job in self._jobs:
            self._news.put((job, action))

    def call_roll(self) -> None:
        try:
            if (addresses := set(self._client.nthreads())) == self._addresses:
                return
            everyone, self._addresses = self._members(), addresses
        except Exception as error:  # Dask has many ways to say that its scheduler is gone
            for job in list(self._jobs):
                job.fail(ClusterError(f"the job failed: the scheduler does not answer: {error}"))
            return
        if {member.address for member in everyone} != addresses:
            self._addresses = None  # one is still starting
        for job in list(self._jobs):
            self._turn(job, lambda job=job: job.meet(everyone))  # type: ignore[misc]

    def _run(self) -> None:
        due_s = time.monotonic() + _TICK_S
        while True:
            self._pass_on(max(due_s - time.monotonic(), 0.0))
            with self.lock:
                if not self._jobs:
                    self._thread, self._news = None, queue.SimpleQueue()
                    return
                if time.monotonic() >= due_s:
                    self.call_roll()
                    self._advance(list(self._jobs))
                    due_s = time.monotonic() + _TICK_S

    def _pass_on(self, timeout_s: float) -> None:
        news = []
        with contextlib.suppress(queue.Empty):
            news.append(self._news.get(timeout=timeout_s))
            while True:
                news.append(self._news.get_nowait())
        with self.lock:
            for job, action in news:
                self._turn(job, action)
            if news:
                self._advance([*itertools.islice(self._jobs, _WOKEN_JOBS), *(x for x, _ in news)])

    def _advance(self, jobs: Sequence[Running]) -> None:
        """Jobs share the workers' slots. One that has fewer gets a free one first."""
        for job in sorted(dict.fromkeys(jobs), key=lambda job: job.in_flight):
            self._turn(job, job.advance)

    def _turn(self, job: Running, action: Callable[[], None]) -> None:
        if job in self._jobs:
            try:
                action()
            except BaseException as error:  # Dask's cancellation is no Exception in every release
                job.fail(error)
                if isinstance(error, KeyboardInterrupt):
                    raise
