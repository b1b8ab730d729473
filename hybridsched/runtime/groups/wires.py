"""Dask's connections, kept open for a group's letters."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable, Coroutine
from typing import Any

from distributed.comm.core import Comm, connect
from distributed.protocol.serialize import to_serialize

from hybridsched.backends.host_memory import Array
from hybridsched.runtime.groups.post import Post

HANDLER = "hybridsched_group"


class Wire:
    """Letters leave in order, from the event loop. Any thread may write to it or cut it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_break: Callable[[], None]) -> None:
        self._loop, self._on_break = loop, on_break
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        self._comm: Comm | None = None
        self._is_cut = False

    def write(self, letter: Any, memory: Array | None) -> None:
        message = pickle.dumps(letter), None if memory is None else to_serialize(memory)
        self._soon(self._queue.put_nowait, message)

    def cut(self) -> None:
        self._soon(self._cut)

    def start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """On the event loop, until it is cut. If the work ends sooner, the wire has broken."""

        async def guarded() -> None:
            with contextlib.suppress(Exception):  # connections fail in many ways
                await work()
            self._on_break()

        def begin() -> None:
            if not self._is_cut:
                self._tasks.append(self._loop.create_task(guarded()))

        self._soon(begin)

    async def dial(self, address: str, security: dict[str, Any], *line: Any) -> Comm:
        self._comm = await connect(address, **security)
        await self._comm.write({"op": HANDLER, "line": line, "reply": False})
        return self._comm

    async def send_on(self, comm: Comm) -> None:
        while True:
            await comm.write(await self._queue.get())

    def _cut(self) -> None:
        self._is_cut = True
        while self._tasks:
            self._tasks.pop().cancel()
        if self._comm is not None:
            self._comm.abort()

    def _soon(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its connections too
            self._loop.call_soon_threadsafe(function, *arguments)


async def listen(comm: Comm, post: Post) -> None:
    """Until the connection ends, which raises."""
    while True:
        text, memory = await comm.read()
        head, body = pickle.loads(text)
        post.deliver((head, body if memory is None else memory))
        del memory
