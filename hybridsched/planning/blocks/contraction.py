"""The operation that contracts block tensors. To the router its arrays are flat and dense."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST, ON_HOST, RESIDENT_USES, Demand, Operand, compile_once
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Device, Profile
from hybridsched.model.blocks.legs import digest
from hybridsched.model.blocks.program import FIRST_OPERAND, BlockProgram, Piece, Pieces
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.planning.blocks.copies import most_words
from hybridsched.planning.blocks.cutting import Need, cut_to_fit
from hybridsched.planning.blocks.parts import Geometry, Part
from hybridsched.planning.blocks.sizing import NEEDED, Sizing
from hybridsched.planning.blocks.skeleton import BUFFER, COUNT, RANK
from hybridsched.planning.blocks.tiling import Tiling, tile

_PER_OPERAND_S = 1e-6
_PIECE_S = 2e-3  # planning a piece, its gathers and its scatter when its turn comes
_GATHER_BYTES_PER_S = 1e10

_Compiled = tuple[Callable[[], BlockProgram | Pieces], Demand]


class BlockContraction:
    """One network or a batch of them, or a part of that. Results lie end to end in the output."""

    def __init__(self, part: Part, dtype: DType) -> None:
        self.part, self.dtype = part, dtype
        self.skeleton = part.geometry.skeleton
        self._compiled: dict[object, _Compiled] = {}

    @cached_property
    def sizing(self) -> Sizing:
        return self.part.sizing(compact=False)

    @cached_property
    def shape(self) -> Shape:
        if self.part.has_windows:
            return (self.part.region.stop - self.part.region.start,)
        return (self.sizing.output,)

    @property
    def multiply_adds(self) -> int:
        return int(self.sizing.step_multiply_adds.sum())

    @property
    def nbytes(self) -> int:
        """About what it keeps: its table here and for a device or two, and its lists of blocks."""
        jobs = self.sizing.jobs
        return 2 * self.skeleton.nbytes + (
            3 * (jobs.words.nbytes + jobs.index.nbytes) if jobs else 0
        )

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        return self._compile(device, arrays)[1]

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> BlockProgram | Pieces:
        return self._compile(device, arrays)[0]()

    def tiling(self, profile: Profile) -> Tiling | None:
        """With memory to spare and every array in place; None if blocks are too large for that."""
        jobs = self.sizing.jobs
        return tile(jobs, self.dtype, profile, self.sizing.arena, {}) if jobs else None

    @cached_property
    def _key(self) -> bytes:
        part = self.part
        arrays = part.geometry.sizes, part.lows, part.lengths
        head = repr((part.first, part.last, self.dtype)).encode()
        return digest(self.skeleton.key, head, *[each.tobytes() for each in arrays])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockContraction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<BlockContraction {self._key.hex()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        part = self.part
        window = part.first, part.last, part.lows, part.lengths if part.has_windows else None
        return _load, (self.skeleton, part.geometry.sizes, window, self.dtype)

    def _compile(self, device: Device, arrays: tuple[Operand, ...]) -> _Compiled:
        return compile_once(
            self._compiled, device, arrays, lambda: _Compiler(self, device, arrays).run()
        )


def _load(skeleton: Any, sizes: Any, window: tuple[Any, ...], dtype: DType) -> BlockContraction:
    first, last, lows, lengths = window
    part = Part(Geometry(skeleton, sizes), first, last, lows, sizes if lengths is None else lengths)
    return BlockContraction(part, dtype)


class _Compiler:
    """One program on the arrays as they lie if that fits, and else pieces on compact copies."""

    def __init__(self, work: BlockContraction, device: Device, arrays: tuple[Operand, ...]) -> None:
        self._work, self._device, self._arrays = work, device, arrays
        self._here = device.name if device.kind == "gpu" else HOST
        self._local = [self._here in (HOST, *x.homes) or x.resident for x in arrays]
        self._leaves = np.flatnonzero(work.skeleton.nodes[:, BUFFER] >= FIRST_OPERAND)

    def run(self) -> _Compiled:
        work, device = self._work, self._device
        sizing = work.sizing
        if sizing.jobs and not work.part.has_windows:
            tiling = self._tiling(sizing)
            if tiling.nbytes <= device.memory_bytes:
                program = functools.cache(functools.partial(tiling.program, len(self._leaves)))
                return program, self._demand([self._need(sizing, tiling, 0)])
        pieces = cut_to_fit(work.part, self._assess, device.memory_bytes, device.name)
        routine = Pieces(functools.partial(self._pieces, [part for part, _ in pieces]))
        return lambda: routine, self._demand([need for _, need in pieces])

    def _elements(self, sizing: Sizing) -> list[int]:
        return [*sizing.node_sizes[self._leaves].tolist(), sizing.output]

    def _tiling(self, sizing: Sizing) -> Tiling:
        assert sizing.jobs is not None
        dtype = self._work.dtype
        rooms = {
            i: elements
            for i, (each, elements) in enumerate(zip(self._arrays, self._elements(sizing)))
            if not (self._local[i] and each.dtype == dtype)
        }
        return tile(sizing.jobs, dtype, self._device.profile, sizing.arena, rooms)

    def _assess(self, sizing: Sizing) -> Need:
        """Compact copies are made where their arrays lie, each by a small table of its own."""
        work, elements = self._work, self._elements(sizing)
        itemsize = work.dtype.itemsize
        if sizing.jobs is None:
            weight = float(sum(elements) + sizing.arena) * itemsize
            seconds = weight / self._device.profile.memory_bytes_per_s
            return Need(math.inf, weight, seconds, 0.0, 0, 0, 0)
        sizes = [max(each.dtype.itemsize, itemsize) for each in self._arrays]
        copies = sum([n * size for n, size, local in zip(elements, sizes, self._local) if local])
        nodes = work.skeleton.nodes
        owners = np.repeat(np.arange(len(nodes)), nodes[:, COUNT])[sizing.states == NEEDED]
        boxes = np.bincount(owners, minlength=len(nodes))
        words = most_words(boxes, nodes[:, RANK])[[*self._leaves, *work.part.geometry.roots]].max()
        tiling = self._tiling(sizing)
        extra = copies + max(4 * int(words) + max(elements) // 32 - tiling.workspace_bytes, 0)
        need = self._need(sizing, tiling, extra)
        gather_s = _PIECE_S + sum(elements) * itemsize / _GATHER_BYTES_PER_S
        return replace(need, transfer_s=need.transfer_s + gather_s)

    def _need(self, sizing: Sizing, tiling: Tiling, extra_bytes: int) -> Need:
        profile, output = self._device.profile, len(self._arrays) - 1
        seconds, moved = 0.0, [0, 0]
        for array, elements in enumerate(self._elements(sizing)):
            nbytes = elements * self._work.dtype.itemsize
            if profile.link and not self._local[array]:
                seconds += (profile.link.download if array == output else profile.link.upload)(
                    nbytes
                )
                moved[array == output] += nbytes
            elif array in tiling.rooms:
                seconds += profile.permute(2 * nbytes)
        nbytes, work = tiling.nbytes + extra_bytes, int(sizing.step_multiply_adds.sum())
        return Need(nbytes, nbytes, sum(tiling.launch_s), seconds, moved[0], moved[1], work)

    def _demand(self, needs: list[Need]) -> Demand:
        device, output = self._device, len(self._arrays) - 1
        transfer_s = sum([each.transfer_s for each in needs])
        moved = [sum([x.bytes_in for x in needs]), sum([x.bytes_out for x in needs])]
        for array, elements in enumerate(self._elements(self._work.sizing)):
            operand = self._arrays[array]
            nbytes, link = elements * operand.dtype.itemsize, device.profile.link
            if self._here not in operand.homes and HOST not in operand.homes:
                transfer_s += operand.detour_s
                moved[array == output] += nbytes
            if link and self._here not in operand.homes and operand.resident and array != output:
                uses = RESIDENT_USES if operand.homes == ON_HOST else 1
                transfer_s, moved[0] = transfer_s + link.upload(nbytes) / uses, moved[0] + nbytes
            transfer_s += nbytes / (device.remote_bytes_per_s or math.inf)
        compute_s = sum([each.compute_s for each in needs])
        fixed_s = device.profile.call_s + len(self._arrays) * _PER_OPERAND_S
        return Demand(
            total_s=fixed_s + compute_s + transfer_s,
            compute_s=compute_s,
            transfer_s=transfer_s,
            bytes_in=moved[0],
            bytes_out=moved[1],
            workspace_bytes=int(max([each.nbytes for each in needs], default=0)),
            pieces=max(len(needs), 1),
            multiply_adds=sum([each.multiply_adds for each in needs]),
        )

    def _pieces(self, parts: list[Part]) -> Iterator[Piece]:
        origin = self._work.part.region.start
        for part in parts:
            sizing, shift = part.sizing(compact=True), part.region.start - origin
            leaves = enumerate(self._leaves.tolist())
            gathers = {i: part.moves(node, sizing) for i, node in leaves if sizing.node_sizes[node]}
            roots = [node for node in part.geometry.roots if sizing.node_sizes[node]]
            scatters = tuple(part.moves(node, sizing).reversed().shifted(shift) for node in roots)
            yield Piece(self._tiling(sizing).program(len(self._leaves)), gathers, scatters)


def run_s(work: BlockContraction, profile: Profile) -> float:
    """The kernels' time, with memory to spare."""
    if tiling := work.tiling(profile):
        return sum(tiling.launch_s)
    return work.sizing.arena * 2.0**16 / multiply_add_rate(work.dtype, profile)
