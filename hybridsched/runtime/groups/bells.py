"""What a waiting member sleeps on: a queue, or a pipe that other processes of the host write to."""

import contextlib
import os
import pickle
import queue
import select
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

ATOMIC_BYTES = 4096
"""Linux never splits or mixes writes to a pipe of up to this many."""
_PIPE_BYTES, _RING = 65536, bytes(2)


class Doorway(NamedTuple):
    """Where other processes find a pipe. It has no name, so nothing is left behind."""

    path: str
    inode: int

    def open(self) -> int:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK)
        if os.fstat(descriptor).st_ino != self.inode:  # descriptors are reused
            os.close(descriptor)
            raise BrokenPipeError
        return descriptor


class Bell:
    doorway = None

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        self._rings.put(None)

    def listen(self, timeout_s: float) -> Sequence[Any]:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=timeout_s)
        while not self._rings.empty():
            self._rings.get()
        return ()


class PipeBell:
    """A letter in the pipe is its length and its pickle. A ring is one of no length."""

    def __init__(self) -> None:
        self._reading, self._writing = ends = os.pipe()
        for descriptor in ends:
            os.set_blocking(descriptor, False)
            weakref.finalize(self, os.close, descriptor).atexit = False
        path = f"/proc/{os.getpid()}/fd/{self._reading}"
        self.doorway = Doorway(path, os.fstat(self._reading).st_ino)
        self._poll, self._rest = select.poll(), b""
        self._poll.register(self._reading, select.POLLIN)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes its reader anyway
            os.write(self._writing, _RING)

    def listen(self, timeout_s: float) -> Sequence[Any]:
        """The letters that have come through the pipe."""
        if not self._poll.poll(1000 * timeout_s):
            return ()
        text, at, letters = self._rest + os.read(self._reading, _PIPE_BYTES), 0, []
        while (end := at + 2 + int.from_bytes(text[at : at + 2])) <= len(text):
            if end > at + 2:
                letters.append(pickle.loads(text[at + 2 : end]))
            at = end
        self._rest = text[at:]
        return letters


def for_pipe(letter: Any) -> bytes:
    text = pickle.dumps(letter, 5)
    assert len(text) + 2 <= ATOMIC_BYTES
    return len(text).to_bytes(2) + text


def bell_for_processes() -> Bell | PipeBell:
    """Only Linux lets one process open another's pipe."""
    return PipeBell() if hasattr(os, "memfd_create") else Bell()
