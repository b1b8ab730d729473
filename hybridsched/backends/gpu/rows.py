"""Makes the rows of many matrices orthogonal on one GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from cupy.cuda import runtime

from hybridsched.backends.gpu.cuda import Card, compile_kernel
from hybridsched.backends.gpu.engine import GpuEngine
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.host_memory import Array
from hybridsched.model.blocks import rows as layout
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.moves import expand
from hybridsched.model.blocks.rows import COUNT, LENGTH, PITCH, ROWS, Picks, Rows, gpu_lanes
from hybridsched.model.blocks.stacks import Floats

_THREAD_BYTES = 2 * 8 * layout.GPU_LANE_DOUBLES  # of shared memory
_STATIC_BYTES = 40  # for each thread too
_COPY_THREADS, _COPIED_ELEMENTS, _MOST_SHARES = 256, 2048, 256
_EVENNESS = 3  # no thread block should take more than this share of the launch's time


def threads_on(card: Card) -> int:
    """In a thread block, whose registers must hold the longest row."""
    fitting = card.shared_bytes // (_THREAD_BYTES + _STATIC_BYTES)
    return min(1 << (fitting.bit_length() - 1), 512)


@functools.cache
def _kernel(card: Card, parts: int, name: str) -> Any:
    constants = {key: value for key, value in vars(layout).items() if key.isupper()}
    constants |= {"PARTS": parts, "THREADS": threads_on(card)}
    sources = ["boxes.cu", "jacobi.cu"] if name == "orthogonalise" else ["boxes.cu"]
    kernel = compile_kernel(name, constants, sources)
    if name == "orthogonalise":
        kernel.max_dynamic_shared_size_bytes = threads_on(card) * _THREAD_BYTES
    return kernel


class GpuRows:
    """The workspace of some `Rows`. Each method has ended on the GPU when it returns."""

    def __init__(self, rows: Rows, engine: GpuEngine) -> None:
        self._rows, self._card = rows, engine.card
        self.workspace = engine.empty((rows.size,), np.dtype(float))

    def gather(self, tensor: Any, boxes: Ints, factors: Floats) -> None:
        with self._card.current():
            stream = self._card.compute.stream.ptr
            runtime.memsetAsync(self.workspace.data.ptr, 0, self.workspace.nbytes, stream)
        self._copy("gather", boxes, [factors], [tensor])

    def orthogonalise(self, share: float) -> Floats:
        """Gives the workspace's head."""
        rows, threads, head = self._rows, threads_on(self._card), np.empty(self._rows.head)
        seats = _seats(rows, threads, self._card.multiprocessors)
        tables = [seats, np.array([share]), np.zeros(len(rows.table) + 1, np.int64)]
        shape = len(seats), threads, threads * _THREAD_BYTES
        self._launch("orthogonalise", shape, tables, [], head)
        return head

    def scatter(self, picks: Picks, isometry: Any, adjoint: Any) -> None:
        tables = [picks.rows, picks.factors, picks.scales]
        self._copy("scatter", picks.boxes, tables, [isometry, adjoint])

    def _copy(self, name: str, boxes: Ints, tables: list[Array], arrays: list[Any]) -> None:
        elements = int(boxes[:, COUNT] @ boxes[:, LENGTH]) // max(len(boxes), 1)
        shares = min(elements // _COPIED_ELEMENTS + 1, _MOST_SHARES)
        rest = [*[each.data.ptr for each in arrays], shares]
        self._launch(name, (len(boxes) * shares, _COPY_THREADS, 0), [boxes, *tables], rest)

    def _launch(
        self,
        name: str,
        shape: tuple[int, int, int],
        tables: Sequence[Array],
        rest: Sequence[int],
        head: Floats | None = None,
    ) -> None:
        """A kernel takes the workspace, the matrices, its own tables and then the `rest`."""
        card, starts, tables = self._card, [0], [self._rows.table, *tables]
        for each in tables:
            starts.append(starts[-1] + (each.nbytes + 15) // 16 * 16)
        packed = np.empty(starts.pop(), np.uint8)
        for each, start in zip(tables, starts):
            packed[start : start + each.nbytes] = each.reshape(-1).view(np.uint8)
        with card.current():
            memory = card.allocate(packed.nbytes)
            arguments = [self.workspace.data.ptr, *[memory.ptr + x for x in starts], *rest]
            function = _kernel(card, self._rows.parts, name).kernel.ptr
            try:
                card.write(memory.ptr, packed)
                if shape[0]:
                    KernelLaunch(function, *shape, arguments, False)(card.compute.stream.ptr)
                if head is not None:
                    card.read(self.workspace.data.ptr, head)
            finally:
                card.compute.stream.synchronize()


@functools.lru_cache(maxsize=1024)
def _seats(rows: Rows, threads: int, multiprocessors: int) -> Ints:
    """A team must fit the card at once, and is kept to half of it in case some is withheld."""
    n, lanes = rows.table[:, ROWS], gpu_lanes(rows.table[:, PITCH])
    height = threads // lanes
    meetings = np.where(n <= 2 * height, 1, (n + height - 1) // height // 2 + 1)
    steps = n * meetings
    wanted = np.ceil(steps * (_EVENNESS * multiprocessors / steps.sum()))
    turns = np.ceil(meetings / np.minimum(wanted, max(multiprocessors // 2, 1)))
    teams = np.ceil(meetings / turns).astype(np.int64)
    matrix, rank = expand(np.zeros_like(teams), teams)
    return np.stack((matrix, rank, teams[matrix], lanes[matrix]), axis=1).astype(np.int32)
