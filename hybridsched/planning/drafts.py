"""Instructions whose layouts are still open."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridsched.model.network import Shape, volume
from hybridsched.model.program import Direct, Gemm, Kernel, Loop, Permute
from hybridsched.planning.layouts import Layout, dense, loops, outermost_first


@dataclass(eq=False)
class Tensor:
    """An operand or the output if it has a `buffer`, else an intermediate."""

    labels: tuple[int, ...]
    layout: Layout | None
    """Open until a reader chooses it."""
    buffer: int | None = None
    splits: int = 1
    offset: int | None = None
    """In elements, for one of several results that share the output and never add to it."""

    def final_layout(self, sizes: Shape) -> Layout:
        return dense(self.labels, sizes) if self.layout is None else self.layout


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

    def kernel(self, sizes: Shape) -> Kernel:
        if self.gemm is not None:
            return self.gemm
        a, b, c = self.a, self.b.final_layout(sizes) if self.b else None, self.c
        kernel = direct_kernel(a.final_layout(sizes), b, c.final_layout(sizes), sizes)
        if self.permutes:
            return Permute(kernel.kept)
        if a.splits > 1:
            return replace(kernel, summed=(Loop(a.splits, volume(a.labels, sizes), 0, 0),))
        return replace(kernel, splits=c.splits) if c.splits > 1 else kernel


def last_readers(launches: Sequence[Sequence[Draft]]) -> dict[Tensor, int]:
    return {x: i for i, launch in enumerate(launches) for each in launch for x in each.sources}


def direct_kernel(a: Layout, b: Layout | None, c: Layout, sizes: Shape) -> Direct:
    other = b or {}
    summed = outermost_first([x for x in {**a, **other} if x not in c], a)
    kept = loops(outermost_first(c, c), sizes, a, other, c)
    return Direct(kept, loops(summed, sizes, a, other, c), b is not None)
