"""The letters between a group's members and its caller, and the detection of endless waits."""

import itertools
import os
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from hybridsched.errors import ClusterError, InputError
from hybridsched.runtime.groups.bells import Bell, PipeBell
from hybridsched.runtime.groups.slots import Slots

CALLER = -1
COMMAND, REPLY, BORDER, SUM = "command", "reply", "exchange", "sum"
FAILURE, _PROBE, _RECEIPT = "failure", "probe", "receipt"
"""These are acted on when they come, and not asked for."""

_WATCH_S = 0.5
_MOST_UNREPORTED = 3

Frames = list[Any]
"""A pickle, and then the buffers that it refers to."""


class Link(Protocol):
    """The way to one peer."""

    is_direct: bool
    """Whether the peer is a thread of this process, which gets values as they are."""
    is_near: bool
    """Whether it is another process of this host."""

    def send(self, head: tuple[Any, ...], body: Any) -> None:
        """Unless it is direct, the body is frames, which may change once this returns."""

    def open(self, body: Any, is_kept: bool) -> tuple[Any, int | None]:
        """The value of a body from the peer, and the slot that it lay in.

        Unless it `is_kept`, the value may be a view of that slot.
        """


class Wait(NamedTuple):
    rank: int
    peer: int
    kind: str
    number: int


class Ended(ClusterError):
    """The group has failed elsewhere or was closed."""


class Post:
    """Letters of one kind from one peer are numbered, and may be asked for in any order.

    Only `deliver` and `fail` are for other threads.
    """

    def __init__(self, rank: int, bell: Bell | PipeBell, spin_s: float = 0.0) -> None:
        self.rank, self.bell, self.spin_s = rank, bell, spin_s
        self.links: dict[int, Link] = {}
        self.failure: BaseException | None = None
        self.watch: Callable[[], None] = lambda: None
        """Called now and then during a wait. It raises if there is no point in going on."""
        self.slot_numbers = itertools.count()
        self.lent: dict[int, Slots] = {}
        self._arrived: deque[tuple[Any, ...]] = deque()
        self._letters: dict[tuple[int, str, int], Any] = {}
        self._probes: list[list[Wait]] = []
        self._sent, self._expected = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        self._done_with: dict[int, list[int]] = {}

    def deliver(self, letter: tuple[Any, ...]) -> None:
        self._arrived.append(letter)
        self.bell.ring()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.bell.ring()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def send(self, peer: int, kind: str, value: Any) -> None:
        self.send_body(peer, kind, value if self.links[peer].is_direct else frames_of(value))

    def send_body(self, peer: int, kind: str, body: Any) -> None:
        number = self._sent[peer, kind]
        self.links[peer].send((self.rank, kind, number, self._done_with.pop(peer, ())), body)
        self._sent[peer, kind] = number + 1

    def expect(self, peer: int, kind: str) -> Wait:
        number = self._expected[peer, kind]
        self._expected[peer, kind] = number + 1
        return Wait(self.rank, peer, kind, number)

    def receive(self, wait: Wait, use: Callable[[Any], Any] | None = None) -> Any:
        """The letter's value or, sparing a copy, what `use` makes of a view of it."""
        key = wait[1:]
        self.check()
        if key not in self._letters:
            self._await(wait)
        value, slot = self.links[wait.peer].open(self._letters.pop(key), use is None)
        value = use(value) if use else value
        if slot is not None:
            self.release(wait.peer, slot)
        return value

    def release(self, peer: int, slot: int) -> None:
        """The peer hears with the next letter that it may fill its slot again."""
        slots = self._done_with.setdefault(peer, [])
        slots.append(slot)
        if len(slots) > _MOST_UNREPORTED:
            self.send(peer, _RECEIPT, None)

    def collect(self, timeout_s: float) -> None:
        """Takes in what has come, or what comes within the time."""
        self._arrived.extend(self.bell.listen(0.0 if self._arrived else timeout_s))
        while self._arrived:
            (peer, kind, number, released), body = self._arrived.popleft()
            for slot in released:
                self.lent.pop(slot).take_back(slot)
            if kind == FAILURE:
                self.fail(self.links[peer].open(body, True)[0])
            elif kind == _PROBE:
                self._probes.append(self.links[peer].open(body, True)[0])
            elif kind != _RECEIPT:
                self._letters[peer, kind, number] = body

    def clear(self) -> None:
        """Lets go of the slots and the letters, which cycles among the posts would keep."""
        for held in (self.links, self.lent, self._letters, self._arrived):
            held.clear()
        self.watch = lambda: None

    def _await(self, wait: Wait) -> None:
        key, start_s = wait[1:], time.perf_counter()
        if self.spin_s and self.links[wait.peer].is_near:
            while time.perf_counter() < start_s + self.spin_s:
                self.collect(0.0)
                if key in self._letters:
                    return
                os.sched_yield()
        watch_s = probe_s = _WATCH_S
        while True:
            self.check()
            self.collect(0.0 if self._probes else _WATCH_S)
            if key in self._letters:
                return
            self.check()
            if self._probes:
                self._follow(self._probes.pop(), wait)
            if (waited_s := time.perf_counter() - start_s) >= watch_s:
                watch_s = waited_s + _WATCH_S
                self.watch()
            if waited_s >= probe_s and wait.kind in (BORDER, SUM):
                probe_s = 2 * waited_s
                self.send(wait.peer, _PROBE, [wait])
            if key in self._letters:  # a send takes letters in while it waits for room
                return

    def _follow(self, chain: list[Wait], wait: Wait) -> None:
        """A probe passes from each waiter to whom it waits for. One that returns found a circle."""
        if self._sent[chain[-1].rank, chain[-1].kind] > chain[-1].number:
            return
        if wait in chain:
            circle = [_describe(each) for each in chain[chain.index(wait) :] if each.rank != CALLER]
            raise InputError(
                f"the members would wait for ever: {'; '.join(sorted(circle))}. All must make the "
                "same sums, and neighbours the same exchanges with each other"
            )
        if all(each.rank != self.rank for each in chain):
            self.send(wait.peer, _PROBE, [*chain, wait])


def frames_of(value: Any, dumps: Callable[..., bytes] = pickle.dumps) -> Frames:
    buffers: list[pickle.PickleBuffer] = []
    return [dumps(value, 5, buffer_callback=buffers.append), *[each.raw() for each in buffers]]


def value_of(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def _describe(wait: Wait) -> str:
    if wait.kind == COMMAND:
        return f"member {wait.rank} has returned"
    return f"member {wait.rank} waits for member {wait.peer}'s {wait.kind}"
