"""Procedures on lazy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, priced
from hybridsched.cost.profile import Device, Kind
from hybridsched.planning.formulas.formula import Applied
from hybridsched.runtime.lazy.array import Lazy, interned, lazy
from hybridsched.runtime.moving import copy
from hybridsched.runtime.request import Options


def applied(work: Procedure, operands: Sequence[Any], options: Options) -> list[Lazy]:
    """A lazy array for each result."""
    inputs, lazies = tuple(map(lazy, operands)), []
    only = None if options.device == "auto" else cast(Kind, options.device)
    for number, (result, at) in enumerate(zip(work.results, work.offsets_bytes)):
        unpack = Unpack(result, at, work.shape[0]) if len(work.results) > 1 else None
        what = Applied(work, number, unpack, only, options.memory_limit)
        lazies.append(interned((what, *[x._token for x in inputs]), what, *result, inputs))
    return lazies


@dataclass(frozen=True)
class Unpack(Procedure):
    """One of the results that lie end to end in so many bytes."""

    result: Result
    offset_bytes: int
    whole_bytes: int
    name = "unpack"

    @property
    def results(self) -> tuple[Result, ...]:
        return (self.result,)

    @property
    def multiply_adds(self) -> int:
        return 0

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        nbytes = self.result.nbytes
        compute_s = device.profile.launch_s + 2 * nbytes / device.profile.memory_bytes_per_s
        return priced(self, device, arrays, [nbytes, nbytes], compute_s, 0)

    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        whole, out = arrays
        part = whole[self.offset_bytes : self.offset_bytes + self.result.nbytes]
        copy(out, part.view(out.dtype).reshape(out.shape))
