"""Runs a schedule of several tasks in this process, with a thread for each device."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array
from hybridsched.model.routine import part_of
from hybridsched.runtime.execution import join, new_output, run_task
from hybridsched.runtime.machine import this_machine
from hybridsched.scheduling.router import Schedule


class _Stopped(Exception):
    """Another thread failed, or the caller was interrupted."""


def run_schedule(
    schedule: Schedule, operands: Sequence[Array], out: Array, on_piece: OnPiece
) -> list[float]:
    """Returns each task's time."""
    run = _GraphRun(schedule, operands, out, on_piece)
    threads = [threading.Thread(target=run.work_for, args=(name,)) for name in schedule.devices]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        run.stop()
        for thread in threads:
            thread.join()
    if run.error is not None:
        raise run.error
    return run.actual_s


class _GraphRun:
    def __init__(
        self, schedule: Schedule, operands: Sequence[Array], out: Array, on_piece: OnPiece
    ) -> None:
        self._schedule, self._graph, self._on_piece = schedule, schedule.graph, on_piece
        self._arrays: dict[int, Any] = {**dict(enumerate(operands)), self._graph.result: out}
        self._producers = self._graph.producers()
        self._unfinished = {target: len(tasks) for target, tasks in self._producers.items()}
        self._partials: dict[int, Array] = {}
        self._changed = threading.Condition()
        self._stopped = False
        self.error: BaseException | None = None
        self.actual_s = [0.0] * len(schedule.routes)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def work_for(self, device: str) -> None:
        try:
            for number, route in enumerate(self._schedule.routes):
                if route.device.name == device:
                    self._run(number)
        except _Stopped:
            pass
        except BaseException as error:
            self.error = self.error or error
            self.stop()

    def _after_piece(self) -> None:
        if self._stopped:
            raise _Stopped
        if self._on_piece:
            self._on_piece()

    def _run(self, number: int) -> None:
        graph, route = self._graph, self._schedule.routes[number]
        task = graph.tasks[number]
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopped or not any(x in self._unfinished for x in task.sources)
            )
            if self._stopped:
                raise _Stopped
            if task.target not in self._arrays:
                shape = graph.shapes[task.target]
                self._arrays[task.target] = new_output(
                    route.device, shape, graph.dtype, route.stays
                )
        start = time.perf_counter()
        out = part_of(self._arrays[task.target], task.region)
        if task.is_partial:
            out = self._partials[number] = this_machine().pool.empty(out.shape, graph.dtype)
        inputs = [part_of(self._arrays[x], region) for x, region in zip(task.sources, task.regions)]
        run_task(task.operation, route.device, [*inputs, out], self._after_piece)
        self.actual_s[number] = time.perf_counter() - start
        with self._changed:
            self._unfinished[task.target] -= 1
            if self._unfinished[task.target] == 0:
                made = [i for i in self._producers[task.target] if i in self._partials]
                parts = ((graph.tasks[i].region, self._partials.pop(i)) for i in made)
                join(self._arrays[task.target], parts)
                del self._unfinished[task.target]
                self._changed.notify_all()
