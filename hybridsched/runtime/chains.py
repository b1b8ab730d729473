"""Runs the links of a chain on one device of this process."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends import tracing
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.cost.predict import PYTHON_S
from hybridsched.model.bounds import region_from
from hybridsched.model.reader import Reader
from hybridsched.model.routine import part_of
from hybridsched.planning.chain import Chain, Fitted, Use
from hybridsched.runtime.arrays import folded
from hybridsched.runtime.machine import this_machine


class ChainRun:
    """Called with the inputs and then the output."""

    def __init__(self, chain: Chain, fitted: Fitted) -> None:
        machine, device = this_machine(), fitted.device
        self._chain, self._fitted, self._on_gpu = chain, fitted, device.kind == "gpu"
        self._engine: Any = machine.gpu(device.name) if self._on_gpu else machine.cpu
        owner: Any = machine.gpu(device.name) if self._on_gpu else machine.pool
        self._empty = owner.empty

    def __call__(self, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        chain, fitted, (*inputs, out) = self._chain, self._fitted, arrays
        for i in fitted.staged:
            host, inputs[i] = inputs[i], self._empty(inputs[i].shape, inputs[i].dtype)
            self._engine.upload(host, inputs[i])
        if fitted.packed:
            self._pack(inputs)
        scratch = self._empty((chain.scratch,), chain.dtype) if chain.scratch else None
        made = self._empty(chain.shape, chain.dtype) if fitted.makes_output else out
        wholes = [*inputs, scratch, made]
        if fitted.demand.total_s > PYTHON_S * len(chain.links):
            self._run(wholes, on_piece, may_queue=False)
        else:  # short links are neither timed one by one nor, on a GPU, waited for
            with (
                _as_one_span(),
                self._engine.computing() if self._on_gpu else contextlib.nullcontext(),
            ):
                self._run(wholes, on_piece, may_queue=self._on_gpu)
        if fitted.makes_output:
            self._engine.download(made, out)

    def _pack(self, inputs: list[Any]) -> None:
        small, dtype = [inputs[i] for i in self._fitted.packed], self._chain.dtype
        shape = (sum([each.size for each in small]),)
        host = this_machine().pool.empty(shape, dtype, self._engine.pin)
        np.concatenate(small, axis=None, out=host)
        whole, start = self._empty(shape, dtype), 0
        self._engine.upload(host, whole)
        for i, each in zip(self._fitted.packed, small):
            inputs[i] = type(whole)(each.shape, dtype, whole.data + start)
            start += each.nbytes

    def _run(self, wholes: Sequence[Any], on_piece: OnPiece, may_queue: bool) -> None:
        runs, device, links = dict[int, Any](), self._fitted.device, self._chain.links

        def run_links(first: int, stop: int) -> None:
            for (work, uses), planned in zip(links[first:stop], self._fitted.arrays[first:stop]):
                if (run := runs.get(id(planned))) is None:
                    run = runs[id(planned)] = self._engine.prepare(work.routine(device, planned))
                views = [_view(wholes[use.array], use) for use in uses]
                if may_queue and run.can_queue:
                    run.queue(views)
                else:
                    run(views, on_piece)

        done = 0
        for first, summed in self._fitted.sums.items():
            run_links(done, first)
            done = first + len(summed.problem.summands)
            uses = [x for link in links[first:done] for x in link.uses[:-1]]
            views = [_view(wholes[x.array], x) for x in (*uses, links[first].uses[-1])]
            apart = functools.partial(run_links, first, done)
            self._engine.run_sum(
                summed.problem, views, links[first].work.adds, summed.saving_s, apart
            )
        run_links(done, len(links))


@contextlib.contextmanager
def _as_one_span() -> Iterator[None]:
    spans, tracing.active.spans, start_s = tracing.active.spans, None, perf_counter()
    try:
        yield
    finally:
        tracing.active.spans = spans
        tracing.note("compute", start_s)


def _view(array: Any, use: Use) -> Any:
    _, shape, offset, axes, bounds = use
    if offset is not None:
        array = array[offset : offset + math.prod(shape)].reshape(shape)
    if axes is not None:
        array = array.folded(axes) if isinstance(array, Reader) else folded(array, axes)
    return array if bounds is None else part_of(array, region_from(bounds))
