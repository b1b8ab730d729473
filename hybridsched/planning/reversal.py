"""The operation that runs a tape as one program, and lays the gradients end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hybridsched.cost.operation import Demand, Graph, Operand
from hybridsched.cost.profile import Device, Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.routine import Cut, Routine
from hybridsched.planning.arena import aligned
from hybridsched.planning.assembly import Drafted
from hybridsched.planning.compiler import Compiler
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.drafts import Tensor
from hybridsched.planning.graphs import cut_graphs
from hybridsched.planning.layouts import dense
from hybridsched.planning.lowering import Lowering
from hybridsched.planning.tapes import Tape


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
    def with_results_at(self, starts: Sequence[int]) -> Drafted:
        tape = self._tree
        assert isinstance(tape, Tape)
        start_of, nodes = dict(zip(tape.results, starts)), dict(enumerate(self._arrays[:-1]))
        reader = {x: step for step, pair in reversed(list(enumerate(tape.steps))) for x in pair}
        for self._step, pair in enumerate(tape.steps):
            node, first = tape.leaves + self._step, len(self._drafts)
            left, right = (nodes[child] for child in pair)
            if node in start_of:
                kept = self._kept(node)
                target = Tensor(kept, dense(kept, self._sizes), tape.leaves, offset=start_of[node])
                if (made := self._pair(left, right, kept, target, frozenset())) is not target:
                    self._copy(made, target)
            else:
                nodes[node] = self._for_reader(left, right, node, reader[node])
            # A second reader mostly wants the layout that the first had made. On a GPU, sharing
            # that copy would rule out the generated kernels, which need none.
            for each in () if self._on_gpu else self._drafts[first:]:
                nodes.update({x: each.c for x in pair if each.permutes and each.a is nodes[x]})
        return self._drafted(self._arrays[-1])
