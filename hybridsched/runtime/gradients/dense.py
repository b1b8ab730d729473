"""The ways to a dense network's gradients. Each gives NumPy or CuPy arrays, conjugated."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType, compute_dtype
from hybridsched.model.network import Expression, Network, Shape
from hybridsched.model.routine import Cut, count_pieces, lengths, pieces, resized
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.outer_cuts import cuts_to_fit
from hybridsched.planning.reversal import Reversal, reversal
from hybridsched.planning.tapes import Tape, reverse
from hybridsched.runtime.arrays import homes
from hybridsched.runtime.binding import Binding
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.call import Call
from hybridsched.runtime.calls import bind, contract_with
from hybridsched.runtime.gradients.stepwise import Steps, spread_for
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.placement import result_home
from hybridsched.runtime.report import Report, make_report
from hybridsched.runtime.request import Options
from hybridsched.runtime.segments import part_for

_WORTH_A_CALL_S = 2e-4
_PIECE_S, _PIECE_OPERAND_S = 5e-5, 3e-6  # Python, for a piece and for each of its arrays
_SHRINKINGS = 8


def quickest_way(
    call: Call, arrays: Sequence[Any], dtype: DType, wanted: Sequence[int]
) -> "Taped | Separate":
    """`arrays` are the operands and then the cotangent."""
    forward = call.schedule
    shares_nothing = forward and call.tree.leaves == 2 and forward.predicted_s > _WORTH_A_CALL_S
    if forward is None or len(wanted) < 2 or shares_nothing:
        return Separate(call, dtype, wanted)
    device, ways = forward.routes[0].device, []
    for tape, cuts in _candidates(call, wanted, device.memory_bytes / dtype.itemsize):
        with contextlib.suppress(MemoryLimitError):
            ways.append(Taped(call, tape, wanted, dtype, arrays, cuts))
            if device.kind == "cpu" or ways[-1].is_on_gpu:
                break
    best = min(ways, key=lambda each: each.predicted_s, default=None)
    if best is None or (best.repeats and len(wanted) * forward.predicted_s < best.predicted_s):
        return Separate(call, dtype, wanted)
    return best


class Separate:
    """Each gradient is a contraction of its own, which makes anew all that it needs."""

    held_bytes, is_whole = 0, False

    def __init__(self, call: Call, dtype: DType, wanted: Sequence[int]) -> None:
        self._steps, self._calls = Steps(call, dtype, wanted, 0), list[Call]()

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        calls = []

        def contract(subscripts: Subscripts, values: Sequence[Any], options: Options) -> Any:
            call, operands = bind(subscripts, options, values, None)
            calls.append(call)
            return call(operands, None)

        made = self._steps.run(contract, arrays[:-1], flat.conjugate(arrays[-1]))
        self._calls = calls
        return [_conjugated(flat.bare(each)) for each in made]

    def reports(self) -> list[tuple[Report, int]]:
        return [(replace(each.report(), steps=()), 1) for each in self._calls]


class Taped:
    """One program makes all the gradients; with cuts it runs on each piece, and they add up."""

    def __init__(
        self,
        call: Call,
        tape: Tape,
        wanted: Sequence[int],
        dtype: DType,
        arrays: Sequence[Any],
        cuts: tuple[Cut, ...],
    ) -> None:
        self._call, self._dtype, self._cuts = call, dtype, cuts
        network, labels = call.expression.network, {cut.label for cut in cuts}
        self._axes = (*call.expression.axes, network.output)
        own = {node: labels.intersection(self._axes[i]) for i, node in zip(wanted, tape.results)}
        # The results of uncut operands come first, so that one addition serves them all.
        whole, self._cut = [x for x in own if not own[x]], [x for x in own if own[x]]
        self._lone = {node: own[node].difference(tape.terms[node]) for node in self._cut}
        """The cut labels that only its operand has: along these, each piece has the same result."""
        self._tape = replace(tape, results=(*whole, *self._cut))
        self._work = reversal(self._tape, network.sizes, compute_dtype(dtype))
        self._places = [*map(_places(self._work).get, tape.results)]
        self._spreads = {
            number: spread
            for number, (i, node) in enumerate(zip(wanted, tape.results))
            if (spread := spread_for(call.expression, i, tape.terms[node]))
        }
        self.is_whole = not self._spreads
        """Whether the gradients are parts of one array."""
        self._home: Any = result_home(arrays, None)
        self._bindings: dict[Shape, tuple[Reversal, Binding]] = {}
        first = next(pieces(cuts))
        work, self._binding = self._bound(lengths(first), self._parts(arrays, first))
        self.held_bytes = work.shape[0] * work.dtype.itemsize if cuts else 0

    @property
    def repeats(self) -> bool:
        """Whether some steps run more than once."""
        return bool(self._cuts) or len(self._tape.steps) > 3 * len(self._call.tree.steps)

    @property
    def is_on_gpu(self) -> bool:
        return any(x.device.kind == "gpu" for each in self._binding.rivals for x in each.routes)

    @property
    def predicted_s(self) -> float:
        piece_s = self._binding.rivals[0].predicted_s + _PIECE_S
        return min(count_pieces(self._cuts), 1e250) * (piece_s + _PIECE_OPERAND_S * len(self._axes))

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        made: list[Any] = []
        if self._cuts:
            whole = self._summed(arrays)
        elif (whole := self._new_output()) is None:
            whole = flat.bare(self._binding(arrays, None))
        else:  # hundreds of CuPy's views take as long as the kernels, so they are made meanwhile
            self._binding(arrays, whole, lambda _: made.extend(flat.views(whole, self._places)))
        made = made[: len(self._places)] or flat.views(whole, self._places)
        _conjugated(whole)
        for number, spread in self._spreads.items():
            made[number] = flat.bare(
                spread.apply(contract_with, made[number], self._call, self._dtype)
            )
        return made

    def reports(self) -> list[tuple[Report, int]]:
        report = make_report(self._call.expression, self._dtype, *self._binding.last_run())
        return [(report, count_pieces(self._cuts))]

    def _new_output(self) -> Any:
        """None unless the gradients are the caller's CuPy arrays."""
        if self._cuts or self._home in (None, HOST):
            return None
        return this_machine().gpu(self._home).empty_for_caller(self._work.shape, self._work.dtype)

    def _summed(self, arrays: Sequence[Any]) -> Any:
        tape, cuts, total, totals = self._tape, self._cuts, None, []
        places = _places(self._work)
        shared = places[self._cut[0]][0] if self._cut else self._work.shape[0]
        for piece in pieces(cuts):
            parts = self._parts(arrays, piece)
            work, binding = self._bindings.get(lengths(piece)) or self._bound(lengths(piece), parts)
            made, own = binding(parts, None), _places(work)
            home, end = homes(made)[0], min(shared, own[self._cut[0]][0] if self._cut else shared)
            with flat.computing(home):
                if total is None:
                    total = flat.empty(home, self._work.shape[0], work.dtype)
                    total.fill(0)
                    totals = flat.views(total, [places[node] for node in self._cut])
                total[:end] += made[:end]
                terms = flat.views(made, [own[node] for node in self._cut])
                later = {cut.label for cut, part in zip(cuts, piece) if part.start}
                for node, whole, term in zip(self._cut, totals, terms):
                    if later.isdisjoint(self._lone[node]):
                        view = part_for(whole, tape.terms[node], cuts, piece)
                        view += term
            del made, terms, parts
        return total

    def _parts(self, arrays: Sequence[Any], piece: tuple[slice, ...]) -> Sequence[Any]:
        if not self._cuts:
            return arrays
        return [
            part_for(flat.bare(x), axes, self._cuts, piece) for x, axes in zip(arrays, self._axes)
        ]

    def _bound(self, extents: Shape, arrays: Sequence[Any]) -> tuple[Reversal, Binding]:
        call, tape, options = self._call, self._tape, self._call.options
        sizes = resized(call.expression.network.sizes, self._cuts, extents)
        work = reversal(tape, sizes, self._work.dtype)
        if self._cuts and options.memory_limit:
            if (left := options.memory_limit - work.shape[0] * work.dtype.itemsize) <= 0:
                raise MemoryLimitError("a piece's gradients alone exceed memory_limit")
            options = replace(options, memory_limit=left)
        network = Network(tape.terms[: tape.leaves], work.tree.output, work.sizes)
        shapes = tuple([each.shape for each in arrays])
        expression = Expression(network, call.expression.names, shapes, self._axes)
        binding = Binding(
            work, expression, work.dtype, arrays, self._new_output(), options, exact=False
        )
        return self._bindings.setdefault(extents, (work, binding))


