"""A job on a service."""

import asyncio
import base64
import contextlib
import math
import os
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched import formats
from hybridsched.errors import HybridschedError, InputError, JobCancelledError, UnknownJobError
from hybridsched.remote.link import Link, error_of
from hybridsched.runtime.arrays import check_host_room
from hybridsched.runtime.display.layout import Wire
from hybridsched.runtime.jobs.job import Status
from hybridsched.runtime.lazy.array import lazy
from hybridsched.runtime.report import Report, StepRecord, TaskRecord
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.storage import Sink
from hybridsched.storage.files import as_path, replacing

JOBS = "/api/v1/jobs"
_POLL_S, _AWAIT_S = 30.0, 0.5


class ServiceJob:
    """It has the members of a cluster's job, and outlives its connection and this process."""

    def __init__(self, link: Link, info: dict[str, Any], outs: Sequence[Any] = ()) -> None:
        self._link, self._outs = link, outs
        self.id: str = info["id"]
        self._path = f"{JOBS}/{self.id}"
        self._values: list[Any] | None = None
        self._take(info)

    @property
    def status(self) -> Status:
        """'queued', 'running', 'finished', 'failed' or 'cancelled'."""
        status: Status = self.info()["status"]
        return status

    @property
    def progress(self) -> float:
        """The share of the predicted work that is done."""
        return float(self.info()["progress"])

    def info(self) -> dict[str, Any]:
        """All that the service says about it, as in the HTTP API."""
        self._ask(0.0, None)
        return dict(self._info)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended, in any way, within `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            while not self._ask(min(max(deadline - time.monotonic(), 0.0), _POLL_S), deadline):
                if time.monotonic() >= deadline:
                    return False
        except TimeoutError:
            return False
        return True

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, or raise the job's error; `TimeoutError` after `timeout` seconds."""
        results = self._results(timeout)
        if self._values is None:
            self._values = [self._value(number) for number in range(len(results))]
        return self._values[0] if len(results) == 1 else tuple(self._values)

    def download(self, path: str | os.PathLike[str], number: int = 0) -> None:
        """Wait, and stream a result into a file: in .npy format or, of a block tensor, in .npz."""
        self._said(number)
        with replacing(as_path(path)) as stream:
            for chunk in self._chunks(number, 0):
                stream.write(chunk)

    def cancel(self) -> None:
        """A job that has ended stays as it is."""
        if not self._info["ended_at"]:
            self._take(self._link.call("POST", f"{self._path}/cancel"))

    def delete(self) -> None:
        """Cancel it, and remove its record and its results from the service."""
        self.cancel()
        with contextlib.suppress(UnknownJobError):  # as when the first answer was lost
            self._link.call("DELETE", self._path)

    def report(self) -> Report:
        """The routes with their reasons: as taken so far, and for the other tasks as forecast."""
        return _report(self._link.call("GET", f"{self._path}/detail"))

    def timeline(self) -> Timeline:
        """Each device's copies and compute, in the tasks that have finished."""
        return _timeline(self._link.call("GET", f"{self._path}/detail"))

    def __repr__(self) -> str:
        name = f" {self._info['name']!r}" * bool(self._info["name"])
        return f"<Job {self.id}{name}, {self._info['status']} when last seen>"

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import job_page

        info, detail, stale = self._info, None, None
        try:
            info = self._link.glance(self._path)
            detail = self._link.glance(f"{self._path}/detail")
        except HybridschedError as error:
            stale = f"As last seen, since {error}"
        problem = info["problem"] and "{error}: {message}".format_map(info["problem"])
        remarks = [info["name"], info["waits_for"] and f"Waits for {info['waits_for']}", problem]
        shown = (_report(detail), _timeline(detail)) if detail and detail["dtype"] else (None, None)
        return job_page(
            f"Job {self.id}", info["status"], info["progress"], [*remarks, stale], *shown
        )

    def __await__(self) -> Generator[Any, None, Any]:
        """Short waits, so that no thread is held for long once the caller is cancelled."""
        while not (yield from asyncio.to_thread(self.wait, _AWAIT_S).__await__()):
            pass
        return (yield from asyncio.to_thread(self.result).__await__())

    def _take(self, info: dict[str, Any]) -> None:
        self._files: list[str] | None = info.pop("values", None)
        self._info = info

    def _ask(self, wait_s: float, deadline: float | None) -> bool:
        if not self._info["ended_at"]:
            query = {"wait": round(wait_s, 3), "values": "true"}
            self._take(self._link.call("GET", self._path, query, extra_s=wait_s, deadline=deadline))
        return bool(self._info["ended_at"])

    def _results(self, timeout: float | None) -> list[dict[str, Any]]:
        if not self.wait(timeout):
            raise TimeoutError(f"job {self.id} is still {self._info['status']} after {timeout} s")
        if self._info["status"] == "cancelled":
            raise JobCancelledError(f"job {self.id} was cancelled")
        if self._info["problem"]:
            raise error_of(self._info["problem"])
        results: list[dict[str, Any]] = self._info["results"]
        return results

    def _said(self, number: int) -> dict[str, Any]:
        if not 0 <= number < len(results := self._results(None)):
            raise InputError(f"job {self.id} has results 0 to {len(results) - 1} only")
        return results[number]

    def _chunks(self, number: int, start: int) -> Iterator[bytes]:
        if self._files:
            return iter([base64.b64decode(self._files[number])[start:]])
        end = self._info["results"][number]["nbytes"]
        return self._link.chunks(f"{self._path}/results/{number}", start, end)

    def _value(self, number: int) -> Any:
        said = self._info["results"][number]
        if said["format"] == "npz":
            with tempfile.TemporaryDirectory(prefix="hybridsched-") as folder:
                self.download(path := Path(folder, "result.npz"), number)
                return formats.load(path)
        out = self._outs[number] if self._outs else None
        if isinstance(out, Sink):
            self._fill(out.array, number)
            return lazy(out.commit())
        shape, dtype = tuple(said["shape"]), np.dtype(said["dtype"])
        check_host_room(said["nbytes"], "the result")
        self._fill(array := np.empty(shape, dtype), number)
        if out is None:
            return array if array.ndim else array[()]
        out[...] = array
        return out

    def _fill(self, array: np.ndarray, number: int) -> None:
        """The file ends with the values, in C order."""
        flat, done = array.reshape(-1).view(np.uint8), 0
        for chunk in self._chunks(number, self._info["results"][number]["nbytes"] - flat.size):
            flat[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
            done += len(chunk)


def _report(detail: dict[str, Any]) -> Report:
    tasks = detail["tasks"]
    records = {
        "shape": tuple(detail["shape"]),
        "steps": tuple(_as(StepRecord, each) for each in detail["steps"]),
        "tasks": tuple(_as(TaskRecord, each) for each in tasks),
        "_task_wires": tuple(Wire(*(each[name] for name in Wire._fields)) for each in tasks),
        "_step_wires": (),
    }
    report: Report = _as(Report, detail | records)
    return report


def _timeline(detail: dict[str, Any]) -> Timeline:
    return Timeline(tuple(_as(Event, each) for each in detail["events"]))


def _as(kind: Any, record: dict[str, Any]) -> Any:
    return kind(**{field.name: record[field.name] for field in fields(kind)})
