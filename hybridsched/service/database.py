"""SQLite with a schema version, and commits that many writers share."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.units import MIB
from hybridsched.service.problems import StorageError

Statement = tuple[str, Sequence[Any]]

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    user TEXT NOT NULL,
    key TEXT,
    digest TEXT,
    status TEXT NOT NULL,
    ended_at REAL,
    strikes INTEGER NOT NULL DEFAULT 0,
    info TEXT NOT NULL,
    request TEXT
);
CREATE INDEX jobs_by_user ON jobs (user, id);
CREATE INDEX jobs_by_status ON jobs (status, id);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE UNIQUE INDEX jobs_by_key ON jobs (user, key) WHERE key IS NOT NULL;
CREATE TABLE items (
    job TEXT NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (job, name)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_BALLAST_BYTES = MIB


class Database:
    """For one event loop. Only the commit, which waits for the disk, runs on another thread.

    A ballast file is given up when the disk is full, so that the failure can still be recorded.
    """

    def __init__(self, path: Path) -> None:
        self._ballast = path.with_name("ballast")
        try:
            self._writer = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._prepare(path)
            self._reader = sqlite3.connect(path, isolation_level=None)
        except sqlite3.Error as error:
            raise InputError(f"{path} cannot be opened: {error}") from None
        for connection in (self._writer, self._reader):
            connection.execute("PRAGMA cache_size = -512")
        self._thread = ThreadPoolExecutor(1, "hybridsched-commits")
        self._waiting: list[tuple[Sequence[Statement], asyncio.Future[None]]] = []
        self._flushing: asyncio.Task[None] | None = None
        self.problem: str | None = None
        """Why the last commit failed, if it did."""
        self.take_ballast()

    def read(self, query: str, *values: Any) -> list[Any]:
        return self._reader.execute(query, values).fetchall()

    def write(self, *statements: Statement) -> "asyncio.Future[None]":
        """All or none, in the order of the calls. The future is done once they are on the disk."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((statements, done))
        self._flushing = self._flushing or asyncio.create_task(self._flush())
        return done

    def take_ballast(self) -> None:
        if not self._ballast.exists():
            try:
                self._ballast.write_bytes(os.urandom(_BALLAST_BYTES))
            except OSError:
                self._drop_ballast()

    async def close(self) -> None:
        if self._flushing:
            await self._flushing
        self._reader.close()
        self._writer.close()
        self._thread.shutdown()

    def _prepare(self, path: Path) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise InputError(
                f"{path} has schema version {version} but we read up to {SCHEMA_VERSION}; "
                "upgrade hybridsched"
            )
        if not version and self._writer.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise InputError(f"{path} is another program's database")
        self._writer.execute("PRAGMA journal_mode = WAL")
        self._writer.execute("PRAGMA synchronous = FULL")
        self._writer.execute(f"PRAGMA journal_size_limit = {16 * MIB}")
        if not version:
            self._writer.executescript(_SCHEMA)

    async def _flush(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, []
                statements = [each for some, _ in batch for each in some]
                if problem := await self._commit(statements):
                    self._drop_ballast()
                    problem = await self._commit(statements)
                self.problem = problem
                for done in (done for _, done in batch if not done.done()):
                    if problem:
                        done.set_exception(StorageError(f"the state cannot be written: {problem}"))
                    else:
                        done.set_result(None)
        finally:
            self._flushing = None

    async def _commit(self, statements: Sequence[Statement]) -> str | None:
        try:
            self._writer.execute("BEGIN")
            for statement in statements:
                self._writer.execute(*statement)
            await asyncio.wrap_future(self._thread.submit(self._writer.commit))
        except sqlite3.Error as error:
            with contextlib.suppress(sqlite3.Error):
                self._writer.rollback()
                self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)")  # lets the log start over
            return str(error)
        return None

    def _drop_ballast(self) -> None:
        with contextlib.suppress(OSError):
            self._ballast.unlink()
