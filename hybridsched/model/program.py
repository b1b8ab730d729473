"""Straight-line programs over strided memory: what the planner hands to a backend."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hybridsched.model.dtypes import DType
from hybridsched.model.problems import Problem

THIN_SIDE, THIN_ELEMENTS, THIN_COLUMNS_AT_ONCE = 64, 1024, 8
"""The limits of a thin step's small factor, as in kernels.cu."""
_LEAST_THIN_ROWS = 2**15
DEEP_SIDE, LEAST_DEEP_SPLITS = 64, 128
"""The limit of a deep step's result, as in kernels.cu, and the parts that keep a GPU busy."""


class Loop(NamedTuple):
    """One loop of an instruction, with its stride in elements in each of a, b and c."""

    extent: int
    a: int
    b: int
    c: int


class Address(NamedTuple):
    """Buffers count the operands, then the output, then the arena. Offsets are in elements."""

    buffer: int
    offset: int = 0


@dataclass(frozen=True)
class Gemm:
    """c = a @ b through BLAS for every index of `batch`. The rows of c are contiguous."""

    m: Loop
    n: Loop
    k: Loop
    batch: tuple[Loop, ...]

    @property
    def count(self) -> int:
        return iterations(self.batch)

    @property
    def multiply_adds(self) -> int:
        return self.count * self.m.extent * self.n.extent * self.k.extent


@dataclass(frozen=True)
class Direct:
    """c = the sum of a * b over `summed`, element by element: any strides and any dtype."""

    kept: tuple[Loop, ...]
    summed: tuple[Loop, ...]
    has_b: bool
    splits: int = 1
    """Above 1, the sum is left in this many parts, one dense copy of c after another."""

    @property
    def multiply_adds(self) -> int:
        return iterations(self.kept) * iterations(self.summed)


@dataclass(frozen=True)
class Permute:
    """c = a in another layout."""

    kept: tuple[Loop, ...]


Kernel = Gemm | Direct | Permute


@dataclass(frozen=True)
class Instruction:
    kernel: Kernel
    a: Address
    b: Address | None
    c: Address
    step: int
    """The step of the tree that it belongs to."""


Launches = tuple[tuple[Instruction, ...], ...]


@dataclass(frozen=True)
class Shortcut:
    """One generated kernel can take the place of the launches from `first` up to `stop`."""

    first: int
    stop: int
    problem: Problem
    addresses: tuple[Address, ...]
    """Of the problem's operands and then of its output."""
    library_s: float
    """Predicted, for those launches."""
    generated_s: float
    """Predicted, for a good generated kernel."""
    rivals: tuple[Launches, ...] = ()
    """Other ways through cuBLAS that are predicted to come close, and that the arena holds."""


@dataclass(frozen=True, eq=False)
class Program:
    """The last instruction adds to the output when the run asks for that. Only a program that is
    never asked, a tape's, has others that write there.

    A launch with several instructions holds only `Direct` ones, which are independent.
    """

    dtype: DType
    launches: Launches
    arena_bytes: int
    levels: tuple[int, ...] = ()
    """For each launch, in rising order, how many of a routine's outer cuts it has to follow.

    A result that a higher level reads keeps its place in the arena, so a run may start at the
    first launch of any level. Empty if every run needs every launch.
    """
    largest_kept_bytes: int = 0
    shortcuts: tuple[Shortcut, ...] = ()
    """In order, without overlap, each within one level. A backend is free to take none."""

    def shared_levels(self, other: "Program") -> int:
        """Below this level the two are the same, so each can use what the other has kept."""
        for mine, theirs in zip(zip(self.levels, self.launches), zip(other.levels, other.launches)):
            if mine != theirs:
                return min(mine[0], theirs[0])
        return max(self.levels, default=0)


@dataclass(frozen=True)
class Thin:
    """A `Direct` step seen as many rows times one small matrix. In its loops, a has the rows."""

    swapped: bool
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    summed: tuple[Loop, ...]


