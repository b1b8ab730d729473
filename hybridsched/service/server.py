"""Starts the service's parts, keeps them going, and stops them in order."""

import asyncio
import contextlib
import functools
import gc
import logging
import logging.handlers
import signal
import sys
import threading
import warnings
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import threadpoolctl

import hybridsched
from hybridsched.model.units import MIB
from hybridsched.runtime.hosting import Host
from hybridsched.runtime.launcher import Workers
from hybridsched.service import dashboard, metrics
from hybridsched.service.api import make_app
from hybridsched.service.asgi import Exchange
from hybridsched.service.intake import Intake
from hybridsched.service.jobs import Jobs
from hybridsched.service.records import DeviceInfo, ServiceInfo, Viewer
from hybridsched.service.runs import Plant
from hybridsched.service.scheduler import ServiceScheduler
from hybridsched.service.settings import Settings
from hybridsched.service.shortcut import Shortcut
from hybridsched.service.state import State

_ROLL_S, _TEND_S, _LAST_ANSWERS_S = 0.1, 1.0, 0.5
_SWITCH_S = 0.001  # a thread that plans must not keep the interpreter from requests for long
_LIMITS = "max_upload max_unpacked max_tensors max_planning max_queued memory retention"

_log = logging.getLogger("hybridsched.service")


class Started(NamedTuple):
    url: str
    scheduler: str
    workers: list[str]
    gpu_problem: str | None


def serve(settings: Settings, tell: Callable[[Started], None]) -> None:
    """Until SIGINT or SIGTERM. It takes over the process's settings and its main thread."""
    workers = Workers(settings.cpu_workers, settings.gpus, settings.profiles)
    threadpoolctl.threadpool_limits(1)  # the cores are the workers'
    sys.setswitchinterval(_SWITCH_S)
    warnings.filterwarnings("ignore", "Sending large graph")
    asyncio.run(_until_signal(_run(settings, workers, tell)))


async def _until_signal(work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _run(settings: Settings, workers: Workers, tell: Callable[[Started], None]) -> None:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # a job reports its own errors
    async with contextlib.AsyncExitStack() as stack:
        scheduler = ServiceScheduler(settings)
        stack.push_async_callback((state := State(settings.state)).close)
        _log_to(state.folder / "service.log")
        for root in (each for each in settings.roots if not each.is_dir()):
            _log.warning("the root %s is no folder, so no job can name a file in it", root)
        await stack.enter_async_context(scheduler)
        stack.push_async_callback(asyncio.to_thread, workers.stop)
        joining = asyncio.ensure_future(_start_workers(workers, scheduler, state))
        stack.callback(joining.cancel)
        host = await asyncio.to_thread(Host, scheduler.address)
        stack.push_async_callback(asyncio.to_thread, host.close)
        plant = Plant(settings, state, host)
        stack.push_async_callback(plant.helpers.close)
        jobs, shortcut = Jobs(plant), Shortcut(settings.in_server, settings.max_planning)
        stack.push_async_callback(jobs.close)
        intake = Intake(plant, jobs, shortcut)
        dashboard.install(scheduler, jobs)
        metrics.install(scheduler, jobs)
        describe = functools.partial(_describe, plant, scheduler.address)
        scheduler.gate.api = make_app(state, jobs, intake, describe)
        stack.push_async_callback(_close_gate, scheduler)

        async def call_roll() -> None:
            if {x.address for x in scheduler.running} != {x.address for x in host.members}:
                await asyncio.to_thread(host.call_roll)
                jobs.admit()

        chores = {call_roll: _ROLL_S, jobs.tend: _TEND_S, scheduler.gate.expel: _TEND_S}
        for action, pause_s in chores.items():
            stack.callback(asyncio.create_task(_repeat(action, pause_s)).cancel)
        names = await joining
        await call_roll()
        plant.has_own_workers.set()
        jobs.admit()
        await shortcut.warm_up()  # after the workers, whose calibration it would disturb
        gc.freeze()  # or each full collection walks through all that was imported
        _log.info("serving at %s", scheduler.url)
        tell(Started(scheduler.url, scheduler.address, names, workers.gpu_problem))
        await scheduler.finished()


async def _start_workers(workers: Workers, scheduler: ServiceScheduler, state: State) -> list[str]:
    place = scheduler.address, scheduler.own_address
    names = await asyncio.to_thread(workers.start, *place, for_service=True, scratch=state.scratch)
    threading.Thread(target=workers.keep, name="hybridsched-keeper", daemon=True).start()
    return names


async def _repeat(action: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        try:
            await action()
        except Exception:  # the next round may do better, and no job should wait for ever
            _log.exception("%s failed", action.__name__)
        await asyncio.sleep(pause_s)


async def _close_gate(scheduler: ServiceScheduler) -> None:
    """A client whose request is cut off repeats it after the restart."""
    scheduler.gate.api = None
    if Exchange.tasks:
        _, late = await asyncio.wait(Exchange.tasks, timeout=_LAST_ANSWERS_S)
        for task in late:
            task.cancel()
        await asyncio.gather(*late, return_exceptions=True)


def _describe(plant: Plant, scheduler: str, viewer: Viewer) -> ServiceInfo:
    devices = (member.device for member in plant.host.members)
    return ServiceInfo(
        version=hybridsched.__version__,
        user=viewer.name,
        is_admin=viewer.is_admin,
        scheduler=scheduler,
        devices=[
            DeviceInfo(name=x.name, kind=x.kind, model=x.profile.model, memory_bytes=x.memory_bytes)
            for x in devices
        ],
        limits={name: getattr(plant.settings, name) for name in _LIMITS.split()},
    )


def _log_to(path: Path) -> None:
    """Warnings go to standard error too."""
    logging.raiseExceptions = False  # a full disk is reported where it matters
    file = logging.handlers.RotatingFileHandler(path, "a", 16 * MIB, 1, "utf-8", delay=True)
    console, logger = logging.StreamHandler(), logging.getLogger("hybridsched")
    console.setLevel(logging.WARNING)
    for handler in (file, console):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
