"""The thread that tells a connection's jobs of finished tasks, and of workers that come or go."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from distributed import Client

from hybridsched.errors import ClusterError
from hybridsched.runtime.roster import Member
from hybridsched.scheduling.shares import Shares

_TICK_S = 0.25
_WOKEN_JOBS = 32  # the oldest of a rank may take a slot as it comes free; the others at a tick


class Running(Protocol):
    @property
    def rank(self) -> tuple[str, int]:
        """Its owner, and its priority among the owner's jobs."""

    @property
    def in_flight(self) -> int: ...

    @property
    def is_suspect(self) -> bool:
        """Whether one of its tasks may be what kills workers."""

    def excuse(self) -> None:
        """Its next loss of a worker may be another job's doing."""

    def advance(self) -> None: ...

    def meet(self, everyone: Sequence[Member]) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Conductor:
    """It runs only while there are jobs. An error in a job's turn ends that job alone.

    Suspects get the cluster to themselves, one at a time, so that no other job takes their blame.
    """

    def __init__(self, client: Client, members: Callable[[], list[Member]]) -> None:
        self._client, self._members = client, members
        self.lock = threading.RLock()
        self.shares = Shares()
        self._ranks: dict[tuple[str, int], dict[Running, None]] = {}
        self._suspects: dict[Running, None] = {}
        self._news: queue.SimpleQueue[tuple[Running, Callable[[], None]]] = queue.SimpleQueue()
        self._addresses: set[str] | None = None
        self._thread: threading.Thread | None = None

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, job: Running) -> None:
        with self.lock:
            self._ranks.setdefault(job.rank, {})[job], self._addresses = None, None
            self._advance([job])
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="hybridsched-jobs", daemon=True
                )
                self._thread.start()

    def remove(self, job: Running) -> None:
        if job in self._suspects and job.in_flight:  # what it leaves behind may yet kill a worker
            for other in self._suspects.keys() - {job}:
                other.excuse()
        self._suspects.pop(job, None)
        (jobs := self._ranks.get(job.rank, {})).pop(job, None)
        if not jobs:
            self._ranks.pop(job.rank, None)

    def post(self, job: Running, action: Callable[[], None]) -> None:
        if self._has(job):
            self._news.put((job, action))

    def call_roll(self) -> None:
        try:
            if (addresses := set(self._client.nthreads())) == self._addresses:
                return
            everyone, self._addresses = self._members(), addresses
        except Exception as error:  # Dask has many ways to say that its scheduler is gone
            for job in list(self._oldest()):
                job.fail(ClusterError(f"the job failed: the scheduler does not answer: {error}"))
            return
        if {member.address for member in everyone} != addresses:
            self._addresses = None  # one is still starting
        for job in list(self._oldest()):
            self._turn(job, lambda job=job: job.meet(everyone))  # type: ignore[misc]

    def _has(self, job: Running) -> bool:
        return job in self._ranks.get(job.rank, ())

    def _oldest(self, most: int | None = None) -> Iterator[Running]:
        return (job for jobs in self._ranks.values() for job in itertools.islice(jobs, most))

    def _run(self) -> None:
        due_s = time.monotonic() + _TICK_S
        while True:
            self._pass_on(max(due_s - time.monotonic(), 0.0))
            with self.lock:
                if not self._ranks:
                    self._thread, self._news = None, queue.SimpleQueue()
                    return
                if time.monotonic() >= due_s:
                    self.call_roll()
                    self._advance(self._oldest())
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
                self._advance([*self._oldest(_WOKEN_JOBS), *(x for x, _ in news)])

    def _advance(self, jobs: Iterable[Running]) -> None:
        """A free slot goes to the owner who has had least, then by priority, then to the job."""
        if suspect := next(iter(self._suspects), None):
            is_alone = not any(job.in_flight for job in self._oldest() if job is not suspect)
            jobs = [suspect] * is_alone
        now_s = time.monotonic()

        def order(job: Running) -> tuple[float, int, int]:
            owner, priority = job.rank
            return self.shares.used_s(owner, now_s), -priority, job.in_flight

        for job in sorted(dict.fromkeys(jobs), key=order):
            self._turn(job, job.advance)

    def _turn(self, job: Running, action: Callable[[], None]) -> None:
        if not self._has(job):
            return
        try:
            action()
        except BaseException as error:  # Dask's cancellation is no Exception in every release
            job.fail(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        if job.is_suspect and self._has(job):
            self._suspects[job] = None
        else:
            self._suspects.pop(job, None)
