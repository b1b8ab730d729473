"""Permutations on CPU cores: NumPy's copy where runs are long, else a compiled tiled loop."""

import functools

import numpy as np

from hybridsched.backends import host_memory, native
from hybridsched.backends.cpu.blas import run_on_blas_threads
from hybridsched.backends.host_memory import Array
from hybridsched.backends.threads import LEAST_SHARED_BYTES, Team
from hybridsched.backends.tiles import tile
from hybridsched.model.program import Loop
from hybridsched.model.units import KIB

_LONG_RUN_BYTES = 512
_TILE_ELEMENTS = 1024  # source, destination and offsets stay in the first-level cache
_LEAST_TILED_BYTES = 128 * KIB
_BYTES_PER_THREAD = 512 * KIB
_STEP_TILES = 32


def permute(loops: tuple[Loop, ...], source: Array, destination: Array, team: Team) -> None:
    """The arrays have one axis for each loop."""
    inner, itemsize = loops[-1], source.itemsize
    long_runs = inner.a == inner.c == 1 and inner.extent * itemsize >= _LONG_RUN_BYTES
    compiled = None if long_runs or source.nbytes < _LEAST_TILED_BYTES else native.loops()
    if compiled is None or itemsize not in compiled.permute:
        host_memory.copy(destination, source, team)
        return
    loop, (origins, elements) = compiled.permute[itemsize], _tables(loops)
    threads = min(source.nbytes // _BYTES_PER_THREAD, team.threads)
    lists = (origins.ctypes.data, len(origins), elements.ctypes.data, len(elements))
    job = np.array([destination.ctypes.data, source.ctypes.data, *lists, _STEP_TILES, 0], np.uint64)
    if threads < 2 or not run_on_blas_threads(loop, job.ctypes.data, threads):
        helpers = threads if source.nbytes >= LEAST_SHARED_BYTES else 1
        team.run(loop, [job.ctypes.data] * helpers)


@functools.lru_cache(maxsize=128)
def _tables(loops: tuple[Loop, ...]) -> tuple[Array, Array]:
    """Read and write offsets of each tile, and of each element in a tile."""
    tiling = tile(loops, _TILE_ELEMENTS)
    both = [loop.a for loop in loops], [loop.c for loop in loops]
    origins = np.stack([tiling.origins(strides) for strides in both], axis=1)
    return origins, np.stack([tiling.offsets(tiling.write_order, x) for x in both], axis=1)
