"""Members as Dask tasks.

The caller keeps a connection to each. A group lives as long as all of those do, so a death on
either side ends it at once, without the scheduler.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import pickle
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed import Client, Future, Worker, get_worker, secede
from distributed.comm.core import Comm

from hybridsched.errors import ClusterError
from hybridsched.runtime import shared
from hybridsched.runtime.groups.bells import Bell, Doorway, bell_for_processes
from hybridsched.runtime.groups.links import PipeLink, ThreadLink, WireLink
from hybridsched.runtime.groups.post import CALLER, FAILURE, Ended, Link, Post
from hybridsched.runtime.groups.seating import Seat
from hybridsched.runtime.groups.serving import serve
from hybridsched.runtime.groups.wires import HANDLER, Wire, listen
from hybridsched.runtime.jobs.dispatch import key_prefix
from hybridsched.runtime.on_worker import (
    leave_if_lost,
    local_device,
    stop_if_cancelled,
)

# Waking a sleeping core takes several times as long as a letter. The caller has no core of its own.
_MEMBER_SPIN_S, _CALLER_SPIN_S = 2e-3, 3e-4
_POLL_S, _FIRST_IN_LINE = 0.1, 2**30


class _Card(NamedTuple):
    """How to reach a member or the caller."""

    address: str
    domain: str
    doorway: Doorway | None

    def is_near(self, other: "_Card") -> bool:
        return self.domain == other.domain and None not in (self.doorway, other.doorway)


class _Office(NamedTuple):
    post: Post
    wires: dict[int, Wire]


_offices: dict[tuple[str, int], _Office] = {}
"""By the group's token and the rank, for as long as the caller's connection lasts."""


class OnWorkers:
    """The caller's side."""

    def __init__(self, client: Client) -> None:
        self.post = Post(CALLER, bell_for_processes(), _CALLER_SPIN_S)
        self._client, self._token = client, f"0{uuid.uuid4().hex[:12]}"
        self._wires: list[Wire] = []
        self._futures: list[Future[None]] = []

    def start(self, name: str, seats: Sequence[Seat]) -> None:
        client, post = self._client, self.post
        post.watch = self._watch
        addresses = {each.address for each in seats}

        async def install() -> None:
            await client.run(_install, workers=sorted(addresses), asynchronous=True)

        loop: Any = client.loop
        installing = asyncio.run_coroutine_threadsafe(install(), loop.asyncio_loop)
        try:
            self._await([installing], addresses)
            installing.result()
        except (OSError, KeyError) as error:
            raise ClusterError(f"a worker left while the group was starting: {error}") from None
        finally:
            installing.cancel()
        coming = [self._connect(rank, seat) for rank, seat in enumerate(seats)]
        self._await(coming, addresses)
        cards = {rank: each.result() for rank, each in enumerate(coming)}
        cards[CALLER] = own = _Card("", shared.domain(), post.bell.doorway)
        prefix = key_prefix("group", name, seats[0].device.kind)
        for rank, (seat, wire) in enumerate(zip(seats, self._wires)):
            post.links[rank] = _link(post, rank, own, cards[rank]) or WireLink(wire.write)
            future = client.submit(
                *(_member, self._token, rank, pickle.dumps(cards), seat.device.kind, seat.threads),
                key=f"{prefix}-{self._token}-{rank}",
                workers=[seat.address],
                priority=_FIRST_IN_LINE,
            )
            self._futures.append(future)

    def stop(self, patience_s: float) -> None:
        for wire in self._wires:
            wire.cut()
        futures, self._futures, end_s = self._futures, [], time.monotonic() + patience_s
        while time.monotonic() < end_s and not all(each.done() for each in futures):
            time.sleep(0.002)

    def _await(self, coming: Sequence[concurrent.futures.Future[Any]], addresses: set[str]) -> None:
        """Dask would try a dead worker's address for half a minute."""
        while concurrent.futures.wait(coming, _POLL_S).not_done:
            self.post.check()
            self._watch()
            if gone := addresses - set(self._client.nthreads()):
                raise ClusterError(f"a worker left while the group was starting: {min(gone)}")

    def _connect(self, rank: int, seat: Seat) -> "concurrent.futures.Future[_Card]":
        client: Any = self._client
        lost = f"member {rank} of the group was lost with its worker {seat.device.name}"
        wire = Wire(client.loop.asyncio_loop, lambda: self.post.fail(ClusterError(lost)))
        card = concurrent.futures.Future[_Card]()

        async def talk() -> None:
            comm = await wire.dial(seat.address, client.connection_args, self._token, rank, CALLER)
            card.set_result(pickle.loads(await comm.read())._replace(address=seat.address))
            wire.start(functools.partial(wire.send_on, comm))
            await listen(comm, self.post)

        self._wires.append(wire)
        wire.start(talk)
        return card

    def _watch(self) -> None:
        if self._client.status != "running":
            raise ClusterError("the group's connection to its cluster is closed")
        for rank, future in enumerate(self._futures):
            if future.done():
                self.post.check()
                raise ClusterError(f"the task of member {rank} has ended: it is {future.status}")


