"""Assembles drafts into a program: launches, levels, places in the arena and shortcuts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.program import Address, Instruction, Program
from hybridsched.planning.arena import Arena
from hybridsched.planning.drafts import Draft, Tensor, last_readers
from hybridsched.planning.shortcuts import Span, find_spans

# Steps that share a launch run early, so all their results are alive at once: keep them small.
_SHARED_LAUNCH_ELEMENTS = 2**14


@dataclass(frozen=True)
class Drafted:
    """A program's instructions, before it is settled which of them pieces share."""

    drafts: Sequence[Draft]
    sizes: Shape
    dtype: DType
    operands: int
    profile: Profile
    copied: frozenset[int]
    """The arrays, operands and output, of which the arena holds a copy."""
    rivals: tuple["Drafted", ...] = ()
    """Other ways to do all of it."""

    def assemble(
        self, array_levels: Sequence[int], most_kept_bytes: float, ample_bytes: float = 0
    ) -> Program:
        """A result above `most_kept_bytes` is made again whenever its reader runs.

        An arena of up to `ample_bytes` may be larger for the sake of shortcuts.
        """
        level_of = self._levels(array_levels, most_kept_bytes)
        stages: dict[int, list[Draft]] = {}
        for draft in self.drafts:
            stages.setdefault(level_of[draft.c], []).append(draft)
        shares = self.profile.kind == "gpu"
        groups = [
            group
            for _, stage in sorted(stages.items())
            for group in (_shared_launches(stage, self.sizes) if shares else [[x] for x in stage])
        ]
        spans = find_spans(groups, level_of, self.sizes, self.dtype, self.profile)
        program = self._placed(groups, level_of, spans, holds=False)
        if len(program.shortcuts) < len(spans) and program.arena_bytes < ample_bytes:
            program = self._placed(groups, level_of, spans, holds=True)
        if [(x.first, x.stop) for x in program.shortcuts] != [(0, len(groups))] or not self.rivals:
            return program
        others = [each.assemble(array_levels, 0) for each in self.rivals]
        others = [x for x in others if x.arena_bytes <= max(ample_bytes, program.arena_bytes)]
        return replace(
            program,
            arena_bytes=max(each.arena_bytes for each in (program, *others)),
            shortcuts=(replace(program.shortcuts[0], rivals=tuple(x.launches for x in others)),),
        )

    def _placed(
        self,
        groups: Sequence[Sequence[Draft]],
        level_of: Mapping[Tensor, int],
        spans: Sequence[Span],
        holds: bool,
    ) -> Program:
        """With `holds`, what a span reads keeps its place until the span's result has one."""
        sizes, dtype, arena = self.sizes, self.dtype, Arena()
        offsets: dict[Tensor, int] = {}

        def address(tensor: Tensor) -> Address:
            if tensor.buffer is not None:
                return Address(tensor.buffer, tensor.offset or 0)
            if tensor not in offsets:
                offsets[tensor] = arena.take(self._nbytes(tensor))
            return Address(self.operands + 1, offsets[tensor] // dtype.itemsize)

        def instruction(draft: Draft) -> Instruction:
            kernel, b = draft.kernel(sizes), address(draft.b) if draft.b else None
            return Instruction(kernel, address(draft.a), b, address(draft.c), draft.step)

        def is_overwritten(source: Tensor, result: Tensor) -> bool:
            if source.buffer is not None or result.buffer is not None:
                return False
            return -self._nbytes(source) < offsets[source] - offsets[result] < self._nbytes(result)

        held_until = {x: span.stop - 1 for span in spans if holds for x in span.sources}
        last_read = last_readers(groups)
        freed: dict[int, list[Tensor]] = {}
        launches, levels, kept_bytes = [], [], 0
        for number, group in enumerate(groups):
            launches.append(tuple(map(instruction, group)))
            levels.append(level_of[group[0].c])
            for tensor in dict.fromkeys(x for each in group for x in each.sources):
                if tensor.buffer is not None or last_read[tensor] > number:
                    continue
                if level_of[tensor] == levels[-1]:
                    freed.setdefault(max(held_until.get(tensor, 0), number), []).append(tensor)
                else:
                    kept_bytes = max(kept_bytes, self._nbytes(tensor))
            for tensor in freed.pop(number, ()):
                arena.give(offsets[tensor], self._nbytes(tensor))
        shortcuts = tuple(
            span.shortcut([address(x) for x in (*span.sources, span.result)])
            for span in spans
            if not any(is_overwritten(x, span.result) for x in span.sources)
        )
        return Program(dtype, tuple(launches), arena.nbytes, tuple(levels), kept_bytes, shortcuts)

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
    """Small direct steps go first if they need no large one, and last if none needs them."""

    def is_small(tensor: Tensor) -> bool:
        return volume(tensor.labels, sizes) * tensor.splits <= _SHARED_LAUNCH_ELEMENTS

    def may_share(draft: Draft) -> bool:
        may_add = draft.c.buffer is not None and draft.c.offset is None
        return is_small(draft.c) and not (draft.gemm or draft.permutes or may_add)

    early, rest, waiting = [], [], set[Tensor]()
    for draft in drafts:
        if may_share(draft) and waiting.isdisjoint(draft.sources):
            early.append(draft)
        else:
            rest.append(draft)
            waiting.add(draft.c)
    late, alone, needed = [], [], set[Tensor]()
    for draft in reversed(rest):
        # The parts of a long sum are added at once, or those of every such sum would pile up.
        may_wait = all(is_small(each) and each.splits == 1 for each in draft.sources)
        if may_share(draft) and draft.c not in needed and may_wait:
            late.append(draft)
        else:
            alone.append([draft])
            needed.update(draft.sources)
    return [*_by_depth(early), *alone[::-1], *_by_depth(late[::-1])]


def _by_depth(drafts: Sequence[Draft]) -> list[list[Draft]]:
    depth: dict[Tensor, int] = {}
    launches: dict[int, list[Draft]] = {}
    for draft in drafts:
        depth[draft.c] = 1 + max(depth.get(each, 0) for each in draft.sources)
        launches.setdefault(depth[draft.c], []).append(draft)
    return [launches[level] for level in sorted(launches)]
