"""The operation that runs a tape as one program, and lays the gradients end to end."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from hybridsched.cost.operation import Demand, Graph, Operand
from hybridsched.cost.predict import kernel_s
from hybridsched.cost.profile import Device, Profile
from hybridsched.cost.shortcuts import generated_s
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.problems import LONGEST_SUM, Problem, fused_axes
from hybridsched.model.program import THIN_ELEMENTS, Direct, Gemm, as_deep, iterations
from hybridsched.model.routine import Cut, Routine
from hybridsched.planning.arena import aligned
from hybridsched.planning.assembly import Drafted
from hybridsched.planning.compiler import Compiler
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.drafts import Draft, Tensor
from hybridsched.planning.graphs import cut_graphs
from hybridsched.planning.layouts import dense, outermost_first, runs
from hybridsched.planning.lowering import Lowering
from hybridsched.planning.tapes import Tape

_SMALL, _SHARED = 2**14, 2**17  # elements; from the second, threads gain by sharing a sum
_TILE_SIDE, _BUSY_TILES = 64, 128
_DEEP_SPLITS, _DEEP_ELEMENTS = 792, 132 * 2**13  # whole waves of a large card, and few parts
_LEAST_SHRINKING = 2  # from a factor to the batch of partial sums
_LONG_SUM_LOSS = 1.6  # of a CPU's BLAS against its prediction, where the result is small
# cuBLAS leaves about half of the long sums into one tile to one multiprocessor, for up to 100 µs.
_UNSPLIT_TERM_S, _LONGEST_UNSPLIT_S = 3.3e-9, 5e-5


@dataclass(frozen=True, eq=False)
class Reversal(Contraction):
    """The output has one label, the last. It is never cut, and takes the weights' conjugates."""

    starts: tuple[int, ...] = ()
    """Of each of the tape's results in the output, in elements."""

    def __reduce__(self) -> tuple[object, ...]:
        return reversal, (self.tree, self.sizes[:-1], self.dtype)

    def _compiler(self, device: Device, arrays: tuple[Operand, ...]) -> Compiler:
        return _Compiler(self, device, arrays)


