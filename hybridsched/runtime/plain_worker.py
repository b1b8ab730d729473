"""Runs on a Dask worker that we did not start, and finds the devices that it can be.

Dask imports this on the worker's event loop, so the heavy imports wait for a thread.
"""

import asyncio
import sys
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import Scheduler, Worker

_GPU_THREADS = 2  # one task's inputs travel while another computes
_SHARE_OF_LIMIT = 0.7  # Dask pauses a worker at 0.8 of its limit
_TASKS_SHARE = 2 / 3  # the rest is for results that wait


@dataclass(frozen=True)
class Share:
    gpu: str | None
    """This process's name for it."""
    store_bytes: int
    """What each of the worker's devices may hold between tasks."""


shares: dict[str, Share] = {}
"""By address, since several workers may be threads of one process."""


async def visible_gpus() -> list[str]:
    """Those that this worker could take, the preferred one first."""

    def find() -> list[str]:
        from hybridsched.runtime.roster import gpu_identities

        # dask-cuda shows each worker every GPU, with its own first.
        return gpu_identities()[: 1 if "dask_cuda" in sys.modules else None]

    return await asyncio.to_thread(find)


async def settle(position: int | None, dask_worker: Worker) -> dict[str, Any]:
    """Calibrate if need be, and give the introduction. `position` is among the visible GPUs."""
    return await asyncio.to_thread(_settle, position, dask_worker)


def _settle(position: int | None, worker: Worker) -> dict[str, Any]:
    from hybridsched.runtime import hardware, roster
    from hybridsched.runtime.machine import CPU, this_machine
    from hybridsched.runtime.placement import SHARE_OF_FREE, budget

    machine, threads, devices = this_machine(), worker.state.nthreads, []
    gpu = None if position is None else f"gpu{position}"
    problem = hardware.find_gpus().problem or "another worker has taken each GPU that it sees"
    if gpu is not None:
        try:
            machine.gpu(gpu).card.check()
            memory_bytes = budget(SHARE_OF_FREE["gpu"] * machine.free_bytes(gpu), None)
            devices.append(roster.offer(machine.profile(gpu), memory_bytes))
        except Exception as error:  # a broken CUDA set-up fails in many ways; all mean the CPU
            gpu, problem = None, f"CUDA failed ({type(error).__name__}: {error})"
    room = SHARE_OF_FREE["cpu"] * machine.free_bytes(CPU)
    limit = worker.memory_manager.memory_limit
    is_alone = not Scheduler._instances  # otherwise the process is the user's own
    if limit:
        used = psutil.Process().memory_info().rss * is_alone
        room = min(room, max(_SHARE_OF_LIMIT * limit - used, limit / 16))
    if is_alone:
        machine.keep_to(gpu, problem, limit)
    # Each device has two tasks in flight, and a GPU's must never wait for a thread.
    spare = (threads - _GPU_THREADS) // 2 if gpu else threads
    count = min(spare, max(max(machine.cores, threads) // machine.cpu.team.threads, 1))
    if count > 0:
        memory_bytes = budget(_TASKS_SHARE * room / min(threads, 2 * count), None)
        devices += [roster.offer(machine.profile(CPU), memory_bytes)] * count
    shares[worker.address] = Share(gpu, int((1 - _TASKS_SHARE) * room / len(devices)))
    return roster.plain_introduction(devices, None if gpu else problem)
