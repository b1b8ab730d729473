"""A connection to a service."""

import json
import os
import string
import urllib.parse
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from hybridsched.errors import HybridschedError, InputError, LimitError, UnknownJobError
from hybridsched.formats.outgoing import Upload, upload_of, upload_of_file
from hybridsched.remote.job import JOBS, ServiceJob
from hybridsched.remote.link import Link
from hybridsched.runtime.arrays import make_resident
from hybridsched.runtime.foreign.optimizers import plain_arguments
from hybridsched.runtime.lazy.local import outs_for
from hybridsched.runtime.lazy.outputs import checked_out
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.lazy.running import connections
from hybridsched.runtime.request import Options, parse_host_limit, parse_options

_PAGE = 1000
_PLAIN = string.punctuation.replace("%", "")  # what a key keeps in its header
_CHECKED_BYTES_PER_S = 20e6  # the least at which the service stores and checks an upload


class ServiceConnection:
    """Made by `connect`. Closing it leaves the jobs running."""

    client = None
    """A service takes data only, so there is no Dask client."""

    def __init__(
        self,
        url: str | None,
        timeout: float = 10.0,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._link = Link(url, timeout, token, ca_file)
        self._limits = self._link.greet()["limits"]
        self.address = self._link.url
        self.dashboard_link = f"{self.address}/jobs"
        connections.append(self)

    def submit(
        self,
        *arguments: Any,
        out: Any = None,
        dtype: Any = None,
        optimize: Any = "auto",
        device: str = "auto",
        memory_limit: int | str | None = None,
        host_limit: int | str | None = None,
        name: str = "",
        priority: int = 0,
        key: str | None = None,
        by_path: bool = False,
    ) -> ServiceJob:
        """Start `contract` or, given only lazy arrays, `compute`. The job is stored on return.

        A second submission with the same `key` gives the first one's job. With `by_path`, the
        service reads the files of lazy arrays itself. `out` is filled by the job's `result`.
        """
        plain, optimize = plain_arguments(arguments, optimize)
        options, outs = parse_options(dtype, optimize, device, memory_limit), []
        if out is not None:
            roots = roots_of(plain, options, True, out)
            if roots[0] is not plain[0]:  # a contraction, whose dtype `out` may have widened
                options = replace(options, dtype=roots[0].dtype)
            given = zip(roots, outs_for(roots, out))
            outs = [None if each is None else checked_out(root, each) for root, each in given]
        query = _query(options, host_limit, name, priority)
        return self._send(upload_of(plain, by_path), query, key, outs)

    def submit_file(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: Any = None,
        optimize: Any = "auto",
        device: str = "auto",
        memory_limit: int | str | None = None,
        host_limit: int | str | None = None,
        name: str | None = None,
        priority: int = 0,
        key: str | None = None,
        by_path: bool = False,
    ) -> ServiceJob:
        """As `submit`, for a network or graph file, whose name the job has by default."""
        options = parse_options(dtype, optimize, device, memory_limit)
        upload = upload_of_file(path, by_path)
        name = os.path.basename(path)[:200] if name is None else name
        return self._send(upload, _query(options, host_limit, name, priority), key, ())

    def job(self, id: str) -> ServiceJob:
        if not (isinstance(id, str) and id.strip().isascii() and id.strip().isalnum()):
            raise UnknownJobError(f"there is no job {id!r:.80}")
        found = self._link.call("GET", f"{JOBS}/{id.strip()[:100]}", {"values": "true"})
        return ServiceJob(self._link, found)

    def jobs(self, status: str | None = None, limit: int | None = None) -> list[ServiceJob]:
        """Yours, or an administrator's view of all; the newest first."""
        return [ServiceJob(self._link, info) for info in self._infos(status, limit)]

    def info(self) -> dict[str, Any]:
        """The service's version, devices and limits, and who you are to it."""
        info: dict[str, Any] = self._link.call("GET", "/api/v1/service")
        return info

    def put(self, array: Any) -> Any:
        """A resident in this process. It travels with each job that uses it."""
        return make_resident(array, "cpu")

    def call(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "a service takes data only, so it runs no functions; connect to a Dask scheduler"
        )

    def close(self) -> None:
        if self in connections:
            connections.remove(self)
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}{', closed' * self._link.is_closed}>"

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import Offer, cluster_page

        title = f"Service {self.address}"
        try:
            said = self._link.glance("/api/v1/service")
        except HybridschedError as error:
            return cluster_page(title, "", (), str(error))
        offers = [Offer(*(each[name] for name in Offer._fields)) for each in said["devices"]]
        return cluster_page(
            title, self.dashboard_link, offers, None if offers else "It has no workers."
        )

    def _infos(self, status: str | None, limit: int | None) -> Iterator[dict[str, Any]]:
        before, count = None, 0
        while limit is None or count < limit or not count:
            wanted = _PAGE if limit is None else min(limit - count, _PAGE)
            page = self._link.call(
                "GET", JOBS, {"status": status, "limit": wanted, "before": before}
            )
            yield from page
            if len(page) < wanted:
                return
            before, count = page[-1]["id"], count + wanted

    def _send(
        self, upload: Upload, query: dict[str, Any], key: str | None, outs: Sequence[Any]
    ) -> ServiceJob:
        """Every submission has a key, so that it can be repeated if its answer is lost."""
        if upload.nbytes > self._limits["max_upload"]:
            self._limits = self.info()["limits"]
        if upload.nbytes > (most := int(self._limits["max_upload"])):
            raise LimitError(
                f"the upload has {upload.nbytes:,} bytes but may have {most:,} (max-upload)"
            )
        if key is not None and not (isinstance(key, str) and 0 < len(key) <= 200):
            raise InputError(f"key must be text of 1 to 200 letters, not {key!r:.80}")
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Length": str(upload.nbytes),
            "Idempotency-Key": urllib.parse.quote(
                key or uuid.uuid4().hex, _PLAIN, errors="backslashreplace"
            ),
        }
        info = self._link.call(
            "POST",
            JOBS,
            query,
            body=upload.chunks if upload.data is None else lambda: upload.data,
            headers=headers,
            extra_s=self._limits["max_planning"] + upload.nbytes / _CHECKED_BYTES_PER_S,
        )
        return ServiceJob(self._link, info, outs)


def _query(options: Options, host_limit: Any, name: str, priority: int) -> dict[str, Any]:
    path = options.optimize
    return {
        "name": name or None,
        "priority": priority or None,
        "device": None if options.device == "auto" else options.device,
        "optimize": None if path == "auto" else path if isinstance(path, str) else _compact(path),
        "dtype": None if options.dtype is None else str(options.dtype),
        "memory_limit": options.memory_limit,
        "host_limit": parse_host_limit(host_limit),
        "values": "true",
    }


def _compact(path: object) -> str:
    return json.dumps(path, separators=(",", ":"))
