"""Finds a cluster's members, and makes members of plain Dask workers.

What a worker has become is noted on the scheduler, so it holds for every connection.
"""

import asyncio
import concurrent.futures
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed import Client, Future

from hybridsched.errors import ClusterError
from hybridsched.runtime import plain_worker, roster

_FIRST_S, _LATER_S = 300.0, 20.0  # for a worker to calibrate: with no other member, and with one
_POLL_S, _QUIET_S = 0.1, 10.0
_PLANNING_S = 10.0  # for which an adaptive cluster keeps its first worker without any task
_SHOWN_REASONS = 3
_CLAIM = "hybridsched_gpu"

_log = logging.getLogger("hybridsched")


class _Adoption(NamedTuple):
    start_s: float
    refusal: "concurrent.futures.Future[str | None]"


class Recruiter:
    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._adoptions: dict[str, _Adoption] = {}
        self._demand: Future[Any] | None = None
        self.gpu_problem: str | None = None

    def present(self) -> list[roster.Member]:
        """Those that are ready now. Any other worker is adopted in the background."""
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        members = roster.members(workers)
        with self._lock:
            self._adoptions = {
                address: self._adoptions.get(address) or self._start(address)
                for address, worker in workers.items()
                if roster.KEY not in worker and worker["status"] == "running"
            }
            self._keep_demand(bool(members))
        self.gpu_problem = roster.gpu_problem(workers)
        return members

    def usable(self) -> list[roster.Member]:
        """Waits for adoptions, and for the first worker of a cluster that has asked for some."""
        note_s: float | None = time.monotonic() + _QUIET_S
        while True:
            members, adoptions, now_s = self.present(), self._adoptions, time.monotonic()
            patience_s = _LATER_S if members else _FIRST_S
            pending = [
                refusal
                for start_s, refusal in adoptions.values()
                if now_s < start_s + patience_s and not (refusal.done() and refusal.result())
            ]
            if pending:
                concurrent.futures.wait(pending, 1.0)
            elif members:
                return members
            elif adoptions or not self._expects_workers():
                self._adoptions = {}  # the next job asks again: the cause may have been mended
                raise ClusterError(self._why_none(adoptions))
            else:
                if note_s is not None and now_s > note_s:
                    _log.warning("waiting for the cluster's first worker")
                    note_s = None
                time.sleep(_POLL_S)

    def _start(self, address: str) -> _Adoption:
        loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
        return _Adoption(
            time.monotonic(), asyncio.run_coroutine_threadsafe(self._adopt(address), loop)
        )

    async def _adopt(self, address: str) -> str | None:
        """Why it cannot be used, if so."""
        client = self._client

        async def on_worker(function: Any, *arguments: Any) -> Any:
            return (await client.run(function, *arguments, workers=[address]))[address]

        try:
            gpus = await on_worker(plain_worker.visible_gpus)
            position = await client.run_on_scheduler(_claim, address, gpus) if gpus else None
            introduction = await on_worker(plain_worker.settle, position)
            await client.run_on_scheduler(_enrol, address, introduction)
        except Exception as error:  # whatever the worker raised, at times wrapped by Dask
            if isinstance(error, ImportError) or "ModuleNotFoundError" in str(error):
                return f"hybridsched cannot be imported there ({error})"
            return f"{type(error).__name__}: {error}"
        return None

    def _is_adaptive(self) -> bool:
        adaptive = getattr(self._client.cluster, "_adaptive", None)
        return bool(adaptive and adaptive.periodic_callback and adaptive.maximum)

    def _expects_workers(self) -> bool:
        return self._is_adaptive() or bool(getattr(self._client.cluster, "worker_spec", None))

    def _keep_demand(self, has_members: bool) -> None:
        """An adaptive cluster starts a worker only for a task, and ours need a worker first."""
        if has_members and self._demand is not None:
            loop, demand, self._demand = self._client.loop, self._demand, None
            assert loop is not None
            loop.add_callback(loop.call_later, _PLANNING_S, demand.release)
        elif not has_members and self._demand is None and self._is_adaptive():
            self._demand = self._client.submit(int, key=f"await-worker-0{uuid.uuid4().hex[:12]}")

    def _why_none(self, adoptions: dict[str, _Adoption]) -> str:
        if not adoptions:
            address = self._client.scheduler_info(n_workers=0)["address"]
            return (
                f"no worker has joined; run `hybridsched worker {address}`, "
                "or wait for those on their way with `client.wait_for_workers(1)`"
            )
        late = f"it did not answer in {_FIRST_S:.0f} s"
        reasons = {x: y.result() if y.done() else late for x, (_, y) in adoptions.items()}
        first = {why: address for address, why in reversed(reasons.items())}
        return "no worker is usable: " + "; ".join(
            f"{first[why]}{f' and {count - 1} more' * (count > 1)}: {why}"
            for why, count in Counter(reasons.values()).most_common(_SHOWN_REASONS)
        )


def _claim(address: str, gpus: Sequence[str], dask_scheduler: Any) -> int | None:
    """Runs on the scheduler. The position of the first GPU that no other worker has."""
    others = (each.extra for x, each in dask_scheduler.workers.items() if x != address)
    taken = {each.get(_CLAIM) or each.get(roster.KEY, {}).get("gpu") for each in others}
    extra = dask_scheduler.workers[address].extra
    if _CLAIM not in extra:  # two connections may ask, and must hear the same
        extra[_CLAIM] = next((gpu for gpu in gpus if gpu not in taken), None)
    return extra[_CLAIM] and gpus.index(extra[_CLAIM])


def _enrol(address: str, introduction: dict[str, Any], dask_scheduler: Any) -> None:
    """Runs on the scheduler."""
    dask_scheduler.workers[address].extra.setdefault(roster.KEY, introduction)
