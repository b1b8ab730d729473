"""A member of a group, as the functions that it runs see it."""

import math
import pickle
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.runtime.arrays import is_cupy
from hybridsched.runtime.groups.post import BORDER, SUM, Post, Wait
from hybridsched.runtime.groups.slots import Slots

if TYPE_CHECKING:
    from hybridsched.backends.gpu.groups import Dock


class Member:
    """One of a `Group`'s tasks. Only the thread that it was given to may call its methods.

    `rank` counts from 0 to below `size`. `device` is "cpu" or "gpu", and `xp` is NumPy or CuPy to
    match. `threads` is its share of the cores. `state` is a dictionary that lasts between runs.
    """

    def __init__(self, post: Post, size: int, threads: int, dock: "Dock | None") -> None:
        self.rank, self.size, self.threads = post.rank, size, threads
        self.device = "gpu" if dock else "cpu"
        self.xp: ModuleType = dock.module if dock else np
        self.state: dict[Any, Any] = {}
        self._post, self._dock = post, dock
        self._gpu_slots: dict[int, Slots] = {}
        """For the peers that can read this GPU's memory."""
        self._open: list[Exchange] = []

    def exchange(self, send: Mapping[int, Any], receive: Mapping[int, Any]) -> "Exchange":
        """Start to send arrays to some members and to fill arrays from some, each by its rank.

        Those that are sent may change as soon as this returns. Those that are filled must be left
        alone until `wait()` of the result has returned. Every member named here must name this one
        in its own next exchange with it.
        """
        post = self._post
        post.check()
        self._check_borders("send", send)
        self._check_borders("receive", receive)
        peers = sorted({*send, *receive})
        letters = [self._letter(peer, send.get(peer)) for peer in peers]
        if self._dock:
            self._dock.wait()
        for peer, letter in zip(peers, letters):
            post.send(peer, BORDER, letter)
        started = Exchange(self, [(post.expect(x, BORDER), receive.get(x)) for x in peers])
        self._open.append(started)
        return started

    def sum(self, value: Any) -> Any:
        """The sum of every member's number or small array, as NumPy's, added in order of rank.

        All members must call it, and all get the same bits.
        """
        array = value.get() if is_cupy(value) else np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise InputError(f"sum takes a number or an array of numbers, not {value!r:.80}")
        if array.dtype.kind in "biu":  # as NumPy's sum widens them
            array = array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
        terms, total = self._gather((array.shape, array.dtype.str, array.tobytes())), None
        for rank, (shape, dtype, text) in enumerate(terms):
            if shape != array.shape:
                raise InputError(
                    f"member {self.rank} sums an array of shape {array.shape}, "
                    f"but member {rank} one of shape {shape}"
                )
            term = np.ndarray(shape, dtype, text)[()]
            total = term.copy() if total is None else total + term
        return total

    def check(self) -> None:
        """Raises once the group has ended, as `sum` and `exchange` do. For loops without those."""
        self._post.check()

    def __repr__(self) -> str:
        return f"<Member {self.rank} of {self.size}, on a {self.device.upper()}>"

    def _gather(self, value: Any) -> list[Any]:
        """Everyone's value. Each round doubles what a member has of those that follow it."""
        post, rank, size, values = self._post, self.rank, self.size, [value]
        post.check()
        while (known := len(values)) < size:
            post.send((rank - known) % size, SUM, values[: size - known])
            values += post.receive(post.expect((rank + known) % size, SUM))
        return values[size - rank :] + values[: size - rank]

    def _meet(self) -> None:
        """Finds out who can read whose GPU memory."""
        if (dock := self._dock) is None:
            return
        links = self._post.links
        reached = [
            links[peer].is_direct or (links[peer].is_near and dock.can_open(sample))
            for peer, sample in enumerate(self._gather(dock.sample.address))
        ]
        for peer, theirs in enumerate(self._gather(reached)):
            if theirs[self.rank]:
                self._gpu_slots[peer] = Slots(dock.new_slot, math.inf)

    def _settle(self) -> None:
        """A run leaves nothing under way."""
        while self._open:
            self._open[0].wait()
        if self._dock:
            self._dock.wait()

    def _leave(self) -> None:
        """After a failure, kernels may still be reading what the state holds."""
        if self._dock:
            self._dock.close()
        self.state.clear()
        self._open.clear()

    def _check_borders(self, name: str, arrays: Any) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError(f"{name} must map ranks to arrays, not be {type(arrays).__name__}")
        for peer, array in arrays.items():
            if not (isinstance(peer, int | np.integer) and 0 <= peer < self.size):
                raise InputError(f"{name} names {peer!r}, but the ranks are 0 to {self.size - 1}")
            is_array = isinstance(array, np.ndarray) or (self._dock and is_cupy(array))
            if not is_array or array.dtype.kind not in "biufc":
                raise InputError(f"{name}[{peer}] must be an array of numbers, not {array!r:.80}")

    def _letter(self, peer: int, array: Any) -> Any:
        """The shape, the dtype, and the bytes or where they lie on the GPU."""
        if array is None:
            return None
        shape, dtype, is_direct = array.shape, array.dtype.str, self._post.links[peer].is_direct
        if isinstance(array, np.ndarray):
            array = np.array(array, order="C", copy=is_direct or None)
        elif peer in self._gpu_slots and array.size:
            number, slot = self._gpu_slots[peer].lend(self._post, array.nbytes)
            slot.fill(array)
            return shape, dtype, (number, slot if is_direct else slot.address)
        else:
            array = array.get()
        return shape, dtype, pickle.PickleBuffer(array.reshape(-1).view(np.uint8))

    def _fill(self, peer: int, target: Any, letter: Any) -> None:
        wanted = None if target is None else (target.shape, target.dtype.str)
        if wanted != (sent := letter and letter[:2]):
            raise InputError(
                f"member {self.rank} expects {_describe(wanted)} from member {peer}, "
                f"which sent {_describe(sent)}"
            )
        if letter is None:
            return
        if type(source := letter[2]) is tuple:
            assert self._dock is not None
            self._dock.fetch(source[1], target)
            self._post.release(peer, source[0])
            return
        array = np.frombuffer(source, target.dtype).reshape(target.shape)
        if self._dock and is_cupy(target):
            self._dock.upload(array, target)
        else:
            target[...] = array


class Exchange:
    """Borders on their way. As a context, it waits for them at the end of the block."""

    def __init__(self, member: Member, coming: list[tuple[Wait, Any]]) -> None:
        self._member, self._coming = member, coming

    def wait(self) -> None:
        """Returns once the arrays are filled. On a GPU, queued kernels go on meanwhile."""
        member = self._member
        while self._coming:
            wait, target = self._coming.pop(0)
            member._post.receive(wait, lambda x: member._fill(wait.peer, target, x))  # noqa: B023
        if self in member._open:
            member._open.remove(self)

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.wait()


def _describe(array: tuple[Any, str] | None) -> str:
    return "nothing" if array is None else f"{np.dtype(array[1])}{list(array[0])}"
