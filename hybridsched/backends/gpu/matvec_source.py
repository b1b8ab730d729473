"""The source of the matrix-vector kernels, and how their threads share the work. Needs no CuPy."""

from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

from hybridsched.model.dtypes import DType
from hybridsched.model.panels import PLAIN, TRANSPOSED
from hybridsched.model.sparse import Pattern

GATHERERS = 8
SMALL_SIDE = 96
_LEAST_TILES = 4096
_TYPES = {"f": "float", "d": "double", "F": "Complex<float>", "D": "Complex<double>"}


class Tiling(NamedTuple):
    """A thread has `depth` rows of `width` elements in flight, and warps lie side by side."""

    width: int
    depth: int
    warps: int
    most_rows: int

    @property
    def columns(self) -> int:
        return 32 * self.width * self.warps

    def rows(self, elements: int) -> int:
        """Tall tiles leave fewer partial sums, but there must be enough of them."""
        rows = self.most_rows
        while rows > 2 * self.depth and elements < _LEAST_TILES * rows * self.columns:
            rows //= 2
        return rows

    def partial_sums(self, form: int, count: int, rows: int, columns: int) -> int:
        across, down = -(-columns // self.columns), -(-rows // self.rows(count * rows * columns))
        return count * (across * rows * (form != TRANSPOSED) + down * columns * (form != PLAIN))

    def most_partial_sums(self, count: int, rows: int, columns: int) -> int:
        """Of this panel or any smaller one, whose tiles may be lower."""
        elements = count * rows * columns
        low = min(elements // (2 * self.depth), 2 * _LEAST_TILES * self.columns)
        by_columns = max(elements // self.most_rows, low) + count * columns
        return by_columns + elements // self.columns + count * rows


class Lines(NamedTuple):
    """`lanes` threads share a line of a block, and load `pack` elements at a time."""

    pack: int
    lanes: int
    depth: int
    blocks: int
    """How many must fit a multiprocessor, which bounds the registers."""
    threads: int = 256


def tiling(value: DType) -> Tiling:
    """The quickest that were timed on Hopper, as are the rules of `lines`."""
    return Tiling(4, 16, 4, 256) if value.itemsize == 4 else Tiling(2, 8, 4, 256)


def lines(pattern: Pattern, value: DType) -> Lines:
    """Many threads with a few loads each beat few with many."""
    width, itemsize = pattern.block[1], pattern.dtype.itemsize
    pack = min(width & -width, 16 // itemsize)
    packs, lanes = width // pack, 1
    if pack * itemsize == 16 and packs in (4, 8, 16, 32):
        return Lines(pack, packs, 4, 1)
    while packs > 3 * lanes:
        lanes *= 2
    lane_bytes = -(-packs // lanes) * pack * value.itemsize
    return Lines(pack, lanes, 2, 6 if lane_bytes <= 24 and value.itemsize <= 8 else 1)


def render_dense(
    entry: DType, value: DType, form: int, conjugates: bool, has_dense_rows: bool, tiles: Tiling
) -> str:
    macros = {
        "FORM": form,
        "CONJUGATES": int(conjugates),
        "HAS_DENSE_ROWS": int(has_dense_rows),
        "WIDTH": tiles.width,
        "DEPTH": tiles.depth,
        "WARPS": tiles.warps,
        "MOST_TILE_ROWS": tiles.most_rows,
        "GATHERERS": GATHERERS,
        "LOAD": "__ldg",
    }
    return _render("symv.cu", entry, value, macros)


def render_sparse(
    entry: DType, value: DType, block: tuple[int, int], chunk_blocks: int, sharing: Lines
) -> str:
    macros = {
        "ROWS": block[0],
        "COLUMNS": block[1],
        "CHUNK": chunk_blocks,
        "PACK": sharing.pack,
        "LANES": sharing.lanes,
        "DEPTH": sharing.depth,
        "THREADS": sharing.threads,
        "BLOCKS": sharing.blocks,
        "LOAD": "__ldcs",  # so that the blocks do not push x out of the cache
    }
    return _render("spmv.cu", entry, value, macros)


def _render(name: str, entry: DType, value: DType, macros: Mapping[str, object]) -> str:
    macros = {"ENTRY": _TYPES[entry.char], "VALUE": _TYPES[value.char], **macros}
    sources = [files(__package__).joinpath(x).read_text("utf-8") for x in ("matvec.cu", name)]
    return "\n".join([*(f"#define {key} {text}" for key, text in macros.items()), *sources])
