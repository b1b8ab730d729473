"""Waves of block steps, and a way to queue them all on a GPU before waiting once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hybridsched.model.blocks.program import BlockProgram
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.call import BatchCall
from hybridsched.runtime.blocks.copying import load_program
from hybridsched.runtime.machine import this_machine


class Wave(NamedTuple):
    call: BatchCall
    sources: list[Any]
    """The keys of its operands among the buffers."""
    results: list[Any]
    places: list[tuple[int, int, tuple[int]]]
    """Each result's start, end and shape."""


class Queued:
    """Python's work for a wave then passes while the one before runs."""

    def __init__(self, waves: Sequence[Wave], programs: Sequence[BlockProgram], gpu: str) -> None:
        self._waves, self.gpu, self._dtype = waves, gpu, programs[0].dtype
        self._programs: list[Any] = [load_program(each, gpu) for each in programs]

    @classmethod
    def of(cls, waves: Sequence[Wave]) -> "Queued | None":
        """None unless each is one program on the same GPU, which finds all its arrays there."""
        programs, gpus = [], set()
        for wave in waves:
            schedule = wave.call.binding.schedule
            if schedule is None or len(schedule.routes) > 1:
                return None
            route = schedule.routes[0]
            program = schedule.graph.tasks[0].operation.routine(route.device, route.arrays)
            if route.device.kind != "gpu" or not isinstance(program, BlockProgram) or program.rooms:
                return None
            programs.append(program)
            gpus.add(route.device.name)
        return cls(waves, programs, gpus.pop()) if len(gpus) == 1 else None

    def __call__(self, leaves: Sequence[Any]) -> Any:
        """The last wave's buffer."""
        engine, size = this_machine().gpu(self.gpu), self._dtype.itemsize
        held = [flat.array_in(each, self.gpu) for each in leaves]  # until the kernels have ended
        addresses: dict[Any, int] = {i: each.data.ptr for i, each in enumerate(held)}
        with engine.computing():
            for (_, sources, results, places), program in zip(self._waves, self._programs):
                start = (whole := engine.empty((places[-1][1],), self._dtype)).data.ptr
                held += whole, program.queue([*[addresses[x] for x in sources], start])
                addresses.update(zip(results, [start + place[0] * size for place in places]))
        return whole
