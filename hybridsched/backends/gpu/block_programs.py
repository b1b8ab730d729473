"""A block program loaded on a GPU: launched kernel by kernel at first, then as a CUDA graph."""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from hybridsched.backends.gpu import block_source
from hybridsched.backends.gpu.cuda import Card, Lane, array_at
from hybridsched.backends.gpu.engine import GpuEngine, OnPiece
from hybridsched.backends.gpu.launching import KernelLaunch, driver_overlaps
from hybridsched.model.blocks.program import FIRST_OPERAND, THIN, BlockProgram
from hybridsched.model.dtypes import DType

_ONE_BYTES = 16


@functools.cache
def _overlaps(cores: int) -> bool:
    return cores >= 90 and driver_overlaps()


@functools.cache
def _kernel(card: Card, kernel: int, dtype: DType, cores: int) -> tuple[Any, int, int]:
    source = block_source.render(kernel, dtype, cores, _overlaps(cores))
    function = cupy.RawKernel(source.text, "run", options=("--std=c++17",))
    if source.shared_bytes:
        function.max_dynamic_shared_size_bytes = source.shared_bytes
    return function, source.threads, source.shared_bytes


class GpuBlockProgram:
    """Called with the operands and then the output, each a NumPy array or one on this GPU.

    Kernels find their buffers through a list on the GPU, so one graph serves any addresses.
    """

    def __init__(self, program: BlockProgram, engine: GpuEngine) -> None:
        self._engine, self._card = engine, engine.card
        self._dtype, self._rooms = program.dtype, program.rooms
        self._workspace_bytes = max(program.workspace_bytes, len(program.rooms))
        head_bytes = _ONE_BYTES + 8 * (FIRST_OPERAND + program.operands)
        self._listed: list[int] = []
        self._graph: Any = None
        self._runs = 0
        card, cores = engine.card, block_source.tensor_cores(engine.card.capability)
        with card.current():
            self._memory = card.allocate_table(head_bytes + program.words.nbytes)
            self._one = self._memory.ptr
            buffers, table = self._one + _ONE_BYTES, self._one + head_bytes
            card.write(self._one, np.ones(1, program.dtype))
            card.write(table, program.words)
            self._launches = []
            for number, x in enumerate(program.launches):
                function, threads, shared_bytes = _kernel(card, x.kernel, program.dtype, cores)
                places = x.place, x.rows, x.depth, x.scratch, program.scratch_offset_bytes
                shape = function.kernel.ptr, x.tiles, threads, shared_bytes
                # Tiles that start early crowd on the first multiprocessors that come free.
                overlaps = number > 0 and x.kernel == THIN and _overlaps(cores)
                self._launches.append(KernelLaunch(*shape, (buffers, table, *places), overlaps))

    def __call__(self, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        card = self._card
        with card.current():
            workspace = card.allocate(self._workspace_bytes) if self._workspace_bytes else None
            try:
                if self._rooms:
                    self._run_through_rooms(arrays, workspace)
                else:
                    self._launch([each.data.ptr for each in arrays], workspace)
            finally:
                card.compute.stream.synchronize()
        if on_piece:
            on_piece()

    def queue(self, addresses: list[int]) -> Any:
        """Launch one without rooms, within `GpuEngine.computing`. Keep what it gives until then."""
        workspace = self._card.allocate(self._workspace_bytes) if self._workspace_bytes else None
        self._launch(addresses, workspace)
        return workspace

    def _run_through_rooms(self, arrays: Sequence[Any], workspace: Any) -> None:
        rooms, transfers = self._rooms, self._engine.transfers
        stream, output = self._card.compute.stream, len(arrays) - 1
        addresses = [
            workspace.ptr + rooms[i] if i in rooms else x.data.ptr for i, x in enumerate(arrays)
        ]
        try:
            for i, array in ((i, arrays[i]) for i in rooms if i != output and arrays[i].size):
                if isinstance(array, np.ndarray):
                    transfers.upload(array, addresses[i], self._dtype)
                else:
                    with stream:
                        room = array_at(workspace + rooms[i], array.shape, self._dtype)
                        cupy.copyto(room, array, casting="unsafe")
            stream.wait_event(transfers.uploaded())
            self._launch(addresses, workspace)
            if output in rooms:
                stream.synchronize()
                transfers.download(arrays[output], workspace.ptr + rooms[output], self._dtype)
        except BaseException:
            transfers.drain()  # nothing may still use the workspace when it is let go
            raise

    def _launch(self, addresses: list[int], workspace: Any) -> None:
        card = self._card
        listed = [addresses[-1], 0 if workspace is None else workspace.ptr, self._one]
        listed += addresses[:-1]
        with card.launching:
            if listed != self._listed:
                card.write(self._one + _ONE_BYTES, np.array(listed, np.int64))
                self._listed = listed
            self._runs += 1
            if self._graph is None and self._runs > 1 and self._launches:
                self._graph = card.record(self._queue)
            if self._graph is None:
                self._queue(card.compute)
            else:
                self._graph.launch(card.compute.stream)

    def _queue(self, lane: Lane) -> None:
        for launch in self._launches:
            launch(lane.stream.ptr)
