"""A team of threads that shares out a list of small jobs."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

LEAST_SHARED_BYTES = 8 * 2**20
"""Copies below this stay on one thread: while OpenBLAS's threads spin, as they do for a while after
every product, a helper may wait a whole time slice for a core."""


class Team:
    """The caller works too, so a busy team slows a job down but never blocks it."""

    def __init__(self, threads: int, name: str, prepare: Callable[[], object] | None = None):
        self.threads = threads
        self._name, self._prepare = name, prepare
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._pool = ThreadPoolExecutor(max(self.threads - 1, 1), self._name, self._prepare)

    def run(self, job: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Returns, or raises, only once no thread is inside `job`."""
        if len(items) == 1 or self.threads == 1:
            for item in items:
                job(item)
            return
        if self._pid != os.getpid():  # threads do not survive a fork
            self._start()
        waiting: Iterator[Item] = iter(list(items))
        stop = threading.Event()

        def work() -> None:
            try:
                for item in waiting:
                    job(item)
                    if stop.is_set():
                        return
            finally:
                stop.set()

        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # pools close when the main thread ends
                for _ in range(min(self.threads, len(items)) - 1):
                    helpers.append(self._pool.submit(contextvars.copy_context().run, work))
            work()
        finally:
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in errors:
            if error is not None:
                raise error
