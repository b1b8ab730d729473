"""Answers a request to Dask's Tornado server with an ASGI application, streaming both ways."""

import asyncio
import contextlib
import logging
import urllib.parse
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Any, ClassVar

from starlette.types import ASGIApp, Message
from tornado import httputil

from hybridsched.model.units import MIB

_HELD_BYTES = MIB
_STALL_S = 120.0  # after which a client that neither sends nor reads counts as gone
_LINGER_S = 1.0

_log = logging.getLogger("hybridsched.service")


class Exchange(httputil.HTTPMessageDelegate):
    """The application finds `extra` in its scope. A lost client does not cancel it."""

    tasks: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(self, app: ASGIApp, request: httputil.HTTPServerRequest, **extra: Any) -> None:
        self._app, self._request, self._extra = app, request, extra
        self._connection: Any = request.connection
        self._chunks: list[bytes] = []
        self._held_bytes = 0
        self._news, self._wanted = asyncio.Event(), asyncio.Event()
        self._is_read = self._is_delivered = self._is_lost = self._is_answered = False
        self._start: Message | None = None

    def headers_received(self, *_: object) -> Awaitable[Any] | None:
        self._connection.set_max_body_size(2**62)  # the application has its own limit
        self._connection.set_close_callback(self.on_connection_close)
        self.tasks.add(task := asyncio.create_task(self._run()))
        task.add_done_callback(self.tasks.discard)
        return self._wanted.wait() if self._is_asking else None

    def data_received(self, chunk: bytes) -> Awaitable[Any] | None:
        if self._is_answered:
            return None
        self._chunks.append(chunk)
        self._held_bytes += len(chunk)
        self._news.set()
        if self._held_bytes < _HELD_BYTES:
            return None
        self._wanted.clear()
        return self._wanted.wait()

    def finish(self) -> None:
        self._is_read = True
        self._news.set()

    def on_connection_close(self) -> None:
        self._is_lost = True
        self._news.set()

    @property
    def _is_asking(self) -> bool:
        """Whether the client waits for leave to send its body."""
        return self._request.headers.get("Expect") == "100-continue" and not self._wanted.is_set()

    async def _run(self) -> None:
        request = self._request
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": request.version.removeprefix("HTTP/"),
            "method": request.method,
            "scheme": request.protocol,
            "path": urllib.parse.unquote(request.path),
            "query_string": request.query.encode("latin-1"),
            "headers": [
                (name.lower().encode("latin-1"), value.encode("latin-1"))
                for name, value in request.headers.get_all()
            ],
        }
        try:
            await self._app(scope | self._extra, self._receive, self._send)
        except Exception:
            if not self._is_lost:
                _log.exception("%r failed", f"{request.method} {request.path}")
        finally:
            if not self._is_answered:
                self._connection.close()
            self._is_answered = True
            self._wanted.set()

    async def _receive(self) -> Message:
        self._wanted.set()
        while not (self._chunks or self._is_lost or (self._is_read and not self._is_delivered)):
            if not await self._hear(None if self._is_read else _STALL_S):
                self._is_lost = True
        if self._is_lost and (self._is_delivered or not self._is_read):
            return {"type": "http.disconnect"}
        body, self._chunks, self._held_bytes = b"".join(self._chunks), [], 0
        self._is_delivered = self._is_read
        self._wanted.set()
        return {"type": "http.request", "body": body, "more_body": not self._is_read}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        body = b"" if self._request.method == "HEAD" else message.get("body", b"")
        if start := self._start:
            self._start, headers = None, httputil.HTTPHeaders()
            for name, value in start["headers"]:
                headers.add(name.decode("latin-1"), value.decode("latin-1"))
            if not self._is_read:
                headers["Connection"] = "close"
            status = HTTPStatus(start["status"])
            line = httputil.ResponseStartLine("HTTP/1.1", status.value, status.phrase)
            written = self._connection.write_headers(line, headers, body)
        else:
            written = self._connection.write(body)
        if not message.get("more_body"):
            await self._conclude()
        elif not await self._is_written(written):
            self._is_lost = True
            raise ConnectionError("the client has gone")

    async def _is_written(self, written: "asyncio.Future[None]") -> bool:
        """Tornado never ends the future of a write whose stream closes."""
        stream = self._connection.stream
        for _ in range(int(_STALL_S)):
            if written.done() or stream.closed():
                break
            await asyncio.wait([written], timeout=1.0)
        return written.done() and not stream.closed()

    async def _conclude(self) -> None:
        """To close at once on a client that still sends could destroy the answer on its way."""
        self._is_answered = True
        if not (self._is_read or self._is_asking):
            self._wanted.set()
            await self._hear(_LINGER_S)
        if not self._connection.stream.closed():
            self._connection.finish()

    async def _hear(self, seconds: float | None) -> bool:
        self._news.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._news.wait()
        return False
