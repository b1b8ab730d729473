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


@dataclass(frozen=True)
class Drafted:
    """A program's instructions, before it is settled which of them pieces share."""

    drafts: Sequence[Draft]
    sizes: Shape
    dtype: DType
    operands: int
    share_launches: bool
    copied: frozenset[int]
    """The arrays, operands and output, of which the arena holds a copy."""

    def assemble(self, array_levels: Sequence[int], most_kept_bytes: float) -> Program:
        """A result above `most_kept_bytes` is made again whenever its reader runs."""
        sizes, dtype = self.sizes, self.dtype
        level_of = self._levels(array_levels, most_kept_bytes)
        stages: dict[int, list[Draft]] = {}
        for draft in self.drafts:
            stages.setdefault(level_of[draft.c], []).append(draft)
        arena = Arena()
        offsets: dict[Tensor, int] = {}

        def address(tensor: Tensor) -> Address:
            if tensor.buffer is not None:
                return Address(tensor.buffer)
            if tensor not in offsets:
                offsets[tensor] = arena.take(self._nbytes(tensor))
            return Address(self.operands + 1, offsets[tensor] // dtype.itemsize)

        def instruction(draft: Draft) -> Instruction:
            kernel, b = _kernel(draft, sizes), address(draft.b) if draft.b else None
            return Instruction(kernel, address(draft.a), b, address(draft.c), draft.step)

        launches, levels, kept_bytes = [], [], 0
        for level, stage in sorted(stages.items()):
            groups = _shared_launches(stage, sizes) if self.share_launches else [[x] for x in stage]
            for group in groups:
                launches.append(tuple(map(instruction, group)))
                levels.append(level)
                for tensor in (x for each in group for x in each.sources if x.buffer is None):
                    if level_of[tensor] == level:
                        arena.give(offsets[tensor], self._nbytes(tensor))
                    else:
                        kept_bytes = max(kept_bytes, self._nbytes(tensor))
        return Program(dtype, tuple(launches), arena.nbytes, tuple(levels), kept_bytes)

    def _levels(self, array_levels: Sequence[int], most_kept_bytes: float) -> dict[Tensor, int]:
        levels: dict[Tensor, int] = {}
        for draft in self.drafts:
            levels[draft.c] = max(
                levels[x] if x.buffer is None else array_levels[x.buffer] for x in draft.sources
            )
        for draft in reversed(self.drafts):
            for tensor in draft.sources:
                if tensor.buffer is None and self._nbytes(tensor) > most_kept_bytes:
                    levels[tensor] = levels[draft.c]
        return levels

    def _nbytes(self, tensor: Tensor) -> int:
        return volume(tensor.labels, self.sizes) * tensor.splits * self.dtype.itemsize


def _shared_launches(drafts: Sequence[Draft], sizes: Shape) -> list[list[Draft]]:
    """Small direct steps that need no large one go first, one launch for each depth."""
    depth: dict[Tensor, int] = {}
    early: dict[int, list[Draft]] = {}
    late, made_here = [], {draft.c for draft in drafts}
    for draft in drafts:
        small = volume(draft.c.labels, sizes) * draft.c.splits <= _SHARED_LAUNCH_ELEMENTS
        ready = all(each in depth or each not in made_here for each in draft.sources)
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
