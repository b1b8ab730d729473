"""Instructions whose layouts are still open, and their assembly into a program."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.program import (
    Address,
    Direct,
    Gemm,
    Instruction,
    Kernel,
    Loop,
    Permute,
    Program,
)
from hybridsched.planning.arena import Arena
from hybridsched.planning.layouts import Layout, dense, loops, outermost_first

# Steps that share a launch run early, so all their results are alive at once: keep them small.
_SHARED_LAUNCH_ELEMENTS = 2**14


@dataclass(eq=False)
class Tensor:
    """An operand or the output if it has a `buffer`, else an intermediate with one reader."""

    labels: tuple[int, ...]
    layout: Layout | None
    """Open until the reader chooses it."""
    buffer: int | None = None
    splits: int = 1


@dataclass(frozen=True)
class Draft:
    gemm: Gemm | None
    a: Tensor
    b: Tensor | None
    c: Tensor
    step: int
    permutes: bool = False

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (self.a,) if self.b is None else (self.a, self.b)


def direct_kernel(a: Layout, b: Layout | None, c: Layout, sizes: Shape) -> Direct:
    other = b or {}
    summed = outermost_first([x for x in {**a, **other} if x not in c], a)
    kept = loops(outermost_first(c, c), sizes, a, other, c)
    return Direct(kept, loops(summed, sizes, a, other, c), b is not None)


def assemble(
    drafts: Sequence[Draft], sizes: Shape, dtype: DType, operands: int, share_launches: bool
) -> Program:
    groups = _shared_launches(drafts, sizes) if share_launches else [[each] for each in drafts]
    arena = Arena()
    offsets: dict[Tensor, int] = {}

    def nbytes(tensor: Tensor) -> int:
        return volume(tensor.labels, sizes) * tensor.splits * dtype.itemsize

    def address(tensor: Tensor) -> Address:
        if tensor.buffer is not None:
            return Address(tensor.buffer)
        if tensor not in offsets:
            offsets[tensor] = arena.take(nbytes(tensor))
        return Address(operands + 1, offsets[tensor] // dtype.itemsize)

    def instruction(draft: Draft) -> Instruction:
        b = address(draft.b) if draft.b else None
        return Instruction(_kernel(draft, sizes), address(draft.a), b, address(draft.c), draft.step)

    launches = []
    for group in groups:
        launches.append(tuple(map(instruction, group)))
        for tensor in (tensor for each in group for tensor in each.sources):
            if tensor.buffer is None:
                arena.give(offsets[tensor], nbytes(tensor))
    return Program(dtype, tuple(launches), arena.nbytes)


def _shared_launches(drafts: Sequence[Draft], sizes: Shape) -> list[list[Draft]]:
    """Small direct steps that need no large one go first, one launch for each depth."""
    depth: dict[Tensor, int] = {}
    early: dict[int, list[Draft]] = {}
    late = []
    for draft in drafts:
        small = volume(draft.c.labels, sizes) * draft.c.splits <= _SHARED_LAUNCH_ELEMENTS
        ready = all(each.buffer is not None or each in depth for each in draft.sources)
        if small and ready and not (draft.gemm or draft.permutes) and draft.c.buffer is None:
            depth[draft.c] = 1 + max(depth.get(each, 0) for each in draft.sources)
            early.setdefault(depth[draft.c], []).append(draft)
        else:
            late.append([draft])
    return [early[level] for level in sorted(early)] + late


def _kernel(draft: Draft, sizes: Shape) -> Kernel:
    if draft.gemm is not None:
        return draft.gemm
    a, c = _layout(draft.a, sizes), _layout(draft.c, sizes)
    kernel = direct_kernel(a, _layout(draft.b, sizes) if draft.b else None, c, sizes)
    if draft.permutes:
        return Permute(kernel.kept)
    if draft.a.splits > 1:
        return replace(kernel, summed=(Loop(draft.a.splits, volume(draft.a.labels, sizes), 0, 0),))
    return replace(kernel, splits=draft.c.splits) if draft.c.splits > 1 else kernel


def _layout(tensor: Tensor, sizes: Shape) -> Layout:
    return dense(tensor.labels, sizes) if tensor.layout is None else tensor.layout
