"""Accepts or refuses a submission. What it accepts is on the disk before the client hears so."""

import asyncio
import contextlib
import hashlib
import random
import time
from collections.abc import AsyncIterator

from hybridsched.errors import DeviceError
from hybridsched.formats.incoming import read_light
from hybridsched.service import helper
from hybridsched.service.entries import Entry
from hybridsched.service.jobs import Jobs
from hybridsched.service.problems import ConflictError
from hybridsched.service.records import JobInfo, Viewer
from hybridsched.service.requests import Choices, Request, Survey
from hybridsched.service.runs import Plant
from hybridsched.service.shortcut import Shortcut
from hybridsched.service.state import UPLOAD, Key
from hybridsched.service.uploads import Received, receive

_CLOCK_DIGITS = 13
_REJOIN_S = 60.0  # after a restart, for the workers of other hosts


class Intake:
    def __init__(self, plant: Plant, jobs: Jobs, shortcut: Shortcut) -> None:
        self._plant, self._jobs, self._shortcut = plant, jobs, shortcut
        self._limits = plant.settings.limits
        self._clock_us = int((plant.state.last_id() or "0")[:_CLOCK_DIGITS], 16)
        self._keys_in_use: dict[tuple[str, str], asyncio.Event] = {}
        self._rejoined_s = time.monotonic() + _REJOIN_S * bool(self._clock_us)

    async def submit(
        self,
        viewer: Viewer,
        choices: Choices,
        body: AsyncIterator[bytes],
        nbytes: int | None,
        key_text: str | None,
    ) -> tuple[JobInfo, bool]:
        """With whether the job is new. `nbytes` is the body's length, if that was stated."""
        state, most_bytes = self._plant.state, self._plant.settings.max_upload
        choices.check()
        info, is_kept = self._new(viewer, choices), False
        try:
            received = await receive(body, nbytes, state, info.id, most_bytes)
            key = None if key_text is None else Key(key_text, _digest(received, choices))
            async with self._turn(viewer.name, key):
                if key and (earlier := state.with_key(viewer.name, key.text)):
                    if earlier[1] != key.digest:
                        raise ConflictError(
                            f"the key {key.text!r:.80} belongs to job {earlier[0]}, "
                            "which had other contents or options"
                        )
                    return self._jobs.info(viewer, earlier[0]), False
                self._jobs.check_place(viewer.name)
                info, is_kept = await self._accept(info, choices, received, key), True
                return info, True
        except asyncio.CancelledError:  # by a stop; its record may yet be written
            is_kept = True  # the next start removes the files that have none
            raise
        finally:
            if not is_kept and state.job_folder(info.id).exists():
                await asyncio.to_thread(state.tidy, info.id, state.info(info.id))

    def _new(self, viewer: Viewer, choices: Choices) -> JobInfo:
        """Ids ascend even if the clock is set back."""
        now = time.time()
        self._clock_us = max(int(now * 1e6), self._clock_us + 1)
        return JobInfo(
            id=f"{self._clock_us:0{_CLOCK_DIGITS}x}{random.getrandbits(12):03x}",
            name=choices.name,
            user=viewer.name,
            priority=choices.priority,
            status="queued",
            submitted_at=now,
        )

    async def _accept(
        self, info: JobInfo, choices: Choices, received: Received, key: Key | None
    ) -> JobInfo:
        plant, (upload, kind, _) = self._plant, received
        arguments = read_light(upload, kind, self._limits) if isinstance(upload, bytes) else None
        known = await self._shortcut.study(arguments, choices.options) if arguments else None
        if arguments and known and plant.host.members and self._shortcut.takes(known):
            info.started_at, info.predicted_s, info.starts = time.time(), known.seconds, 1
            outcome, info.actual_s = await self._shortcut.run(known, arguments)
            info.status, info.progress, info.results = "finished", 1.0, outcome.results
            info.ended_at = time.time()
            await plant.state.add(info, None, key, outcome.items)
            self._jobs.announce(info)
            return info
        found = known.survey if known else await self._inspect(info.id, choices, received)
        plant.state.check_room(sum(found.result_bytes))
        await self._check_devices(found)
        entry = Entry(info, Request(kind=kind, choices=choices, survey=found))
        entry.project(plant)
        items = {UPLOAD: upload} if isinstance(upload, bytes) else {}
        await plant.state.add(info, entry.request, key, items)
        self._jobs.enqueue(entry)
        return self._jobs.info(Viewer(info.user, False), info.id)

    async def _inspect(self, job: str, choices: Choices, received: Received) -> Survey:
        plant, planning_s = self._plant, self._plant.settings.max_planning
        folder = plant.state.job_folder(job)
        source = helper.Source(received.upload, received.kind, self._limits, folder)
        return await plant.helpers.call(
            helper.inspect, source, choices.options, planning_s, limit_s=planning_s, is_quick=True
        )

    async def _check_devices(self, found: Survey) -> None:
        """A service without any worker, or one that has had that kind, may get it yet."""
        host = self._plant.host
        for kind in set(found.needs) - host.kinds_seen:
            await self._plant.has_own_workers.wait()
            if host.members and kind not in host.kinds_seen and time.monotonic() > self._rejoined_s:
                raise DeviceError(f"the service has no {kind.upper()} worker")

    @contextlib.asynccontextmanager
    async def _turn(self, user: str, key: Key | None) -> AsyncIterator[None]:
        """A repeat that overtakes its original waits for it."""
        if key is None:
            yield
            return
        while other := self._keys_in_use.get((user, key.text)):
            await other.wait()
        self._keys_in_use[user, key.text] = asyncio.Event()
        try:
            yield
        finally:
            self._keys_in_use.pop((user, key.text)).set()


def _digest(received: Received, choices: Choices) -> str:
    asked = choices.model_dump_json(exclude={"values"}, exclude_defaults=True)
    return hashlib.sha256(f"{received.digest}{asked}".encode()).hexdigest()[:32]
