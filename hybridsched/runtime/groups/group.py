"""A group of long-lived tasks, as its caller sees it."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from hybridsched.errors import ClusterError, DeviceError, InputError, MemoryLimitError
from hybridsched.runtime.groups.in_process import InProcess
from hybridsched.runtime.groups.post import COMMAND, REPLY, Ended
from hybridsched.runtime.groups.seating import Load
from hybridsched.runtime.groups.serving import frames_of_any
from hybridsched.runtime.groups.venues import Venue, find_venue
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.request import parse_amount, parse_options

if TYPE_CHECKING:
    from hybridsched.runtime.groups.on_workers import OnWorkers

_MOST_MEMBERS, _MOST_RETRIES = 1024, 5
_CLOSING_S, _RESTARTING_S, _RETRY_S = 2.0, 10.0, 0.2


class Group:
    """Long-lived tasks that keep their data, and talk to each other without Dask's scheduler.

    There are `size` members, by default one for each device of the chosen kind. They run on the
    workers of a `cluster`, or else as threads of this process. With `device="auto"` that kind is
    the one predicted to be quicker at an iteration of `multiply_adds` that reads `nbytes`, both
    for all members together; without those, GPUs if there are any. `nbytes` must also fit the
    devices, within `memory_limit` on each. `name` is for the dashboard.

    Any failure of a member ends the group until `restart`. Closing or dropping it is final.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        device: str = "auto",
        memory_limit: int | str | None = None,
        cluster: Any = None,
        name: str = "member",
        multiply_adds: float = 0,
        nbytes: float = 0,
    ) -> None:
        options = parse_options(None, "auto", device, memory_limit)
        load = Load(parse_amount(multiply_adds, "multiply_adds"), parse_amount(nbytes, "nbytes"))
        if not isinstance(name, str):
            raise InputError(f"name must be text, not {name!r:.80}")
        self._name, self._load, self._options, self._cluster = name, load, options, cluster
        self._lock, self._is_dismissed = threading.Lock(), False
        self._start_despite_losses(checked_size(size))

    def run(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        each: Sequence[Any] | None = None,
        **keywords: Any,
    ) -> list[Any]:
        """Call `function(member, *arguments, **keywords)` on all members, and give their results.

        `each` has one more argument for every member, which comes right after `member`. What a
        member raises is raised here.
        """
        if not callable(function):
            raise InputError(f"the function must be callable, not {type(function).__name__}")
        is_listed = isinstance(each, Sequence) or getattr(each, "ndim", 0) > 0
        if each is not None and not (is_listed and len(each) == self.size):
            raise InputError(f"each must be a list with an item for each of {self.size} members")
        own = [()] if each is None else [(item,) for item in each]
        commands: list[Any] = [(function, (*first, *arguments), keywords) for first in own]
        if not isinstance(self._crew, InProcess):
            try:
                commands = list(map(frames_of_any, commands))
            except Exception as error:  # each object that resists has its own way to say so
                raise InputError(
                    f"the function and its arguments cannot be sent to a worker: {error}"
                ) from error

        def send() -> None:
            for gpu in self._own_gpus:  # members get the caller's arrays, on streams of their own
                gpu.wait_for_caller()
            for rank in range(self.size):
                self._post.send_body(rank, COMMAND, commands[rank % len(commands)])

        if threading.current_thread() in getattr(self._crew, "_threads", ()):
            raise InputError("a member cannot give commands to its own group")
        with self._lock:
            return self._guarded(send)

    @property
    def closed(self) -> bool:
        """Whether it has ended, for any reason."""
        return self._why_ended is not None or self._post.failure is not None

    def restart(self) -> None:
        """Start as many new members, with empty states, on the same kind of device.

        They share the workers that are there now. It waits a while for a lost one to be noticed
        or, if it was the last, replaced. Only a group that was closed cannot restart.
        """
        if self._is_dismissed:
            raise ClusterError("the group is closed")
        self._end("the group is restarting", 0.0 if self.closed else _CLOSING_S)
        self._options = replace(self._options, device=self._seating.seats[0].device.kind)
        end_s = time.monotonic() + _RESTARTING_S
        while True:
            try:
                return self._start(self.size, self._venue())
            except (ClusterError, DeviceError, MemoryLimitError):
                if not (self._cluster and self._cluster._is_open) or time.monotonic() > end_s:
                    raise
            time.sleep(_RETRY_S)

    def close(self) -> None:
        """End the members, and free what they hold."""
        self._is_dismissed = True
        self._end("the group is closed", 0.0 if self.closed else _CLOSING_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        places = ", ".join(dict.fromkeys(self.devices))
        return f"<Group of {self.size} on {places}{', closed' * self.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a group belongs to the process that made it")

    def _venue(self) -> Venue:
        return find_venue(self._cluster, self._load, self._options)

    def _start_despite_losses(self, size: int | None) -> None:
        """The scheduler may still list a worker that has just died."""
        for _ in range(_MOST_RETRIES):
            venue = self._venue()
            try:
                return self._start(size, venue)
            except ClusterError:
                time.sleep(_RETRY_S)
        self._start(size, self._venue())

    def _start(self, size: int | None, venue: Venue) -> None:
        cluster, load, crew = self._cluster, self._load, InProcess()
        self._seating = venue.seats(size, load)
        self._crew: InProcess | OnWorkers = crew
        if venue.addresses:
            from hybridsched.runtime.groups import on_workers

            self._crew = on_workers.OnWorkers(cluster.client)
        self.size = len(self._seating.seats)
        self.devices = tuple(each.device.name for each in self._seating.seats)
        self._kept_bytes = Counter[str]()
        for each in self.devices:
            self._kept_bytes[each] += int(load.nbytes) // self.size
        is_here = self._crew is crew and self._seating.seats[0].device.kind == "gpu"
        self._own_gpus = [this_machine().gpu(each) for each in self._kept_bytes if is_here]
        self._post = self._crew.post
        self._why_ended: str | None = None
        weakref.finalize(self, _dismiss, self._crew)
        if self._crew is not crew:
            cluster._groups.add(self)
        self._guarded(lambda: self._crew.start(self._name, self._seating.seats))

    def _guarded(self, begin: Callable[[], None]) -> list[Any]:
        """Everyone's reply. Members that were left halfway cannot be trusted, so they are ended."""
        if self._why_ended is not None:
            raise ClusterError(self._why_ended)
        post = self._post
        try:
            post.check()
            begin()
            return [post.receive(post.expect(rank, REPLY)) for rank in range(self.size)]
        except BaseException as error:
            self._end(f"the group has ended, after {type(error).__name__}: {error}".rstrip(": "))
            post.failure = Ended(self._why_ended)  # the error's traceback would keep this group
            post.clear()
            raise

    def _end(self, why: str, patience_s: float = 0.0) -> None:
        self._why_ended = self._why_ended or why
        self._post.fail(Ended(why))
        self._crew.stop(patience_s)
        if self._lock.acquire(blocking=False):  # or else the run that has it tidies up
            self._post.clear()
            self._lock.release()


def _dismiss(crew: "InProcess | OnWorkers") -> None:
    crew.stop(0.0)
    crew.post.clear()


def checked_size(size: Any) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not (hasattr(size, "__index__") and 0 < size <= _MOST_MEMBERS):
        raise InputError(f"a group has 1 to {_MOST_MEMBERS:,} members, not {size!r:.80}")
    return int(size)