def as_thin(direct: Direct) -> Thin | None:
    """If a GPU can hold one factor in shared memory while the other streams past it."""
    terms = iterations(direct.summed)
    if not direct.has_b or direct.splits > 1 or terms > THIN_SIDE:
        return None
    for swapped in (False, True):
        kept, summed = (
            [Loop(n, b, a, c) if swapped else Loop(n, a, b, c) for n, a, b, c in loops]
            for loops in (direct.kept, direct.summed)
        )
        rows, columns = [x for x in kept if not x.b], [x for x in kept if x.b]
        width = iterations(columns)
        small = width <= THIN_SIDE and 1 < width * terms <= THIN_ELEMENTS
        if small and iterations(rows) >= _LEAST_THIN_ROWS and not any(x.a for x in columns):
            return Thin(swapped, tuple(rows), tuple(columns), tuple(summed))
    return None


@dataclass(frozen=True)
class Deep:
    """A `Direct` step seen as a long sum into one small matrix, of a's rows and b's columns."""

    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    summed: tuple[Loop, ...]

    @property
    def bits(self) -> tuple[int, int]:
        """Of the rows and the columns, each padded to a power of two from 4."""
        rows, columns = (
            max((iterations(x) - 1).bit_length(), 2) for x in (self.rows, self.columns)
        )
        return rows, columns

    def depth(self, dtype: DType) -> int:
        """The terms that a block has in shared memory at once: a power of two."""
        room = (2048 if dtype.itemsize > 8 else 4096) // sum(1 << each for each in self.bits)
        return min(1 << (room.bit_length() - 1), 256)


def as_deep(direct: Direct) -> Deep | None:
    """If a GPU can read each operand once, with the whole result in each block's registers."""
    if (
        not direct.has_b
        or direct.splits < LEAST_DEEP_SPLITS
        or any(x.a and x.b for x in direct.kept)
    ):
        return None
    rows, columns = [x for x in direct.kept if not x.b], [x for x in direct.kept if x.b]
    if max(iterations(rows), iterations(columns)) > DEEP_SIDE or iterations(direct.kept) < 8:
        return None
    return Deep(tuple(rows), tuple(columns), direct.summed)


def kernel_name(kernel: Kernel, on_gpu: bool) -> str:
    if isinstance(kernel, Gemm):
        shape = "x".join(str(loop.extent) for loop in (kernel.m, kernel.n, kernel.k))
        return f"{kernel.count} gemms {shape}" if kernel.batch else f"gemm {shape}"
    if isinstance(kernel, Permute):
        return "permute"
    if on_gpu and as_deep(kernel):
        return "deep"
    return "thin" if on_gpu and as_thin(kernel) else "direct"


def iterations(loops: Iterable[Loop]) -> int:
    return math.prod([loop.extent for loop in loops])


def fuse(loops: Iterable[Loop]) -> tuple[Loop, ...]:
    """Merge neighbours, given outermost first, that step through all three arrays as one loop."""
    fused: list[Loop] = []
    for loop in loops:
        n, a, b, c = loop
        if fused and fused[-1][1:] == (n * a, n * b, n * c):
            fused[-1] = Loop(fused[-1].extent * n, a, b, c)
        elif n != 1:
            fused.append(loop)
    return tuple(fused)


def row_pitch(rows: int, columns: int, row_stride: int, column_stride: int) -> int | None:
    """BLAS's leading dimension if the matrix has contiguous rows that do not overlap."""
    if columns > 1 and column_stride != 1:
        return None
    if rows == 1:
        return columns
    return row_stride if row_stride >= columns else None


def as_matrix(rows: int, columns: int, row_stride: int, column_stride: int) -> tuple[int, int]:
    """Whether BLAS finds it transposed, and its leading dimension."""
    if pitch := row_pitch(rows, columns, row_stride, column_stride):
        return 0, pitch
    pitch = row_pitch(columns, rows, column_stride, row_stride)
    assert pitch
    return 1, pitch
