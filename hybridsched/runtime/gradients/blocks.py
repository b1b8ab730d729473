"""The gradients of a block-sparse network, in waves of steps that share their launches."""

import itertools
import threading
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import MemoryLimitError
from hybridsched.model.blocks import moves, packing
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import same_sectors, without_charges
from hybridsched.model.blocks.network import with_every_block
from hybridsched.model.blocks.structure import Structure
from hybridsched.model.dtypes import DType
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.blocks.matching import folded_pattern
from hybridsched.planning.blocks.tapes import laid_out, needed_blocks
from hybridsched.planning.tapes import Segment, reverse, segments
from hybridsched.planning.tree import build_tree
from hybridsched.runtime.arrays import Blocked, Resident, on_host
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.batch import make_request
from hybridsched.runtime.blocks.call import BatchCall, BlockCall
from hybridsched.runtime.blocks.copying import load_moves
from hybridsched.runtime.blocks.uncharged import uncharged
from hybridsched.runtime.gradients.stepwise import spread_for
from hybridsched.runtime.gradients.waves import Queued, Wave
from hybridsched.runtime.report import Report, graph_report
from hybridsched.runtime.request import Options
from hybridsched.runtime.segments import subscripts_of

_WAVE_S = {"cpu": 3e-5, "gpu": 6e-5}  # Python, and on a GPU the wait for the last launch
_FEW_OPERANDS = 7  # for which the best path is found at once