def reversal(tape: Tape, sizes: Shape, dtype: DType) -> Reversal:
    starts, end = [], 0
    for node in tape.results:
        nbytes = volume(tape.terms[node], sizes) * dtype.itemsize
        starts.append(aligned(end, nbytes) // dtype.itemsize)
        end = aligned(end, nbytes) + nbytes
    flat, weights = replace(tape, output=(len(sizes),)), frozenset({tape.leaves - 1})
    return Reversal(flat, (*sizes, end // dtype.itemsize), dtype, False, weights, {}, tuple(starts))


@cut_graphs.register
def _uncut(
    work: Reversal, arrays: tuple[Operand, ...], profile: Profile, workers: int, whole_s: float
) -> Iterator[Graph]:
    return iter(())


class _Compiler(Compiler):
    def run(self) -> tuple[Routine, Demand]:
        if not self._fits(routine := self._build(()).routine):
            raise self._refusal(routine)
        return routine, self._demand(routine)

    def _drafting(self, cuts: tuple[Cut, ...]) -> Iterator[tuple[Shape, Drafted]]:
        work, profile = self._work, self._device.profile
        assert isinstance(work, Reversal)
        strides = [self._strides(array, work.sizes) for array in range(len(self._arrays))]
        lowering = _Lowering(work.tree, work.sizes, work.dtype, strides, profile, False)
        yield (), lowering.with_results_at(work.starts)


class _Lowering(Lowering):
    """A derivative takes the layout in which its node was made, so that a step's way back needs
    no more permutations than the step did."""

    _compiled_step = -1
    """The last whose long sum was cut for the CPU's generated kernels."""

    def with_results_at(self, starts: Sequence[int]) -> Drafted:
        tape = self._tree
        assert isinstance(tape, Tape)
        start_of, mirrors = dict(zip(tape.results, starts)), dict(tape.mirrors)
        made, nodes = dict[int, Tensor](), dict(enumerate(self._arrays[:-1]))
        reader = {x: step for step, pair in reversed(list(enumerate(tape.steps))) for x in pair}
        for self._step, pair in enumerate(tape.steps):
            node, first = tape.leaves + self._step, len(self._drafts)
            (left, right), kept = (nodes[child] for child in pair), self._kept(node)
            model = made.get(mirrors.get(node, -1))
            if node in start_of:
                layout = dense(kept, self._sizes)
                self._into(left, right, Tensor(kept, layout, tape.leaves, offset=start_of[node]))
            elif model and model.layout and volume(kept, self._sizes) > _SMALL:
                nodes[node] = self._into(left, right, Tensor(kept, dict(model.layout)))
            else:
                nodes[node] = made[node] = self._for_reader(left, right, node, reader[node])
            # A second reader mostly wants the copy that the first had made. But sharing it rules
            # out the generated kernels, which need none, and which the CPU has for short sums.
            smaller = min(volume(x.labels, self._sizes) for x in (left, right))
            if not self._on_gpu and smaller > THIN_ELEMENTS and self._step != self._compiled_step:
                for each in self._drafts[first:]:
                    nodes.update({x: each.c for x in pair if each.permutes and each.a is nodes[x]})
        return self._drafted(self._arrays[-1])

    def _into(self, left: Tensor, right: Tensor, target: Tensor) -> Tensor:
        if (made := self._pair(left, right, target.labels, target, frozenset())) is not target:
            self._copy(made, target)
        return target

    def _pair(
        self,
        left: Tensor,
        right: Tensor,
        kept: tuple[int, ...],
        target: Tensor | None,
        summed_next: Set[int],
    ) -> Tensor:
        """A small factor's derivative is a long sum. It may run in parts that are added up."""
        sizes, lone = (
            self._sizes,
            {*left.labels}.symmetric_difference(right.labels).difference(kept),
        )
        smaller = min(volume(each.labels, sizes) for each in (left, right))
        most = smaller // (_LEAST_SHRINKING * volume(kept, sizes))
        is_plain = self._dtype in BLAS_DTYPES and left.layout and right.layout and not lone
        if most < 2 or smaller <= _SMALL or not is_plain:
            return super()._pair(left, right, kept, target, summed_next)
        seconds, outer = self._batched_labels(left, right, kept, most)
        splits = min(_DEEP_SPLITS, _DEEP_ELEMENTS // volume(kept, sizes), most)
        parts = Tensor(kept, dense(kept, sizes), splits=splits)
        deep = Draft(None, left, right, parts, self._step)
        if self._on_gpu and isinstance(kernel := deep.kernel(sizes), Direct) and as_deep(kernel):
            adding_s = self._profile.permute(
                2 * splits * volume(kept, sizes) * self._dtype.itemsize
            )
            unsplit_s = min(iterations(kernel.summed) * _UNSPLIT_TERM_S, _LONGEST_UNSPLIT_S)
            if kernel_s(kernel, self._dtype, self._profile) + adding_s < seconds + unsplit_s:
                result = target or Tensor(kept, None)
                self._drafts += [deep, Draft(None, parts, None, result, self._step)]
                return result
        if not self._on_gpu:
            compiled_s, labels = self._compiled_parts(left, right, kept, most)
            if compiled_s < _LONG_SUM_LOSS * seconds:
                outer, self._compiled_step = labels, self._step
        if not outer:
            return super()._pair(left, right, kept, target, summed_next)
        parts = super()._pair(left, right, (*outer, *kept), None, frozenset())
        if not self._on_gpu:  # NumPy adds quickly only in long runs, so in the parts' own order
            target = Tensor(kept, self._natural_layout(parts, None, kept))
        return self._direct(parts, None, kept, target)

    def _batched_labels(
        self, left: Tensor, right: Tensor, kept: tuple[int, ...], most: int
    ) -> tuple[float, list[int]]:
        """Those that keep the sum from having one stride, and on the CPU enough for all threads."""
        assert left.layout and right.layout
        sizes, profile = self._sizes, self._profile
        summed = outermost_first([x for x in left.labels if x not in kept], left.layout)
        run = max(runs(summed, [left.layout, right.layout], sizes), key=lambda x: volume(x, sizes))
        # BLAS shares out a product's result, so it leaves one this small to a single thread.
        is_serial = volume(kept, sizes) <= _SMALL and volume(left.labels, sizes) >= _SHARED
        is_serial = is_serial and profile.threads > 1 and not self._on_gpu
        options, least = [], 2 * profile.threads if is_serial else 1
        for outer, inner in (([], summed), ([x for x in summed if x not in run], run)):
            while volume(outer, sizes) < least and inner:
                outer, inner = [*outer, inner[0]], inner[1:]
            if volume(outer, sizes) <= most:
                seconds, form = self._quickest(left, right, (*outer, *kept), None, frozenset())
                if form and outer and self._on_gpu:
                    seconds *= _idle_loss(form.gemm)
                options.append((seconds + self._copy_s([*outer, *kept]) * bool(outer), outer))
        return min(options, default=(math.inf, []))

    def _compiled_parts(
        self, left: Tensor, right: Tensor, kept: tuple[int, ...], most: int
    ) -> tuple[float, list[int]]:
        """Labels that leave sums short enough for the CPU's kernels, which need no permutation."""
        assert left.layout and right.layout
        sizes, factors = self._sizes, (left.layout, right.layout)
        summed = [x for x in left.labels if x not in kept]
        outer = sorted(summed, key=lambda x: -min(abs(each[x]) for each in factors))
        while outer and volume(summed, sizes) <= LONGEST_SUM * volume(outer[:-1], sizes):
            outer.pop()
        if not 1 < volume(outer, sizes) <= most:
            return math.inf, []
        layouts = [*factors, dense([*outer, *kept], sizes)]
        seconds = generated_s(Problem(self._dtype, fused_axes(layouts, sizes)), self._profile)
        return seconds + self._copy_s([*outer, *kept]), outer


def _idle_loss(gemm: Gemm) -> float:
    """cuBLAS splits the sums of one product among the multiprocessors, but not those of a batch."""
    tiles = math.ceil(gemm.m.extent / _TILE_SIDE) * math.ceil(gemm.n.extent / _TILE_SIDE)
    return max(_BUSY_TILES / (tiles * max([x.extent for x in gemm.batch], default=1)), 1.0)