def _candidates(
    call: Call, wanted: Sequence[int], most: float
) -> Iterator[tuple[Tape, tuple[Cut, ...]]]:
    """The tape that keeps everything; then the least work that seems to fit ever less room."""
    sizes, steps = call.expression.network.sizes, len(call.tree.steps)
    yield (whole := reverse(call.tree, sizes, wanted)), ()
    counts = sorted({max(round(steps**power), 2) for power in (0.75, 0.5, 0.33, 0)}, reverse=True)
    tapes = [whole, *[reverse(call.tree, sizes, wanted, kept) for kept in counts]]
    always = [whole.terms[node] for node in (*range(whole.leaves), *whole.results)]
    for shrinking in range(_SHRINKINGS):
        fittings = [(cuts_to_fit(x, sizes, most * 0.7**shrinking, always), x) for x in tapes]
        fitting, tape = min(fittings, key=lambda each: each[0].work)
        yield tape, fitting.cuts


def _places(work: Reversal) -> dict[int, tuple[int, int, Shape]]:
    """Each result's start and end in the output, and its shape."""
    tape = work.tree
    assert isinstance(tape, Tape)
    shapes = (tuple([work.sizes[x] for x in tape.terms[node]]) for node in tape.results)
    found = zip(tape.results, work.starts, shapes)
    return {node: (start, start + math.prod(shape), shape) for node, start, shape in found}


def _conjugated(array: Any) -> Any:
    """In place."""
    if array.dtype.kind == "c":
        with flat.computing(homes(array)[0]):
            np.conjugate(array, out=array)
    return array