class InBlocks:
    """Gives a block tensor's gradient on its blocks, and a dense operand's as an array."""

    def __init__(self, call: BlockCall, dtype: DType, wanted: Sequence[int]) -> None:
        self._batch, self._dtype, self._wanted = call._batch, dtype, wanted
        self._network = network = call._batch.networks[0]
        tree = build_tree(network.expression.network, call.pairs)
        tape = reverse(tree, network.expression.network.sizes, wanted)
        self._tape = tape = laid_out(tape, [int(leg.sizes.max(initial=1)) for leg in network.legs])
        self._structures: dict[Any, Structure] = dict(enumerate(map(uncharged, network.structures)))
        self._constants: dict[Any, Any] = {}
        self._options = Options(dtype, "auto", call._options.device, call._options.memory_limit)
        self._stages = self._staged(range(len(tape.terms)))
        if forward := call.schedule:
            kind = forward.routes[0].device.kind
            self._options = replace(self._options, device=kind)
            repeated_s = (len(wanted) - 3) * forward.routes[0].demand.compute_s
            if (
                tree.leaves <= _FEW_OPERANDS
                and repeated_s < (len(self._stages) - 1) * _WAVE_S[kind]
            ):
                self._stages = self._staged(())
        self._waves: list[Wave] = []
        self._queued: Queued | None = None
        self._is_apart = False
        """Whether each gradient has a wave of its own, for want of memory."""
        self._needed: dict[int, Ints] = {}
        self._narrowings: dict[tuple[int, str], Any] = {}
        self.held_bytes = 0
        self._lock = threading.Lock()

    def __call__(self, given: Sequence[Any], operands: Sequence[Any], cotangent: Any) -> list[Any]:
        """`operands` are the `given` ones, with dense matrices as block tensors."""
        with self._lock:  # a run plans each wave that it is the first to reach
            return self._gradients(given, operands, cotangent)

    def _gradients(
        self, given: Sequence[Any], operands: Sequence[Any], cotangent: Any
    ) -> list[Any]:
        buffers = [*self._batch.buffers(operands), flat.conjugate(self._weights(cotangent))]
        if not self._waves:
            self._needed = self._needed_blocks(given)
        is_resident = any(isinstance(each, Resident) for each in buffers)
        if self._options.device == "gpu":  # so that what one wave makes stays there for the next
            buffers = [x if isinstance(x, Resident) else Resident(HOST, x) for x in buffers]
        try:
            made = self._run(buffers, is_resident)
        except MemoryLimitError:
            self._stages = [[each] for each in self._staged(())[0]]
            self._waves, self.held_bytes, self._queued, self._is_apart = [], 0, None, True
            made = self._run(buffers, is_resident)
        return [
            self._gradient(given[i], i, ("result", node), made["result", node])
            for i, node in zip(self._wanted, self._tape.results)
        ]

    def reports(self) -> list[tuple[Report, int]]:
        bindings = [wave.call.binding for wave in self._waves]
        runs = ((x.schedule, {}, None) if self._queued else x.last_run() for x in bindings)
        return [(graph_report(1, (), self._dtype, *each), 1) for each in runs]

    def _needed_blocks(self, given: Sequence[Any]) -> dict[int, Ints]:
        tape, expression = self._tape, self._network.expression
        terms = enumerate((*expression.axes, expression.network.output))
        leaves = [folded_pattern(axes, self._structures[i].sectors)[0] for i, axes in terms]
        results = zip(self._wanted, tape.results)
        wanted = {node: leaves[i] for i, node in results if isinstance(given[i], Blocked)}
        return needed_blocks(tape, leaves, wanted)

    def _staged(self, stored: Container[int]) -> list[list[Segment]]:
        """The results come last and together, so that their buffer holds nothing else."""
        tape, depth = self._tape, dict[int, int]()
        parts = segments(tape, tape.results, stored)
        stages: dict[int, list[Segment]] = {}
        for part in (each for each in parts if each.node not in tape.results):
            depth[part.node] = 1 + max(depth.get(source, 0) for source in part.sources)
            stages.setdefault(depth[part.node], []).append(part)
        last = [each for each in parts if each.node in tape.results]
        return [*[stages[level] for level in sorted(stages)], last]

    def _run(self, leaves: Sequence[Any], is_resident: bool) -> dict[Any, Any]:
        buffers: dict[Any, Any] = dict(enumerate(leaves))

        def keep(wave: Wave, whole: Any, is_last: bool) -> None:
            if is_last:
                whole = flat.conjugate(whole if is_resident else on_host(whole))
            parts = flat.views(flat.array_in(whole, home := flat.home_of([whole])), wave.places)
            stays = isinstance(whole, Resident)
            buffers.update(
                zip(wave.results, [Resident(home, x) for x in parts] if stays else parts)
            )

        if self._queued:
            keep(self._waves[-1], Resident(self._queued.gpu, self._queued(leaves)), True)
            return buffers
        is_first = not self._waves
        for number, stage in enumerate(self._stages):
            if number == len(self._waves):
                self._waves.append(self._wave(stage, buffers))
            wave = self._waves[number]
            operands = [buffers.get(x, self._constants.get(x)) for x in wave.sources]
            keep(wave, wave.call.binding(operands, None), stage[0].node in self._tape.results)
        is_plain = not (self._options.memory_limit or self._is_apart or self._constants)
        if is_first and is_plain and len(self._waves) > 1:
            self._queued = Queued.of(self._waves)
        return buffers

    def _wave(self, stage: Sequence[Segment], buffers: dict[Any, Any]) -> Wave:
        expression, tape, options = self._network.expression, self._tape, self._options
        requests, sources, keys = [], list[Any](), list[Any]()
        for part in stage:
            own: list[Any] = [*part.sources]
            subscripts = subscripts_of(expression, tape, own, tape.terms[part.node])
            keys.append(("result", part.node) if part.node in tape.results else part.node)
            only = self._needed.get(part.node)
            if part.node in tape.results:
                operand = self._wanted[tape.results.index(part.node)]
                if spread := spread_for(expression, operand, tape.terms[part.node]):
                    inputs = subscripts.inputs + spread.subscripts.inputs[1:]
                    subscripts, only = Subscripts(inputs, spread.subscripts.output), None
                    own += [self._constant(*factor) for factor in spread.factors]
            data = [buffers.get(x, self._constants.get(x)) for x in own]
            operands = [self._batch._make(self._structures[x], y) for x, y in zip(own, data)]
            request = make_request(subscripts, operands, options)
            requests.append(request._replace(network=replace(request.network, only=only)))
            sources += own
        if limit := options.memory_limit:
            options = replace(options, memory_limit=limit // 2 if len(self._stages) > 1 else limit)
        call = BatchCall(requests, options, reused=False, exact=False)
        if stage[0].node not in tape.results:
            self.held_bytes += call.batch.work.shape[0] * self._dtype.itemsize
            if limit and self.held_bytes > limit // 2:
                raise MemoryLimitError("the intermediates are too large to keep")
        sizes = [each.size for each in call.batch._results]
        self._structures.update(zip(keys, call.batch._results))
        bounds = itertools.pairwise(itertools.accumulate([0, *sizes]))
        return Wave(call, sources, keys, [(start, end, (end - start,)) for start, end in bounds])

    def _constant(self, label: int, axes: int) -> Any:
        """The key of a leg's ones, or of its identity matrix."""
        leg, key = without_charges(self._network.legs[label]), ("ones", label, axes)
        sectors = np.arange(len(leg.sizes)).repeat(axes).reshape(-1, axes)
        blocks = [(np.ones if axes == 1 else np.eye)(n) for n in leg.sizes.tolist()]
        self._structures[key] = structure = Structure([leg] * axes, (), sectors)
        self._constants[key] = packing.pack_blocks(blocks, structure, self._dtype)
        return key

    def _weights(self, cotangent: Any) -> Any:
        legs, leaf = self._network.result_legs, self._tape.leaves - 1
        if isinstance(cotangent, Blocked) and all(
            map(same_sectors, cotangent._structure.legs, legs)
        ):
            if leaf not in self._structures:
                self._structures[leaf] = uncharged(cotangent._structure)
            return cotangent._data
        if leaf not in self._structures:
            self._structures[leaf] = with_every_block([*map(without_charges, legs)])
        return packing.pack(on_host(cotangent), self._structures[leaf], self._dtype)

    def _gradient(self, operand: Any, number: int, key: Any, data: Any) -> Any:
        made = self._structures[key]
        if not isinstance(operand, Blocked):
            return flat.like(packing.unpack(flat.read(data), made), [data])
        own = operand._structure
        if own != self._network.structures[number]:  # its sectors were merged to meet others
            dense = packing.unpack(flat.read(data), made)
            data = flat.like(packing.pack(dense, own, self._dtype), [data])
        elif own.pattern != made.pattern:
            data = self._narrowed(number, made, own, data)
        return operand._make(own, data)

    def _narrowed(self, number: int, made: Structure, own: Structure, data: Any) -> Any:
        home = flat.home_of([data])
        if (known := self._narrowings.get((number, home))) is None:
            copies = moves.narrowing(made, own)
            known = load_moves(copies, 1, self._dtype, home), copies.elements < own.size
            self._narrowings[number, home] = known
        (run, has_gaps), target = known, flat.empty(home, own.size, self._dtype)
        if has_gaps:
            with flat.computing(home):
                target.fill(0)
        if run:
            run([flat.array_in(data, home), target], None)
        return flat.like(target, [data])
