"""Block-sparse programs: one table of 32-bit words that the CPU's and the GPU's kernels both read.

A **job** makes one output block: for each batch index, an m by n matrix that is the sum of its
**terms**, each the product of two blocks. A **tile** is the part of a job that one thread block or
one core does at a time.

    map      stride, extent, stride, ..., stride: from an index to an offset, innermost loop first
    view     start, lengths, then three maps: rows, depth and batch of a left block; columns, depth
             and batch of a right one; rows, columns and batch of an output block
    term     the places of two views, and their depth
    context  the buffers of the left, right and output blocks, and whether to add to the last
    job      the fields below, its terms, and the output's view
    tile     the place of a job, and the tile's number in it

`lengths` holds each map's count of words in `MAP_BITS` bits, and above them the start's high bits.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.moves import Moves
from hybridsched.model.dtypes import DType

MAP_BITS, START_BITS = 6, 31
CONTEXT, TERMS, ROWS, COLUMNS, BATCHES, DEPTH, JOB_WORDS = range(7)
TERM_WORDS, CONTEXT_WORDS = 3, 4
LEFT_DEPTH_FAST, RIGHT_DEPTH_FAST, BATCH_FAST, FLAG_BITS = 1, 2, 4, 3
"""Which loops are contiguous, in the low bits of a job's `CONTEXT`."""

OUTPUT, WORKSPACE, ONE, FIRST_OPERAND = range(4)
"""The buffers. `ONE` holds the number 1, the right factor of copies and of plain sums."""

THIN, DIRECT, SMALL, MEDIUM, LARGE, DOT = range(6)
KERNEL_NAMES = ("thin", "direct", "small", "medium", "large", "dot")
THIN_COLUMNS, THIN_DEPTH = 4, 64
"""A thin tile keeps its right factor on chip, so that this is the most it can have."""
DIRECT_ELEMENTS = 1024
DOT_SIDE = 4
"""The most rows and columns of a job for a GPU's `dot` kernel."""
DEPTH_STEP, GPU_GRAIN = 16, 32
CPU_COLUMNS = 288
CPU_DEPTH_BYTES = 3072
"""Of each row of a CPU tile's left factor that is packed at a time."""
CPU_GRAIN = 48
"""A multiple of every register tile's side."""
GPU_SIDES = {SMALL: 32, MEDIUM: 64, LARGE: 128}
"""Complex sums take twice the registers, so they have no large tile."""


class Launch(NamedTuple):
    """A job's rows and columns are shared evenly among its tiles, in multiples of `grain`."""

    kernel: int
    first_job: int
    last_job: int
    rows: int
    columns: int
    grain: int
    depth: int
    """Longer sums are split among several tiles; 0 where none is."""
    tiles: int
    scratch: int
    """Elements for each thread of a CPU, or for each tile of a split sum."""
    threads: int
    place: int
    """Of the tiles in the table. A counter for each follows them where sums are split."""


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """The workspace holds the intermediates, then the scratch, then the rooms."""

    dtype: DType
    words: Ints
    launches: tuple[Launch, ...]
    operands: int
    scratch_offset_bytes: int
    workspace_bytes: int
    rooms: Mapping[int, int]
    """Byte offsets for the arrays that are elsewhere or of another dtype. The output is last."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A smaller contraction, of compact copies of the operands' parts, that adds to the output."""

    program: BlockProgram
    gathers: Mapping[int, Moves]
    """For the operands that play a part."""
    scatters: tuple[Moves, ...]


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each is planned when its turn comes, so that only one table takes memory."""

    make: Callable[[], Iterator[Piece]]
