"""Receives the body of a submission: a small one into memory, and any other onto the disk."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from hybridsched.errors import InputError, LimitError
from hybridsched.formats.incoming import kind_of
from hybridsched.model.units import MIB, format_bytes
from hybridsched.service.requests import Kind
from hybridsched.service.state import UPLOAD, State, storing, sync

_HELD_BYTES = MIB
_SNIFFED_BYTES = 4096


class Received(NamedTuple):
    upload: bytes | Path
    kind: Kind
    digest: str


def _check_size(nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise LimitError(
            f"the upload has at least {nbytes:,} bytes but may have {limit:,} "
            f"({format_bytes(limit)}, max-upload)"
        )


async def receive(
    chunks: AsyncIterator[bytes], nbytes: int | None, state: State, job: str, limit: int
) -> Received:
    """`nbytes` is the stated length. After an error, the job's folder is the caller's to remove."""
    _check_size(nbytes or 0, limit)
    state.check_room(nbytes or 0)
    held, total, digest, spool = bytearray(), 0, hashlib.sha256(), None
    try:
        async for chunk in chunks:
            _check_size(total := total + len(chunk), limit)
            held += chunk
            if len(held) > _HELD_BYTES:
                spool = spool or _Spool(state, job, kind_of(bytes(held[:_SNIFFED_BYTES])), digest)
                await spool.write(held)
                held = bytearray()
        if spool:
            return await spool.finish(held)
    finally:
        if spool:
            await spool.close()
    if not held:
        raise InputError("the body is empty; send a network file or a graph as it is")
    digest.update(held)
    return Received(bytes(held), kind_of(bytes(held[:_SNIFFED_BYTES])), digest.hexdigest())


class _Spool:
    """One piece is written while the next arrives."""

    def __init__(self, state: State, job: str, kind: Kind, digest: Any) -> None:
        self._state, self._kind, self._digest = state, kind, digest
        self._path = state.job_folder(job) / UPLOAD
        self._writing: asyncio.Future[None] | None = None
        with storing("the upload"):
            self._path.parent.mkdir(exist_ok=True)
            self._file: IO[bytes] = self._path.open("xb", buffering=0)

    async def write(self, piece: bytearray) -> None:
        if self._writing:
            await asyncio.shield(self._writing)
        self._writing = asyncio.get_running_loop().run_in_executor(None, self._write, piece)

    async def finish(self, last: bytearray) -> Received:
        await self.write(last)
        assert self._writing is not None
        await asyncio.shield(self._writing)
        with storing("the upload"):
            await asyncio.to_thread(sync, self._path, self._path.parent, self._path.parent.parent)
        return Received(self._path, self._kind, self._digest.hexdigest())

    async def close(self) -> None:
        if self._writing:
            await asyncio.gather(self._writing, return_exceptions=True)
        self._file.close()

    def _write(self, piece: bytearray) -> None:
        self._state.check_room(len(piece))
        self._digest.update(piece)
        left = memoryview(piece)
        with storing("the upload"):
            while left:
                left = left[self._file.write(left) :]
