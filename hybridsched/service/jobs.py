"""The jobs that the service has accepted, from the queue to their end."""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from hybridsched.errors import ClusterError, MemoryLimitError, UnknownJobError
from hybridsched.scheduling.admission import Admission
from hybridsched.service.entries import Entry
from hybridsched.service.outcomes import Outcome, keep
from hybridsched.service.problems import QueueFullError, StorageError, problem_of
from hybridsched.service.records import ENDED, Detail, JobInfo, Status, Viewer
from hybridsched.service.runs import Plant, Run
from hybridsched.service.shortcut import with_time
from hybridsched.service.state import DETAIL

_MOST_STRIKES = 10
_SWEPT_AT_ONCE = 500

_log = logging.getLogger("hybridsched.service")


class Jobs:
    """For one event loop. A job counts as finished only once its results are on the disk."""

    def __init__(self, plant: Plant) -> None:
        self._plant, self._state = plant, plant.state
        self._admission = Admission(plant.settings.memory)
        self._open: dict[str, Entry] = {}
        self._unrecorded: dict[str, JobInfo] = {}
        """Those whose end the disk has refused so far."""
        self._open_counts, self._ended_counts = Counter[str](), plant.state.ended_counts()
        self._tasks: set[asyncio.Task[None]] = set()
        self._forgetting, self._is_closing = asyncio.Lock(), False
        self.listeners: list[Callable[[JobInfo], None]] = []
        """Told of each job that ends."""
        for info, request, strikes in plant.state.unended():
            entry = Entry(info.model_copy(update={"status": "queued"}), request, strikes)
            try:
                if strikes >= _MOST_STRIKES:
                    raise ClusterError(f"the service died {strikes} times while this job ran")
                entry.project(plant)
            except (ClusterError, MemoryLimitError) as error:
                self._hold(entry)
                self._spawn(self._end_queued(entry, "failed", error))
            else:
                self.enqueue(entry)

    @property
    def admitted_bytes(self) -> int:
        return self._admission.admitted_bytes

    @property
    def budget_bytes(self) -> int:
        return self._admission.budget_bytes

    def free_disk_bytes(self) -> int:
        return self._state.free_bytes()

    def counts(self) -> dict[Status, int]:
        running = sum(entry.run is not None for entry in self._open.values())
        return {"queued": len(self._open) - running, "running": running, **self._ended_counts}

    def info(self, viewer: Viewer, job: str) -> JobInfo:
        """Another user's job is as unknown as one that never was."""
        info = self._in_memory(job) or (self._state.info(job) if job.isascii() else None)
        if info is None or not (viewer.is_admin or info.user == viewer.name):
            raise UnknownJobError(f"there is no job {job!r:.80}")
        return info

    def page(
        self, viewer: Viewer, status: Status | None, limit: int, before: str | None = None
    ) -> list[JobInfo]:
        """The newest first."""
        user = None if viewer.is_admin else viewer.name
        held = (*(entry.info for entry in self._open.values()), *self._unrecorded.values())
        ids = [
            each.id
            for each in held
            if user in (None, each.user)
            and status in (None, each.status)
            and (before is None or each.id < before)
        ]
        is_stored = status is None or status in ENDED
        found = (
            {x.id: x for x in self._state.ended(user, status, limit, before)} if is_stored else {}
        )
        found |= {job: self.info(viewer, job) for job in heapq.nlargest(limit, ids)}
        return [found[job] for job in heapq.nlargest(limit, found)]

    async def wait(self, viewer: Viewer, job: str, seconds: float) -> JobInfo:
        info = self.info(viewer, job)
        if not (seconds and (entry := self._open.get(job))):
            return info
        await asyncio.wait([entry.ended], timeout=seconds)
        return self.info(viewer, job)

    async def detail(self, viewer: Viewer, job: str) -> Detail:
        info = self.info(viewer, job)
        if entry := self._open.get(job):
            return await entry.run.detail() if entry.run else Detail()
        if isinstance(item := self._state.item(job, DETAIL), Path):
            try:
                item = await asyncio.to_thread(item.read_bytes)
            except FileNotFoundError:  # it ended before it was planned
                return Detail()
        return with_time(Detail.model_validate_json(item), info.actual_s)

    async def cancel(self, viewer: Viewer, job: str) -> JobInfo:
        """A job that has ended stays as it is."""
        info = self.info(viewer, job)
        if (entry := self._open.get(job)) is None:
            return info
        if not entry.dismissed.done():
            entry.dismissed.set_result(None)
            if entry.run is None:
                self._admission.remove(entry.claim)
                self._spawn(self._end_queued(entry, "cancelled"))
        return await asyncio.shield(entry.ended)

    async def delete(self, viewer: Viewer, job: str) -> None:
        await self._forget([await self.cancel(viewer, job)])

    def check_place(self, user: str) -> None:
        if self._open_counts[user] >= (most := self._plant.settings.max_queued):
            raise QueueFullError(f"you have {most:,} jobs that have not ended (max-queued)")

    def enqueue(self, entry: Entry) -> None:
        """It is on the disk."""
        self._hold(entry)
        self._admission.add(entry.claim)
        self.admit()

    def announce(self, info: JobInfo) -> None:
        """Of a job that has ended."""
        self._ended_counts[info.status] += 1
        why = f": {info.problem.message!r}" if info.problem else ""
        _log.info("job %s %r of %r %s%s", info.id, info.name, info.user, info.status, why)
        for listener in self.listeners:
            listener(info)

    def admit(self) -> None:
        """Not while our own workers start, or jobs would be planned for the first of them."""
        if self._is_closing or not self._plant.has_own_workers.is_set():
            return
        host, now_s = self._plant.host, time.monotonic()
        kinds = [member.device.kind for member in host.members]
        for claim in self._admission.admit(kinds, lambda user: host.shares.used_s(user, now_s)):
            entry = self._open[claim.id]
            self._spawn(self._supervise(entry, entry.begin(self._plant)))

    async def tend(self) -> None:
        """Note progress, record what the disk has refused, and drop what is past its retention."""
        with contextlib.suppress(StorageError):
            running = (x for x in self._open.values() if x.run and x.has_come_further())
            await asyncio.gather(*[self._state.note(self._view(x), x.strikes) for x in running])
            for info in list(self._unrecorded.values()):
                await self._state.end(info, {})
                self._unrecorded.pop(info.id, None)
                await self._tidy(info.id)
            oldest = time.time() - self._plant.settings.retention
            while expired := self._state.ended_before(oldest, _SWEPT_AT_ONCE):
                await self._forget(expired)
            self._state.take_ballast()

    async def close(self) -> None:
        """Stop the running jobs so that they go on after a restart."""
        self._is_closing = True
        for entry in self._open.values():
            if entry.run and not entry.dismissed.done():
                entry.is_kept = True
                entry.dismissed.set_result(None)
        await asyncio.gather(*self._tasks)

    async def _supervise(self, entry: Entry, run: Run) -> None:
        work = asyncio.create_task(self._work(entry, run))
        try:
            await asyncio.wait([work, entry.dismissed], return_when=asyncio.FIRST_COMPLETED)
            if work.done() and work.exception() is None:
                await self._end(entry, "finished", work.result())
            elif work.done():
                await self._end(entry, "failed", await self._remains(entry), work.exception())
            elif work.cancel() and not entry.is_kept:
                await self._end(entry, "cancelled", await self._remains(entry))
            await asyncio.gather(work, return_exceptions=True)
            last = self._view(entry)  # a stopped run has no progress
            await run.stop()
            if not entry.ended.done():
                with contextlib.suppress(StorageError):
                    await self._state.note(last, 0)
        finally:
            self._admission.remove(entry.claim)
            self.admit()
        await self._tidy(entry.info.id)

    async def _work(self, entry: Entry, run: Run) -> Outcome:
        noted = self._state.note(entry.info, entry.strikes)
        noted.add_done_callback(asyncio.Future.exception)  # a job may fit where a note does not
        if not entry.claim.is_brief:  # if it kills the server, that must be on record
            await asyncio.wait([noted])
        unused_bytes = await run.start()
        self._admission.shrink(entry.claim, entry.claim.nbytes - unused_bytes)
        self.admit()
        return await run.finish()

    async def _remains(self, entry: Entry) -> Outcome:
        """How far a job had come that has no result."""
        assert entry.run is not None
        try:
            folder = self._state.job_folder(entry.info.id)
            return await asyncio.to_thread(keep, (), await entry.run.detail(), folder)
        except Exception as error:  # the job must end, whatever is wrong with its detail
            _log.info("the detail of job %s is lost: %r", entry.info.id, error)
            return Outcome()

    async def _end_queued(
        self, entry: Entry, status: Status, error: Exception | None = None
    ) -> None:
        await self._end(entry, status, Outcome(), error)
        self.admit()
        await self._tidy(entry.info.id)

    async def _end(
        self, entry: Entry, status: Status, outcome: Outcome, error: BaseException | None = None
    ) -> None:
        folder = str(self._state.folder)
        info = entry.final(status, outcome.results, problem_of(error, folder) if error else None)
        try:
            await self._state.end(info, outcome.items)
        except StorageError as refusal:
            if status == "finished":
                info = entry.final("failed", [], problem_of(refusal, folder))
            self._unrecorded[info.id] = info
        del self._open[info.id]
        self._open_counts -= Counter([info.user])
        entry.ended.set_result(info)
        self.announce(info)

    async def _forget(self, infos: list[JobInfo]) -> None:
        async with self._forgetting:  # so that a job that two delete counts once
            ids = [info.id for info in infos if self._state.info(info.id)]
            try:
                await self._state.delete(ids)
            except StorageError:  # on a full disk, the files must go first
                for job in ids:
                    await asyncio.to_thread(self._state.tidy, job, None)
                await self._state.delete(ids)
        for info in infos:
            self._unrecorded.pop(info.id, None)
            self._ended_counts[info.status] -= info.id in ids
        for job in ids:
            await self._tidy(job)

    async def _tidy(self, job: str) -> None:
        if self._state.job_folder(job).exists():
            await asyncio.to_thread(self._state.tidy, job, self._state.info(job))

    def _hold(self, entry: Entry) -> None:
        self._open[entry.info.id] = entry
        self._open_counts[entry.info.user] += 1

    def _in_memory(self, job: str) -> JobInfo | None:
        entry = self._open.get(job)
        return self._view(entry) if entry else self._unrecorded.get(job)

    def _view(self, entry: Entry) -> JobInfo:
        is_waiting = entry.run is None and not entry.dismissed.done()
        return entry.view(self._admission.reason(entry.claim) if is_waiting else None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
