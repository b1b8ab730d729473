"""The ways to a peer: within a process, through shared memory, and over a connection."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.errors import ClusterError
from hybridsched.model.units import KIB, MIB
from hybridsched.runtime.groups.bells import Doorway, for_pipe
from hybridsched.runtime.groups.post import CALLER, Frames, Post, value_of
from hybridsched.runtime.groups.slots import Slots
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.shared import SharedArray, SharedBlock

_INLINE_BYTES, _MOST_FRAMES, _KEPT_BYTES = 3 * KIB, 64, 32 * MIB
_ALIGNMENT, _FULL_S = 64, 0.001
_BYTE = np.dtype(np.uint8)


class ThreadLink:
    is_direct, is_near = True, False

    def __init__(self, peer: Post) -> None:
        self._peer = peer

    def send(self, head: tuple[Any, ...], body: Any) -> None:
        self._peer.deliver((head, body))

    def open(self, body: Any, is_kept: bool) -> tuple[Any, int | None]:
        return body, None


class PipeLink:
    """Short letters go through the peer's pipe. Others wait in shared memory, and it is told where.

    The pipe's system calls order the accesses to that memory, on any processor.
    """

    is_direct, is_near = False, True

    def __init__(self, post: Post, peer: int, doorway: Doorway) -> None:
        self._post, self._peer, self._doorway = post, peer, doorway
        self._descriptor: int | None = None
        self._slots = Slots(SharedBlock, _KEPT_BYTES)
        self._mapped: dict[int, Array] = {}

    def send(self, head: tuple[Any, ...], body: Frames) -> None:
        if _is_short(body):
            text = for_pipe((head, [*map(bytearray, body)]))
        else:
            slot, block = self._slots.lend(self._post, _places(list(map(len, body)))[-1])
            _pack(body, block.memory)
            text = for_pipe((head, (slot, block.path, block.inode, block.memory.nbytes)))
        while True:
            try:
                if self._descriptor is None:
                    self._descriptor = self._doorway.open()
                    weakref.finalize(self, os.close, self._descriptor).atexit = False
                os.write(self._descriptor, text)
                return
            except BlockingIOError:  # the peer may be waiting in the same way for room in ours
                self._post.collect(_FULL_S)
                self._post.check()
            except OSError as error:
                self._post.check()
                raise ClusterError(f"{_name(self._peer)} is gone: {error.strerror}") from None

    def open(self, body: Any, is_kept: bool) -> tuple[Any, int | None]:
        if type(body) is list:
            return value_of(body), None
        slot, path, inode, nbytes = body
        if (memory := self._mapped.get(slot)) is None:
            memory = np.frombuffer(SharedArray(path, inode, 0, (nbytes,), _BYTE)._map(), _BYTE)
        frames = _unpack(memory)
        if nbytes <= _KEPT_BYTES:
            self._mapped[slot] = memory
            frames = [each.copy() for each in frames] if is_kept else frames
        return value_of(frames), slot


class WireLink:
    """`write` queues a head and, unless the letter is short, an array of bytes."""

    is_direct, is_near = False, False

    def __init__(self, write: Callable[[Any, Array | None], None]) -> None:
        self._write = write

    def send(self, head: tuple[Any, ...], body: Frames) -> None:
        if _is_short(body):
            self._write((head, [*map(bytearray, body)]), None)
        else:
            memory = np.zeros(_places(list(map(len, body)))[-1], _BYTE)
            _pack(body, memory)
            self._write((head, None), memory)

    def open(self, body: Any, is_kept: bool) -> tuple[Any, int | None]:
        if type(body) is not list:
            body = _unpack(np.require(body, requirements="W"))
        return value_of(body), None


def _name(rank: int) -> str:
    return "the group's caller" if rank == CALLER else f"member {rank}"


def _is_short(frames: Frames) -> bool:
    return len(frames) <= _MOST_FRAMES and sum(map(len, frames)) <= _INLINE_BYTES


def _places(sizes: Sequence[int]) -> list[int]:
    """Of each frame and of the end. The count of frames and their sizes come first."""
    places = [0]
    for nbytes in (8 * (1 + len(sizes)), *sizes):
        places.append(places[-1] + -(-nbytes // _ALIGNMENT) * _ALIGNMENT)
    return places[1:]


def _pack(frames: Frames, memory: Array) -> None:
    sizes = list(map(len, frames))
    np.ndarray(1 + len(sizes), np.int64, memory)[:] = [len(sizes), *sizes]
    for frame, at, nbytes in zip(frames, _places(sizes), sizes):
        if nbytes <= _KEPT_BYTES:
            memory.data[at : at + nbytes] = frame
        else:
            source = np.frombuffer(frame, _BYTE)
            host_memory.copy(memory[at : at + nbytes], source, this_machine().cpu.team)


def _unpack(memory: Array) -> Frames:
    count = int(np.ndarray((), np.int64, memory))
    sizes = np.ndarray(count, np.int64, memory, 8).tolist()
    return [memory[at : at + nbytes] for at, nbytes in zip(_places(sizes), sizes)]
