"""Block contractions that leave nothing to route: the side is given, and memory is ample.

In a solver's loop, whose sizes keep changing, this halves the time of planning.
"""

import functools
from collections.abc import Sequence
from typing import Any

from hybridsched.cost.operation import HOST
from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.errors import MemoryLimitError
from hybridsched.model.blocks.program import BlockProgram
from hybridsched.model.subscripts import Subscripts
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, reach
from hybridsched.runtime.binding import Progress
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.batch import Batch, make_request
from hybridsched.runtime.blocks.call import BlockCall
from hybridsched.runtime.blocks.copying import load_program
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.meter import metered
from hybridsched.runtime.request import Options

_SHARE_OF_FREE = 1 / 32  # so that many threads may run at once without taking turns
_UNCALIBRATED_MULTIPLY_ADDS = 2**17


def direct_call(
    subscripts: str | Subscripts, operands: Sequence[Any], options: Options
) -> "DirectCall | BlockCall":
    """For resident block tensors of one dtype, a forced side and no memory limit."""
    machine, home = this_machine(), HOST
    devices = functools.partial(placement.usable_devices, options)
    batch = Batch([make_request(subscripts, operands, options)], options, devices, reused=False)
    work, profile = batch.work, NOMINAL_CPU
    if options.device == "gpu":
        home = flat.home_of([each._data for each in operands])
        home = machine.require_gpus()[0] if home == HOST else home
    name = CPU if home == HOST else home
    if home != HOST or work.multiply_adds > _UNCALIBRATED_MULTIPLY_ADDS:
        profile = machine.profile(name)
    if work.multiply_adds and (tiling := work.tiling(profile)):
        nbytes = tiling.nbytes + work.shape[0] * work.dtype.itemsize
        nbytes += sum([each._data.nbytes for each in operands])
        if nbytes <= _SHARE_OF_FREE * machine.free_bytes(name, nbytes):
            return DirectCall(batch, tiling.program(len(operands)), home, subscripts, options)
    return BlockCall(subscripts, operands, None, options)


class DirectCall:
    def __init__(
        self,
        batch: Batch,
        program: BlockProgram,
        home: str,
        subscripts: str | Subscripts,
        options: Options,
    ) -> None:
        self._batch, self._home, self._request = batch, home, (subscripts, options)
        self._run = metered("contraction", load_program(program, home))
        self.nbytes = batch.work.nbytes

    def __call__(self, operands: Sequence[Any], out: None, progress: Progress = None) -> Any:
        batch, home = self._batch, self._home
        try:
            arrays = [reach(each, home, True) for each in batch.buffers(operands)]
            arrays.append(flat.empty(home, batch.work.shape[0], batch.dtype))
            self._run(arrays, None)
        except MemoryLimitError:  # the room that was counted on is gone
            subscripts, options = self._request
            return BlockCall(subscripts, operands, None, options)(operands, None, progress)
        return batch.result(Resident(home, arrays[-1]))
