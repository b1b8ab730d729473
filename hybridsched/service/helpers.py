"""Starts helper processes as they are needed, and kills those that overrun."""

import asyncio
import contextlib
import pickle
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from hybridsched.errors import ClusterError, HybridschedError, LimitError
from hybridsched.model.units import GIB, MIB, format_seconds
from hybridsched.runtime.hardware import usable_cores
from hybridsched.runtime.launcher import python_command
from hybridsched.service import helper

Answer = TypeVar("Answer")

_IDLE_HELPERS, _BLOATED_BYTES = 2, GIB
_START_S = 120.0


class Helpers:
    """Quick calls have turns of their own, so that they never wait for long searches."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        slow = min(max(usable_cores() // 4, 2), 8)
        self._turns = {True: asyncio.Semaphore(4), False: asyncio.Semaphore(slow)}

    async def call(
        self, function: Callable[..., Answer], *arguments: Any, limit_s: float, is_quick: bool
    ) -> Answer:
        async with self._turns[is_quick]:
            try:
                answer = await self._try((function, arguments), limit_s)
            except (OSError, EOFError):  # an idle one may have been killed
                try:
                    await self.close()
                    answer = await self._try((function, arguments), limit_s)
                except (OSError, EOFError):
                    raise ClusterError("the process that read the job died twice") from None
        if isinstance(answer, HybridschedError):
            raise answer
        return answer

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _try(self, call: object, limit_s: float) -> Any:
        process = self._idle.pop() if self._idle else await _start()
        try:
            async with asyncio.timeout(limit_s):
                answer = await _ask(process, call)
        except BaseException as error:
            await _kill(process)
            if isinstance(error, TimeoutError):
                raise LimitError(
                    f"reading and planning the job took more than {format_seconds(limit_s)} "
                    "(max-planning); give optimize='greedy' or a path"
                ) from None
            raise
        if len(self._idle) < _IDLE_HELPERS and _is_lean(process):
            self._idle.append(process)
        else:
            await _kill(process)
        return answer


async def _start() -> Process:
    """It has answered once, so that its imports count against no job."""
    command, environment = python_command(helper.__name__)
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=PIPE,
        stdout=PIPE,
        env={**environment, "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,
        limit=4 * MIB,
    )
    try:
        await asyncio.wait_for(_ask(process, (int, ())), _START_S)
    except BaseException:
        await _kill(process)
        raise
    return process


async def _ask(process: Process, call: object) -> Any:
    assert process.stdin is not None and process.stdout is not None
    question = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
    process.stdin.write(helper.LENGTH.pack(len(question)) + question)
    await process.stdin.drain()
    (length,) = helper.LENGTH.unpack(await process.stdout.readexactly(helper.LENGTH.size))
    answer = await process.stdout.readexactly(length)
    return await asyncio.to_thread(pickle.loads, answer)


def _is_lean(process: Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process.pid).memory_info().rss < _BLOATED_BYTES
    return False


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    assert process.stdin is not None
    process.stdin.close()
    await process.communicate()  # it is not reaped while its pipe holds data
