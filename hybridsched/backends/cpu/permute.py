"""Permutations on CPU cores: NumPy's copy where runs are long, else a compiled tiled loop."""

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.backends.threads import Team
from hybridsched.backends.tiles import tile
from hybridsched.model.dtypes import DType
from hybridsched.model.program import Loop, iterations
from hybridsched.model.units import KIB, MIB

_LONG_RUN_BYTES = 512
_TILE_BYTES = 16 * KIB  # source and destination stay in the first-level cache
_LEAST_TILED_BYTES = 64 * KIB
_BYTES_PER_THREAD = MIB
_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}


class Permuter:
    """Loads the compiled loop only once NumPy's copies have cost about as much as loading does."""

    def __init__(self, team: Team, patience_bytes: int = 128 * MIB) -> None:
        self._team = team
        self._patience_bytes = patience_bytes

    def copy(self, loops: tuple[Loop, ...], source: Array, destination: Array) -> None:
        """The arrays have one axis for each loop."""
        if _wants_tiles(loops, source.dtype) and source.flags.aligned and destination.flags.aligned:
            self._patience_bytes -= destination.nbytes
            if self._patience_bytes < 0:
                self._tiled(loops, source, destination)
                return
        host_memory.copy(destination, source, self._team)

    def _tiled(self, loops: tuple[Loop, ...], source: Array, destination: Array) -> None:
        from hybridsched.backends.cpu.compiled import permute_tiles

        reads, writes, read_origins, write_origins = _tables(loops, source.itemsize)
        flat = _flat(source, writeable=False), _flat(destination, writeable=True)
        parts = min(max(destination.nbytes // _BYTES_PER_THREAD, 1), 4 * self._team.threads)
        step = -(-len(read_origins) // parts)

        def part(at: int) -> None:
            tiles = slice(at, at + step)
            permute_tiles(*flat, reads, writes, read_origins[tiles], write_origins[tiles])

        self._team.run(part, range(0, len(read_origins), step))


def _wants_tiles(loops: tuple[Loop, ...], dtype: DType) -> bool:
    if iterations(loops) * dtype.itemsize < _LEAST_TILED_BYTES or dtype.itemsize not in _WORDS:
        return False
    inner = loops[-1]
    long_runs = inner.a == inner.c == 1 and inner.extent * dtype.itemsize >= _LONG_RUN_BYTES
    return not long_runs and all(loop.a >= 0 and loop.c > 0 for loop in loops)


@functools.lru_cache(maxsize=256)
def _tables(loops: tuple[Loop, ...], itemsize: int) -> tuple[Array, ...]:
    tiling = tile(loops, min(_TILE_BYTES // itemsize, 2048))
    a, c = [loop.a for loop in loops], [loop.c for loop in loops]
    order = tiling.write_order
    tables = (tiling.offsets(order, a), tiling.offsets(order, c), *map(tiling.origins, (a, c)))
    return tuple(table.astype(np.uint64) for table in tables)  # unsigned: no check for wrapping


def _flat(array: Array, writeable: bool) -> Array:
    span = 1 + sum((n - 1) * s for n, s in zip(array.shape, array.strides)) // array.itemsize
    flat = as_strided(array, (span,), (array.itemsize,), writeable=writeable)
    return flat.view(_WORDS[array.itemsize])