def _link(post: Post, peer: int, own: _Card, theirs: _Card) -> Link | None:
    """None for a peer on another host."""
    return PipeLink(post, peer, theirs.doorway) if theirs.doorway and own.is_near(theirs) else None


def _install(dask_worker: Worker) -> None:
    dask_worker.handlers[HANDLER] = _accept


async def _accept(comm: Comm, line: tuple[str, int, int]) -> None:
    """On a worker's event loop, for the whole life of a connection."""
    token, rank, source = line
    with contextlib.suppress(OSError):
        if source == CALLER:
            await _host(comm, token, rank)
        elif (office := _offices.get((token, rank))) is not None:
            await listen(comm, office.post)
    comm.abort()
    if (office := _offices.get((token, rank))) is not None:  # a letter may be lost
        _tell(office, f"member {source} of the group was lost to member {rank}")


async def _host(comm: Comm, token: str, rank: int) -> None:
    post = Post(rank, bell_for_processes(), _MEMBER_SPIN_S)
    wire = Wire(asyncio.get_running_loop(), comm.abort)
    office = _offices[token, rank] = _Office(post, {CALLER: wire})
    try:
        await comm.write(pickle.dumps(_Card("", shared.domain(), post.bell.doorway)))
        wire.start(functools.partial(wire.send_on, comm))
        await listen(comm, post)
    finally:
        del _offices[token, rank]
        post.fail(Ended("the group has ended"))
        for each in list(office.wires.values()):
            each.cut()


def _member(token: str, rank: int, pickled_cards: bytes, kind: str, threads: int) -> None:
    """The task. It gives up its place in the worker's pool, so other tasks run beside it."""
    worker, cards = get_worker(), pickle.loads(pickled_cards)
    if (office := _offices.get((token, rank))) is None:
        return
    post, key = office.post, worker.get_current_task()
    secede()
    try:
        post.watch = lambda: stop_if_cancelled(worker, key)
        for peer, card in cards.items():
            if card.address == cards[rank].address:
                if (neighbour := _offices.get((token, peer))) is None:
                    return
                post.links[peer] = ThreadLink(neighbour.post)
            else:
                post.links[peer] = _link(post, peer, cards[rank], card) or WireLink(
                    functools.partial(_write, worker, office, token, peer, card.address)
                )
        if sum(each.is_direct for each in post.links.values()) > 1:
            post.spin_s = 0.0  # it would keep the interpreter from its neighbour
        local = local_device(worker, kind)
        serve(post, len(cards) - 1, threads, local)
    finally:
        for wire in list(office.wires.values()):
            wire.cut()
    leave_if_lost(worker, local)


def _write(worker: Any, office: _Office, token: str, peer: int, address: str, *letter: Any) -> None:
    """Members connect when they first have something to say, since most never do."""
    if (wire := office.wires.get(peer)) is None:
        rank = office.post.rank
        lost = f"member {peer} of the group was lost to member {rank}, which tried {address}"
        wire = office.wires[peer] = Wire(worker.loop.asyncio_loop, lambda: _tell(office, lost))

        async def talk() -> None:
            await wire.send_on(await wire.dial(address, worker.connection_args, token, peer, rank))

        wire.start(talk)
    wire.write(*letter)


def _tell(office: _Office, problem: str) -> None:
    """From the event loop, which must not use the member's own links."""
    messenger = Post(office.post.rank, Bell())
    messenger.links[CALLER] = WireLink(office.wires[CALLER].write)
    messenger.send(CALLER, FAILURE, ClusterError(problem))
