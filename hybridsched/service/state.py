"""The state folder: each job's record and small items in SQLite, and its large ones in files."""

import asyncio
import contextlib
import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hybridsched.errors import InputError
from hybridsched.model.units import KIB, MIB, format_bytes
from hybridsched.service.database import Database, Statement
from hybridsched.service.problems import StorageError
from hybridsched.service.records import JobInfo, Status
from hybridsched.service.requests import Request

UPLOAD, DETAIL = "upload", "detail.json"
ITEM_BYTES = 256 * KIB
"""A larger item is a file."""
_RESERVE_BYTES = 8 * MIB  # which uploads leave to the jobs that were accepted


class Key(NamedTuple):
    """An idempotency key, and a digest of the submission that used it."""

    text: str
    digest: str


def result_name(number: int) -> str:
    return f"result-{number}.npy"


@contextlib.contextmanager
def storing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{what} cannot be stored: {error.strerror or error}") from None


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class State:
    """A job's files reach the disk before the record that names them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch, self._jobs = folder, folder / "scratch", folder / "jobs"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path = folder / "jobs.sqlite"
            is_new = not path.exists()
            if is_new and any(x.exists() and any(x.iterdir()) for x in (self._jobs, self.scratch)):
                raise InputError(
                    f"{folder} has a folder 'jobs' or 'scratch' but no jobs.sqlite; "
                    "give the service a folder of its own"
                )
            path.touch(0o600)
            self.database = Database(path)
            shutil.rmtree(self.scratch, ignore_errors=True)
            for each in (self._jobs, self.scratch):
                each.mkdir(0o700, exist_ok=True)
        except BlockingIOError:
            raise InputError(f"another service is using the state in {folder}") from None
        except OSError as error:
            raise InputError(f"the state cannot be kept in {folder}: {error.strerror}") from None
        for job in os.listdir(self._jobs):
            self.tidy(job, self.info(job))

    def job_folder(self, job: str) -> Path:
        return self._jobs / job

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def check_room(self, nbytes: int) -> None:
        if nbytes + _RESERVE_BYTES > (free := self.free_bytes()):
            raise StorageError(
                f"the service's disk is too full: the job needs "
                f"{format_bytes(nbytes + _RESERVE_BYTES)} and {format_bytes(free)} is free"
            )

    def tidy(self, job: str, info: JobInfo | None) -> None:
        """Remove the files that a job with this record, or with none, has no use for."""
        folder = self.job_folder(job)
        if info is None:
            shutil.rmtree(folder, ignore_errors=True)
            return
        kept = {DETAIL, *map(result_name, range(len(info.results)))}
        with contextlib.suppress(OSError):
            for each in list(folder.iterdir()):
                if each.suffix == ".part" or (info.ended_at and each.name not in kept):
                    shutil.rmtree(each) if each.is_dir() else each.unlink()
            folder.rmdir()

    def info(self, job: str) -> JobInfo | None:
        rows = self.database.read("SELECT info FROM jobs WHERE id = ?", job)
        return JobInfo.model_validate_json(rows[0][0]) if rows else None

    def item(self, job: str, name: str) -> bytes | Path:
        rows = self.database.read("SELECT data FROM items WHERE job = ? AND name = ?", job, name)
        return rows[0][0] if rows else self.job_folder(job) / name

    def with_key(self, user: str, key: str) -> tuple[str, str] | None:
        """The job's id, and the digest of its submission."""
        query = "SELECT id, digest FROM jobs WHERE user = ? AND key = ?"
        return next(iter(self.database.read(query, user, key)), None)

    def ended(
        self, user: str | None, status: Status | None, limit: int, before: str | None
    ) -> list[JobInfo]:
        tests = {"user = ?": user, "status = ?": status, "id < ?": before}
        given = {test: value for test, value in tests.items() if value is not None}
        where = " AND ".join(["+ended_at IS NOT NULL", *given])  # the plus keeps its index unused
        query = f"SELECT info FROM jobs WHERE {where} ORDER BY id DESC LIMIT ?"
        rows = self.database.read(query, *given.values(), limit)
        return [JobInfo.model_validate_json(text) for (text,) in rows]

    def unended(self) -> Iterator[tuple[JobInfo, Request, int]]:
        """With each one's strikes, which `Entry` explains."""
        query = "SELECT info, request, strikes FROM jobs WHERE ended_at IS NULL"
        for info, request, strikes in self.database.read(query):
            yield JobInfo.model_validate_json(info), Request.model_validate_json(request), strikes

    def ended_counts(self) -> Counter[Status]:
        query = "SELECT status, count(*) FROM jobs WHERE ended_at IS NOT NULL GROUP BY status"
        return Counter(dict(self.database.read(query)))

    def ended_before(self, moment: float, limit: int) -> list[JobInfo]:
        rows = self.database.read("SELECT info FROM jobs WHERE ended_at < ? LIMIT ?", moment, limit)
        return [JobInfo.model_validate_json(text) for (text,) in rows]

    def last_id(self) -> str | None:
        last: str | None = self.database.read("SELECT max(id) FROM jobs")[0][0]
        return last

    def add(
        self, info: JobInfo, request: Request | None, key: Key | None, items: Mapping[str, bytes]
    ) -> "asyncio.Future[None]":
        """A job that has ended already needs no request."""
        row = info.id, info.user, *(key or (None, None)), info.status, info.ended_at
        texts = info.model_dump_json(), request and request.model_dump_json()
        insertion = "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)", (*row, *texts)
        return self.database.write(insertion, *_insertions(info.id, items))

    def note(self, info: JobInfo, strikes: int) -> "asyncio.Future[None]":
        change = (
            "UPDATE jobs SET status = ?, strikes = ?, info = ? WHERE id = ? AND ended_at IS NULL"
        )
        return self.database.write(
            (change, (info.status, strikes, info.model_dump_json(), info.id))
        )

    def end(self, info: JobInfo, items: Mapping[str, bytes]) -> "asyncio.Future[None]":
        change = "UPDATE jobs SET status = ?, ended_at = ?, info = ?, request = NULL WHERE id = ?"
        return self.database.write(
            ("DELETE FROM items WHERE job = ?", (info.id,)),
            (change, (info.status, info.ended_at, info.model_dump_json(), info.id)),
            *_insertions(info.id, items),
        )

    def delete(self, jobs: Sequence[str]) -> "asyncio.Future[None]":
        deletions = "DELETE FROM items WHERE job = ?", "DELETE FROM jobs WHERE id = ?"
        return self.database.write(*[(each, (job,)) for job in jobs for each in deletions])

    def take_ballast(self) -> None:
        if self.free_bytes() > _RESERVE_BYTES:
            self.database.take_ballast()

    async def close(self) -> None:
        await self.database.close()
        self._lock.close()


def _insertions(job: str, items: Mapping[str, bytes]) -> list[Statement]:
    return [("INSERT INTO items VALUES (?, ?, ?)", (job, *each)) for each in items.items()]
