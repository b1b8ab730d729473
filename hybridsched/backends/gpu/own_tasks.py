"""Runs a workload's own task on one GPU."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from hybridsched.backends.gpu import cublas
from hybridsched.backends.gpu.bench import GpuBench
from hybridsched.backends.gpu.cuda import new_event
from hybridsched.backends.gpu.engine import GpuEngine, OnPiece
from hybridsched.backends.gpu.timeline import Timeline
from hybridsched.backends.host_memory import Array
from hybridsched.model.filler import Filler
from hybridsched.model.program import Gemm, Loop
from hybridsched.model.routine import Region
from hybridsched.model.task import Item, Task, Value

_turns: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)
"""By GPU. Tasks that queued their kernels at once would end together, and then both upload."""


def run_task(
    engine: GpuEngine, task: Task, inputs: Sequence[Any], workspace_bytes: int, on_piece: OnPiece
) -> Array:
    """The next task may queue its kernels while these still run."""
    card, stream = engine.card, engine.card.compute.stream
    context = GpuContext(engine, engine.empty((workspace_bytes,), np.dtype(np.uint8)), on_piece)
    with card.current():
        timeline = Timeline(card)
        try:
            with _turns[card.index], stream:
                start = timeline.mark(stream)
                terms = cupy.ascontiguousarray(task.on_gpu(context, *inputs))
                timeline.end("compute", start, stream)
            timeline.deliver()  # which waits for the end of the span
        except BaseException:
            new_event(stream).synchronize()  # nothing may use the workspace when it is let go
            raise
    on_host = np.empty(terms.shape, terms.dtype)
    engine.download(terms, on_host)
    return on_host


def run_filler(
    engine: GpuEngine, filler: Filler, region: Region, out: Any, on_piece: OnPiece
) -> None:
    """On a bench's stream, so that no other task is handed its temporaries while they are read."""
    with GpuBench(engine, out.dtype, on_piece, False) as bench:
        room = out if bench.holds(out) else bench.empty(out.shape)
        with bench.lent() as handle:
            filler.on_gpu(GpuContext(engine, bench.empty((0,)), on_piece, handle), region, room)
        bench.deliver(room, out)


class GpuContext:
    threads = 1

    def __init__(
        self, engine: GpuEngine, workspace: Any, on_piece: OnPiece, handle: int | None = None
    ) -> None:
        self.workspace, self._engine = workspace, engine
        self._handle = handle or engine.card.compute.handle
        self._check = on_piece or (lambda: None)

    def load(self, source: Any, room: Any) -> None:
        self._check()
        if isinstance(source, cupy.ndarray):
            cupy.copyto(room, source, casting="unsafe")
        else:
            self._engine.upload(source, room)

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        self._check()
        (rows, depth), columns, card = a.shape, b.shape[1], self._engine.card
        if b.shape[0] != depth or out.shape != (rows, columns):
            raise ValueError(f"a product of {a.shape} and {b.shape} does not make {out.shape}")
        if not (a.dtype == b.dtype == out.dtype and out.flags.c_contiguous):
            raise ValueError("a product needs one dtype throughout, and `out` in C order")
        left, right = ([stride // out.itemsize for stride in x.strides] for x in (a, b))
        gemm = Gemm(
            m=Loop(rows, left[0], 0, columns),
            n=Loop(columns, 0, right[1], 1),
            k=Loop(depth, left[1], right[0], 0),
            batch=(),
        )
        product = cublas.product(gemm, out.dtype)
        with card.launching:
            product(self._handle, a.data.ptr, b.data.ptr, out.data.ptr, False)

    def map(self, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        values = []
        for item in items:
            self._check()
            values.append(function(item))
        return values
