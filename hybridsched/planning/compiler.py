"""Fits a contraction to a device: how each array is reached, the cuts, and the workspace."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hybridsched.cost.operation import HOST, ON_HOST, RESIDENT_USES, Demand, Operand
from hybridsched.cost.predict import copy_curve, launch_shares_s
from hybridsched.cost.profile import Device, Profile
from hybridsched.cost.shortcuts import launch_scales
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.network import Shape, dense_strides, volume
from hybridsched.model.program import Program
from hybridsched.model.routine import (
    Buffer,
    Cut,
    Routine,
    count_loads,
    count_pieces,
    level_of,
    resized,
)
from hybridsched.model.units import KIB, MIB
from hybridsched.planning.arena import aligned, padded
from hybridsched.planning.assembly import Drafted
from hybridsched.planning.cutting import Cutter
from hybridsched.planning.layouts import dense
from hybridsched.planning.lowering import Lowering
from hybridsched.planning.traffic import Traffic, bounded, timing

if TYPE_CHECKING:
    from hybridsched.planning.contraction import Contraction

_PACKED_OPERAND_BYTES = 64 * KIB
_PACK_BYTES = 2 * MIB
_OVERLAP_BYTES = 4 * MIB
# Progress, Ctrl-C and cancelling act between pieces, so long ones are cut if that is cheap.
_LONGEST_PIECE_S, _COST_OF_SHORT_PIECES = 2.0, 1.05
_PER_OPERAND_S = 4e-7
# The search for better tiles takes some 30 ms, so the copies must cost a run more than that.
_RETILED_LOSS_S = 0.03
# How many more halvings are tried, to make room for results that pieces could share.
_CUTS_FOR_SHARING = 4
# With every label cut to 1, no node needs more room than this: three padded elements, twice.
_BYTES_PER_NODE = 96
_AMPLE_ROOM = 8  # an arena of this share of the budget may grow, to allow shortcuts
_COPIES = ((3, 3), (3, 2))  # of each input and of the output, if room is left; else two


class StepCost(NamedTuple):
    """Over all the pieces of a run."""

    runs: int
    multiply_adds: int
    seconds: float


def step_costs(work: "Contraction", routine: Routine, profile: Profile) -> dict[int, StepCost]:
    costs: dict[int, StepCost] = {}
    for extents, program in routine.programs.items():
        sizes = resized(work.sizes, routine.cuts, extents)
        runs_at = {level: routine.count_runs(extents, level) for level in set(program.levels)}
        runs, seconds = {}, dict[int, float]()
        scales = launch_scales(program, profile)
        for launch, level, scale in zip(program.launches, program.levels, scales):
            for each, share_s in zip(launch, launch_shares_s(launch, work.dtype, profile)):
                runs[each.step] = runs_at[level]  # a step's product is at its highest level
                spent_s = scale * share_s * bounded(runs_at[level])
                seconds[each.step] = seconds.get(each.step, 0.0) + spent_s
        for step, count in runs.items():
            labels = work.tree.involved(step) if work.tree.steps else work.tree.terms[0]
            before = costs.get(step, StepCost(0, 0, 0.0))
            costs[step] = StepCost(
                before.runs + count,
                before.multiply_adds + count * volume(labels, sizes),
                before.seconds + seconds[step],
            )
    return costs


@dataclass(frozen=True)
class _Built:
    routine: Routine
    copied: frozenset[int]
    """The arrays of which the arena holds a copy."""
    shares_all: bool


@dataclass(frozen=True)
class _Fit:
    built: _Built
    demand: Demand
    cutter: Cutter


class Compiler:
    """Decides how each array is reached, then cuts until the workspace fits the device."""

    def __init__(
        self, work: "Contraction", device: Device, arrays: tuple[Operand, ...], packs: bool = True
    ) -> None:
        self._work, self._device, self._arrays = work, device, arrays
        self._terms = work.tree.array_terms
        self._on_gpu = device.kind == "gpu"
        self._nbytes = [volume(term, work.sizes) * work.dtype.itemsize for term in self._terms]
        here = device.name if self._on_gpu else HOST
        self._local = [here in x.homes or x.resident or not self._on_gpu for x in arrays]
        self._away = [i for i, x in enumerate(arrays) if here not in x.homes]
        self._packed = self._choose_packed() if packs else []
        self._conjugated = work.conjugated if work.dtype.kind == "c" else frozenset()
        usable = [x.dtype == work.dtype and x.strides is not None for x in arrays]
        self._buffered = [
            i
            for i in range(len(arrays))
            if i not in self._packed
            and (i in self._conjugated or not (self._local[i] and usable[i]))
        ]
        if work.adds and len(arrays) - 1 in self._buffered:
            raise DeviceError(f"{device.name} can add only to a {work.dtype} array that it holds")
        self._traffic = [self._traffic_of(array) for array in self._buffered]

    def run(self) -> tuple[Routine, Demand]:
        work, device = self._work, self._device
        if device.memory_bytes >= 2 * _BYTES_PER_NODE * (len(work.tree.terms) + 1):
            return self._search()
        # What the search finds depends on the budget. The least budget must not, or the number
        # in the message could be refused in its turn.
        plain = Compiler(work, device, self._arrays, packs=False)
        labels = dict.fromkeys(x for term in reversed(self._terms) for x in term)
        finest = tuple(Cut(x, work.sizes[x], 1) for x in labels if work.sizes[x] > 1)
        smallest = min(
            (
                plain._routine(cuts, plain._programs(cuts, dict(plain._drafting(cuts)), 0))
                for cuts in ((), finest)
            ),
            key=lambda routine: routine.workspace_bytes,
        )
        if smallest.workspace_bytes > device.memory_bytes:
            raise self._refusal(smallest)
        try:
            return self._search()
        except MemoryLimitError:
            return smallest, plain._demand(smallest)

    def _search(self) -> tuple[Routine, Demand]:
        work, device = self._work, self._device
        cutters = [Cutter(work.tree, work.sizes, work.dtype, device.profile, self._traffic)]
        streams = self._on_gpu and sum(self._nbytes[i] for i in self._buffered) >= _OVERLAP_BYTES
        if streams:
            overlapping = copy.copy(cutters[0])
            overlapping.overlap()
            cutters += [overlapping] if overlapping.cuts else []
        # The cutter's model knows no layouts, so the programs themselves decide.
        best = min(map(self._fit, cutters), key=lambda each: each.demand.total_s)
        if streams and best.demand.total_s - best.demand.compute_s > _RETILED_LOSS_S:
            best = self._retiled(best)
        total_s = best.demand.total_s
        if total_s > 2 * _LONGEST_PIECE_S * bounded(best.demand.pieces):
            parts = int(total_s / _LONGEST_PIECE_S)
            best.cutter.share(parts, device.profile.memory_bytes_per_s, in_one_run=True)
            shorter = self._fit(best.cutter)
            best = shorter if shorter.demand.total_s <= _COST_OF_SHORT_PIECES * total_s else best
        routine = best.built.routine
        for copies in _COPIES if streams else ():
            if self._fits(deeper := self._routine(routine.cuts, routine.programs, copies)):
                return deeper, self._demand(deeper)
        return routine, best.demand

    def _retiled(self, fit: _Fit) -> _Fit:
        cutter = copy.copy(fit.cutter)
        room = self._device.memory_bytes - sum(self._nbytes[array] for array in self._packed)
        if not cutter.retile(room, fit.built.routine.program.arena_bytes, fit.built.copied):
            return fit
        return min(fit, self._fit(cutter), key=lambda each: each.demand.total_s)

    def _fit(self, cutter: Cutter) -> _Fit:
        fits: list[_Fit] = []
        while True:
            built = self._build(cutter.cuts)
            if self._fits(built.routine):
                fits.append(_Fit(built, self._demand(built.routine), copy.copy(cutter)))
                if built.shares_all or len(fits) > _CUTS_FOR_SHARING:
                    break
            excess = min(built.routine.workspace_bytes // self._device.memory_bytes, 10**100)
            if cutter.shrink(max(0.7 * excess, 1.4 * bool(fits)), {*built.copied, *self._buffered}):
                continue
            # The parts of a long sum take room although no tensor of the tree does.
            if fits or not cutter.shrink(2.0, range(len(self._arrays))):
                break
        if not fits:
            raise self._refusal(built.routine)
        return min(fits, key=lambda each: each.demand.total_s)

    def _fits(self, routine: Routine) -> bool:
        return routine.workspace_bytes <= self._device.memory_bytes

    def _refusal(self, smallest: Routine) -> MemoryLimitError:
        needed, device = smallest.workspace_bytes, self._device
        return MemoryLimitError(
            f"the smallest piece needs {needed:,} bytes but {device.name} may use "
            f"{device.memory_bytes:,}; raise memory_limit to at least {needed}"
        )

    def _choose_packed(self) -> list[int]:
        packed, room = [], min(_PACK_BYTES, self._device.memory_bytes // 4)
        for i, nbytes in enumerate(self._nbytes[:-1]):
            if not self._local[i] and nbytes <= min(_PACKED_OPERAND_BYTES, room):
                packed.append(i)
                room -= nbytes
        return packed

    def _order(self, array: int) -> tuple[int, ...]:
        strides, axes = self._arrays[array].strides, range(len(self._terms[array]))
        return tuple(sorted(axes, key=lambda axis: -abs(strides[axis])) if strides else axes)

    def _traffic_of(self, array: int) -> Traffic:
        profile, operand = self._device.profile, self._arrays[array]
        outward = array == len(self._arrays) - 1
        pinned = operand.pinned and operand.dtype == self._work.dtype
        if profile.link is None or self._local[array]:
            curve = profile.permute
        else:
            curve = copy_curve(profile.link, outward, pinned)
        term = self._terms[array]
        return Traffic(tuple(term[axis] for axis in self._order(array)), curve, outward)

    def _build(self, cuts: tuple[Cut, ...]) -> _Built:
        """Pieces share all the results that there is room for; the largest are given up first."""
        drafts: dict[Shape, Drafted] = {}
        programs: dict[Shape, Program] = {}
        for extents, drafted in self._drafting(cuts):
            drafts[extents] = drafted
            programs |= self._programs(cuts, {extents: drafted}, 0)
            if programs[extents].arena_bytes > self._device.memory_bytes:
                break  # these cuts will not do, whatever the smaller pieces need
        copied = frozenset(array for each in drafts.values() for array in each.copied)
        unshared = self._routine(cuts, programs)
        most_bytes, tries = math.inf if cuts and self._fits(unshared) else 0, 0
        while most_bytes:
            routine = self._routine(cuts, self._programs(cuts, drafts, most_bytes))
            if self._fits(routine):
                return _Built(routine, copied, shares_all=not tries)
            tries += 1
            most_bytes = max(each.largest_kept_bytes for each in routine.programs.values()) >> tries
        return _Built(unshared, copied, shares_all=not tries)

    def _drafting(self, cuts: tuple[Cut, ...]) -> Iterator[tuple[Shape, Drafted]]:
        work, profile = self._work, self._device.profile
        accumulates = work.adds or any(cut.label not in work.tree.output for cut in cuts)
        for extents in itertools.product(*(cut.lengths for cut in cuts)):
            sizes = resized(work.sizes, cuts, extents)
            strides = [self._strides(array, sizes) for array in range(len(self._arrays))]
            yield (
                extents,
                Lowering(work.tree, sizes, work.dtype, strides, profile, accumulates).run(),
            )

    def _programs(
        self, cuts: tuple[Cut, ...], drafts: Mapping[Shape, Drafted], most_kept_bytes: float
    ) -> dict[Shape, Program]:
        levels = [level_of(term, cuts) for term in self._terms]
        ample_bytes = self._device.memory_bytes // _AMPLE_ROOM
        return {at: x.assemble(levels, most_kept_bytes, ample_bytes) for at, x in drafts.items()}

    def _routine(
        self,
        cuts: tuple[Cut, ...],
        programs: Mapping[Shape, Program],
        copies: tuple[int, int] = (2, 2),
    ) -> Routine:
        work = self._work
        end = max(program.arena_bytes for program in programs.values())
        packed = {}
        if self._packed:
            end = aligned(end, sum(self._nbytes[array] for array in self._packed))
        for array in self._packed:
            packed[array], end = end, end + self._nbytes[array]
        sizes = resized(work.sizes, cuts, [cut.chunk for cut in cuts])
        buffers = {}
        for array in self._buffered:
            nbytes = padded(volume(self._terms[array], sizes) * work.dtype.itemsize)
            loads = 1 if self._local[array] else count_loads(self._terms[array], cuts)
            count = min(loads, copies[array == len(self._arrays) - 1])
            buffer = Buffer(aligned(end, nbytes), nbytes, count, self._order(array))
            buffers[array], end = buffer, buffer.offset_bytes + count * nbytes
        terms, conjugated = self._terms, self._conjugated
        return Routine(
            work.dtype, terms, cuts, programs, buffers, packed, end, work.adds, conjugated
        )

    def _strides(self, array: int, piece_sizes: Shape) -> Shape:
        term = self._terms[array]
        if array in self._buffered:
            layout = dense([term[axis] for axis in self._order(array)], piece_sizes)
            return tuple(layout[label] for label in term)
        if array in self._packed:
            return dense_strides([self._work.sizes[label] for label in term])
        return self._arrays[array].strides or ()

    def _demand(self, routine: Routine) -> Demand:
        work, profile, cuts = self._work, self._device.profile, routine.cuts
        costs = step_costs(work, routine, profile).values()
        compute_s = sum(each.seconds for each in costs)
        piped = timing(compute_s, cuts, self._traffic, work.sizes, work.dtype, profile)
        linked = [each for i, each in zip(self._buffered, self._traffic) if not self._local[i]]
        moved = timing(0.0, cuts, linked, work.sizes, work.dtype, profile)
        extra_s, bytes_in, bytes_out = self._unpiped_copies()
        return Demand(
            total_s=piped.total_s + extra_s + len(self._arrays) * _PER_OPERAND_S,
            compute_s=piped.compute_s,
            transfer_s=moved.upload_s + moved.download_s + extra_s,
            bytes_in=moved.bytes_in + bytes_in,
            bytes_out=moved.bytes_out + bytes_out,
            workspace_bytes=routine.workspace_bytes,
            pieces=count_pieces(cuts),
            multiply_adds=sum(each.multiply_adds for each in costs),
        )

    def _unpiped_copies(self) -> tuple[float, int, int]:
        """Seconds, bytes in and bytes out of what is copied before the pieces or after them."""
        link, output = self._device.profile.link, len(self._arrays) - 1
        moved = [sum(self._nbytes[array] for array in self._packed), 0]
        seconds = link.upload(moved[0]) if link and moved[0] else 0.0
        for array in self._away:
            operand, nbytes = self._arrays[array], self._nbytes[array]
            if HOST not in operand.homes:
                seconds += operand.detour_s
                moved[array == output] += nbytes
            if link and self._local[array] and array != output:
                seconds += link.upload(nbytes) / (RESIDENT_USES if operand.homes == ON_HOST else 1)
                moved[0] += nbytes
        if rate := self._device.remote_bytes_per_s:
            seconds += sum(self._nbytes) / rate
        return seconds, moved[0], moved[1]
