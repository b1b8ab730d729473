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
    blocks: int = 1
    load: str = "__ldcs"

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
    threads: int
    is_staged: bool = False
    blocks: int = 1
    load: str = "__ldcs"


def tiling(value: DType) -> Tiling:
    return Tiling(32 // value.itemsize, 8, 4, 256)


def lines(pattern: Pattern, value: DType) -> Lines:
    width = pattern.block[1]
    pack = min(width & -width, 16 // pattern.dtype.itemsize)
    lanes = 1
    while lanes < 32 and width // pack > 3 * lanes:
        lanes *= 2
    line_bytes = -(-width // (pack * lanes)) * pack * value.itemsize
    return Lines(pack, lanes, 4 if line_bytes <= 32 else 2, 256)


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
        "BLOCKS": tiles.blocks,
        "LOAD": tiles.load,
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
        "IS_STAGED": int(sharing.is_staged),
        "BLOCKS": sharing.blocks,
        "LOAD": sharing.load,
    }
    return _render("spmv.cu", entry, value, macros)


def _render(name: str, entry: DType, value: DType, macros: Mapping[str, object]) -> str:
    macros = {"ENTRY": _TYPES[entry.char], "VALUE": _TYPES[value.char], **macros}
    sources = [files(__package__).joinpath(x).read_text("utf-8") for x in ("matvec.cu", name)]
    return "\n".join([*(f"#define {key} {text}" for key, text in macros.items()), *sources])
