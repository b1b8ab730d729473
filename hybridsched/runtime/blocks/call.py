"""Block contractions bound to their operands' structures and places, to run again and again."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.blocks.structure import Structure
from hybridsched.model.dtypes import DType
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tree import path_from_pairs
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Blocked
from hybridsched.runtime.binding import Binding, Progress
from hybridsched.runtime.blocks.batch import Batch, Request, make_request
from hybridsched.runtime.blocks.report import block_report
from hybridsched.runtime.conversion import in_blocks
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options
from hybridsched.runtime.timeline import Timeline
from hybridsched.scheduling.router import Schedule


class BatchCall:
    """Called with all the networks' operands in a row; gives a result for each network."""

    def __init__(
        self, requests: Sequence[Request], options: Options, reused: bool, exact: bool
    ) -> None:
        devices = functools.partial(placement.usable_devices, options)
        self.batch = batch = Batch(requests, options, devices, reused)
        buffers = batch.buffers([each for request in requests for each in request.operands])
        work, expression = batch.work, batch.expression
        self.binding = Binding(work, expression, batch.dtype, buffers, None, options, exact)
        self.nbytes = work.nbytes
        if exact and (schedule := self.binding.schedule):  # so that a first run only has to load
            for task, route in zip(schedule.graph.tasks, schedule.routes):
                task.operation.routine(route.device, route.arrays)

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        return list(self.batch.results(self.binding(self.batch.buffers(operands), None)))


class BlockCall:
    """One network, with the methods of a dense `Call`."""

    def __init__(
        self,
        subscripts: str | Subscripts,
        operands: Sequence[Any],
        out: Any,
        options: Options,
        reused: bool = False,
        exact: bool = False,
    ) -> None:
        if out is not None:
            raise InputError("block tensors never change, so their contraction takes no out")
        inner = BatchCall([make_request(subscripts, operands, options)], options, reused, exact)
        self._batch, self._binding = inner.batch, inner.binding
        self.nbytes, self.dtype = inner.nbytes, inner.batch.dtype
        self.expression = inner.batch.networks[0].expression
        self.adjoints: dict[Hashable, Any] = {}
        self._subscripts, self._options, self.pairs = subscripts, options, inner.batch.paths[0]
        self._described = [
            (x._make, form, x.dtype) if isinstance(x, Blocked) else (None, x.shape, x.dtype)
            for x, form in zip(operands, inner.batch.networks[0].structures)
        ]

    def __call__(self, operands: Sequence[Any], out: Any, progress: Progress = None) -> Any:
        return self._batch.result(self._binding(self._batch.buffers(operands), None, progress))

    @property
    def schedule(self) -> Schedule | None:
        return self._binding.schedule

    def report(self) -> Report:
        return block_report(self._batch, *self._binding.last_run())

    def timeline(self) -> Timeline:
        return self._binding.timeline()

    def in_blocks(self, operands: Sequence[Any]) -> Sequence[Any]:
        if len(operands) != len(self._described):
            raise InputError(f"the plan takes {len(self._described)} operands, not {len(operands)}")
        if not any(isinstance(each, Blocked) for each in operands):
            raise InputError("the plan was made for block tensors, but no operand is one")
        return in_blocks(self._subscripts, operands)

    def for_operands(self, operands: Sequence[Any], out: Any) -> "BlockCall":
        """The same path, for any blocks and sizes."""
        return BlockCall(self._subscripts, operands, out, self._on_its_path(), exact=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._subscripts, self._described, self._on_its_path())

    def _on_its_path(self) -> Options:
        return replace(self._options, optimize=tuple(path_from_pairs(self.pairs)))


def _load(
    subscripts: str | Subscripts, described: Sequence[tuple[Any, Any, DType]], options: Options
) -> BlockCall:
    operands = [
        make(form, placement.Planned((form.size,), dtype))
        if isinstance(form, Structure)
        else placement.Planned(form, dtype)
        for make, form, dtype in described
    ]
    return BlockCall(subscripts, operands, None, options, exact=True)
