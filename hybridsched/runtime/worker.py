"""A worker process: one Dask worker for one device. The launcher starts it."""

import asyncio
import contextlib
import gc
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from hybridsched.importing import importing

_CLOSE_S, _SAVING_S, _IDLE_S = 2.0, 10.0, 5.0

_CONFIG = {
    # Shared operands count toward the process's size, and plans keep to their own budget.
    **{f"distributed.worker.memory.{key}": False for key in ("target", "spill", "pause")},
    "distributed.worker.profile.enabled": False,  # its sampling thread takes the GIL from ours
    "distributed.admin.tick.limit": "1h",
}
_SERVICE_CONFIG = {"distributed.worker.http.routes": ["distributed.http.health"]}  # no tokens here


def main() -> None:
    orders = json.loads(sys.argv[1])
    if orders["cores"]:  # first, so that every thread inherits it and memory is touched nearby
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, orders["cores"])
    # The launcher reads one line; whatever else is printed goes where errors go.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orphaned, address = threading.Event(), queue.SimpleQueue[str]()
    threading.Thread(target=_watch_launcher, args=(address, orphaned), daemon=True).start()
    try:
        with importing():
            import distributed  # noqa: F401

            import hybridsched.runtime.jobs.tasks  # noqa: F401 - which the first task would wait for
        if scheduler := address.get():
            asyncio.run(_serve(orders | {"scheduler": scheduler}, answer, orphaned))
    except Exception as error:
        cause = error.__cause__ or error
        with contextlib.suppress(OSError, ValueError):
            print(" ".join((str(cause) or repr(cause)).split()), file=answer, flush=True)
    _await_monitored()
    _leave(orders["scratch"])


def _watch_launcher(address: "queue.SimpleQueue[str]", orphaned: threading.Event) -> None:
    """It sends the scheduler's address, and nothing after that."""
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        address.put(pipe.readline().decode().strip())
        pipe.read()
    orphaned.set()
    time.sleep(_CLOSE_S)
    _await_monitored()
    os._exit(0)


def _await_monitored() -> None:
    functions = sys.modules.get("hybridsched.runtime.functions")
    deadline = time.monotonic() + _SAVING_S
    while functions and functions.monitors and time.monotonic() < deadline:
        time.sleep(0.02)


def _leave(scratch: str) -> None:
    """Without waiting for a running task. The last worker of a killed launcher tidies up."""
    with contextlib.suppress(OSError):
        os.rmdir(scratch)
    os._exit(0)


def _when_idle(state: Any, release: Callable[[], None]) -> None:
    """A service runs for months, and others may want the GPU between its jobs."""
    was_idle = False
    while True:
        before = state.executed_count
        time.sleep(_IDLE_S)
        is_idle = state.executed_count == before and not state.executing_count
        if is_idle:
            if not was_idle:
                gc.collect()  # an idle process allocates too little to have its cycles collected
            with contextlib.suppress(Exception):  # the next task deals with a lost context
                release()
        was_idle = is_idle


async def _serve(orders: dict[str, Any], answer: TextIO, orphaned: threading.Event) -> None:
    import logging

    import dask.config
    from distributed import Worker

    from hybridsched.runtime import roster, vitals
    from hybridsched.runtime.machine import CPU, this_machine
    from hybridsched.runtime.placement import budget

    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # a job reports its own errors
    for_service, turns = orders["for_service"], orders["tasks_at_once"]
    dask.config.set(_CONFIG | _SERVICE_CONFIG if for_service else _CONFIG)
    lanes = dict.fromkeys((roster.LONG, roster.BRIEF), turns) if for_service else None
    machine = this_machine()
    machine.staging_threads = orders["staging_threads"]
    name = CPU if orders["kind"] == "cpu" else machine.require_gpus()[0]
    profile = machine.profile(name)
    memory_bytes = budget(orders["memory_share"] * machine.free_bytes(name), None)
    introduction = roster.introduction(profile, memory_bytes, for_service)
    worker = await Worker(
        orders["scheduler"],
        name=orders["name"],
        host=orders["host"],
        protocol=orders["protocol"],
        dashboard_address=f"{'127.0.0.1' if for_service else orders['host']}:0",
        nthreads=sum(lanes.values()) if lanes else turns,
        resources=lanes,
        metrics={vitals.KEY: vitals.start(name)},
        memory_limit=memory_bytes if name == CPU else machine.total_bytes,
        local_directory=orders["scratch"],
        death_timeout=20,
        startup_information={roster.KEY: lambda _: introduction},
    )
    sys.unraisablehook = _report_unraisable
    with answer:
        print("ready", file=answer)
    if for_service and name != CPU:
        release = machine.gpu(name).card.release_idle
        threading.Thread(target=_when_idle, args=(worker.state, release), daemon=True).start()
    finished = asyncio.ensure_future(worker.finished())
    while not (finished.done() or orphaned.is_set()):
        await asyncio.wait([finished], timeout=0.05)
    await worker.close(executor_wait=False)


def _report_unraisable(unraisable: Any) -> None:
    """Once a GPU's context is lost, CuPy's destructors all fail; the worker reports that once."""
    if unraisable.exc_type.__name__ not in ("CUDARuntimeError", "CUDADriverError"):
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    main()
