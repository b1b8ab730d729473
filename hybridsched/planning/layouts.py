"""Ways to run one pairwise step as BLAS products, and the layouts that each way needs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from hybridsched.model.network import Shape, volume
from hybridsched.model.program import Gemm, Loop, fuse, row_pitch

Layout = dict[int, int]
"""The stride of each label, in elements. Labels of extent 1 are left out."""

_LARGEST_EXTENT = 2**31 - 1  # cuBLAS takes extents and leading dimensions as 32-bit integers
_LEAST_USEFUL_EXTENT = 32


@dataclass(frozen=True)
class Side:
    """An operand of a step. Without a layout it has yet to be written, and can take any."""

    labels: tuple[int, ...]
    layout: Layout | None


@dataclass(frozen=True)
class Form:
    """One way to run a step: the product, and the layout in which it finds each array."""

    gemm: Gemm
    swapped: bool
    """Whether the step's second operand is the product's first."""
    left: Layout
    right: Layout
    result: Layout


def dense(order: Sequence[int], sizes: Shape) -> Layout:
    layout, stride = {}, 1
    for label in reversed(order):
        layout[label] = stride
        stride *= sizes[label]
    return layout


def outermost_first(labels: Iterable[int], layout: Layout | None) -> list[int]:
    if layout is None:
        return list(labels)
    return sorted(labels, key=lambda label: -abs(layout.get(label, 0)))


def loops(order: Iterable[int], sizes: Shape, a: Layout, b: Layout, c: Layout) -> tuple[Loop, ...]:
    return fuse(Loop(sizes[x], a.get(x, 0), b.get(x, 0), c.get(x, 0)) for x in order)


def runs(labels: Iterable[int], layouts: Sequence[Layout], sizes: Shape) -> list[list[int]]:
    """Split labels into the longest groups that each layout steps through with one stride."""
    groups: list[list[int]] = []
    for x in outermost_first(labels, layouts[0] if layouts else None):
        if groups and all(each[groups[-1][-1]] == each[x] * sizes[x] for each in layouts):
            groups[-1].append(x)
        else:
            groups.append([x])
    return groups


def suits_next_step(layout: Layout, summed_next: Set[int], sizes: Shape) -> bool:
    """Whether the step that sums these labels can use a dense result without permuting it."""
    groups = runs([label for label in layout if label in summed_next], [layout], sizes)
    if len(groups) != 1:
        return not groups
    inner, outer = layout[groups[0][-1]], layout[groups[0][0]]
    return inner == 1 or inner >= _LEAST_USEFUL_EXTENT or outer == max(layout.values())


def gemm_forms(
    left: Side,
    right: Side,
    kept: Set[int],
    sizes: Shape,
    target: Layout | None,
    summed_next: Set[int],
) -> Iterator[Form]:
    """Forms with each operand as it lies or permuted, writing `target` or a layout of their own.

    Every label must be in two of the three arrays. Of equal forms the preferable comes first.
    """
    choices = [(None,) if side.layout is None else (side.layout, None) for side in (left, right)]
    for a, b in itertools.product(*choices):
        step = _Step(left, right, a, b, kept, sizes)
        if not step.can_sum:
            continue
        if target is not None:
            yield from step.forms(target, frozenset())
        yield from step.forms(None, summed_next)


class _Step:
    """A step whose operands keep the layouts `a` and `b`, or get new ones where those are None."""

    def __init__(
        self,
        left: Side,
        right: Side,
        a: Layout | None,
        b: Layout | None,
        kept: Set[int],
        sizes: Shape,
    ) -> None:
        self._sides, self._fixed, self._sizes = (left, right), (a, b), sizes
        shared = set(left.labels).intersection(right.labels)
        orders = [outermost_first(side.labels, side.layout) for side in self._sides]
        self._larger = int(volume(right.labels, sizes) > volume(left.labels, sizes))
        self._free = [[x for x in order if x not in shared] for order in orders]
        self._orders = orders
        summed = [x for x in orders[self._larger] if x in shared and x not in kept]
        groups = runs(summed, [each for each in (a, b) if each is not None], sizes)
        self.can_sum = len(groups) <= 1
        self._k = groups[0] if groups else []

    def forms(self, target: Layout | None, summed_next: Set[int]) -> Iterator[Form]:
        groups = [self._matrix_labels(side, target) for side in (0, 1)]
        grouped = {*groups[0], *groups[1], *self._k}
        both = dict.fromkeys(self._orders[self._larger] + self._orders[1 - self._larger])
        batch = outermost_first([x for x in both if x not in grouped], target)
        variants = [
            self._arrangements(group, summed_next) if fixed is None else [group]
            for group, fixed in zip(groups, self._fixed)
        ]
        for m, n in itertools.product(*variants):
            a, b = self._layout(0, batch, m), self._layout(1, batch, n)
            for swapped in (self._swap_keeps_order, not self._swap_keeps_order):
                rows, columns = (n, m) if swapped else (m, n)
                c = dense(batch + rows + columns, self._sizes) if target is None else target
                first, second = (b, a) if swapped else (a, b)
                gemm = self._gemm(batch, rows, columns, first, second, c)
                if gemm is not None:
                    yield Form(gemm, swapped, a, b, c)

    @property
    def _swap_keeps_order(self) -> bool:
        """New labels go where the summed ones were in the larger operand, if that is possible.

        A chain that transforms one index after another then needs no permutation at its end.
        """
        order = self._orders[self._larger]
        return bool(self._larger) == (not order or order[-1] in self._k)

    def _matrix_labels(self, side: int, target: Layout | None) -> list[int]:
        """The free labels that form the matrix; the others become batch loops."""
        fixed = self._fixed[side]
        layouts = [each for each in (fixed, target) if each is not None]
        groups = runs(self._free[side], layouts, self._sizes)
        for layout in layouts:
            # BLAS needs a unit stride, and only one group can have it.
            groups = [group for group in groups if layout[group[-1]] == 1] or groups
        return max(groups, key=lambda group: volume(group, self._sizes), default=[])

    @staticmethod
    def _arrangements(group: list[int], summed_next: Set[int]) -> list[list[int]]:
        soon = [x for x in group if x in summed_next]
        later = [x for x in group if x not in summed_next]
        return [later + soon, soon + later] if soon and later else [group]

    def _layout(self, side: int, batch: list[int], group: list[int]) -> Layout:
        if (fixed := self._fixed[side]) is not None:
            return fixed
        order = self._orders[side]
        # A permutation is fastest when the innermost label stays near the inside.
        matrix = group + self._k if order and order[-1] in self._k else self._k + group
        return dense([x for x in batch if x in order] + matrix, self._sizes)

    def _gemm(
        self, batch: list[int], rows: list[int], columns: list[int], a: Layout, b: Layout, c: Layout
    ) -> Gemm | None:
        m, n, k = (self._loop(group, a, b, c) for group in (rows, columns, self._k))
        pitches = (
            row_pitch(m.extent, k.extent, m.a, k.a) or row_pitch(k.extent, m.extent, k.a, m.a),
            row_pitch(k.extent, n.extent, k.b, n.b) or row_pitch(n.extent, k.extent, n.b, k.b),
            row_pitch(m.extent, n.extent, m.c, n.c),
        )
        outer = loops(batch, self._sizes, a, b, c)
        extents = (*pitches, *(loop.extent for loop in (m, n, k, *outer)))
        if any(extent is None or extent > _LARGEST_EXTENT for extent in extents):
            return None
        return None if any(min(loop) < 0 for loop in outer) else Gemm(m, n, k, outer)

    def _loop(self, group: list[int], a: Layout, b: Layout, c: Layout) -> Loop:
        if not group:
            return Loop(1, 0, 0, 0)
        inner = group[-1]
        return Loop(volume(group, self._sizes), a.get(inner, 0), b.get(inner, 0), c.get(inner, 0))
