"""The operation that contracts a tree, and its routine for each device."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hybridsched.cost.operation import HOST, ON_HOST, RESIDENT_USES, Demand, Operand, compile_once
from hybridsched.cost.predict import program_s
from hybridsched.cost.profile import Device, Profile
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType, gpu_supports
from hybridsched.model.network import Shape, dense_strides, volume
from hybridsched.model.routine import Buffer, Cut, Routine, count_loads, count_pieces, resized
from hybridsched.model.units import KIB, MIB
from hybridsched.planning.arena import aligned, padded
from hybridsched.planning.cutting import Cutter, Traffic, timing
from hybridsched.planning.layouts import dense, outermost_first
from hybridsched.planning.lowering import Lowering
from hybridsched.planning.tree import Tree

_PACKED_OPERAND_BYTES = 64 * KIB
_PACK_BYTES = 2 * MIB
_OVERLAP_BYTES = 4 * MIB
# Progress, Ctrl-C and cancelling act between pieces, so long ones are cut if that is cheap.
_LONGEST_PIECE_S, _COST_OF_SHORT_PIECES = 2.0, 1.05
_PER_OPERAND_S = 4e-7


@dataclass(frozen=True)
class Contraction:
    tree: Tree
    sizes: Shape
    dtype: DType
    adds: bool = False
    """Whether a run adds to the output, which must then lie on the device and have `dtype`."""
    conjugated: frozenset[int] = frozenset()
    """The operands whose complex conjugates are meant."""
    _compiled: dict[object, tuple[Routine, Demand]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __reduce__(self) -> tuple[object, ...]:
        return Contraction, (self.tree, self.sizes, self.dtype, self.adds, self.conjugated)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.tree, self.sizes, self.dtype, self.adds, self.conjugated))

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.tree.output)

    @property
    def multiply_adds(self) -> int:
        return self.tree.multiply_adds(self.sizes)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        return self._compile(device, arrays)[1]

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> Routine:
        return self._compile(device, arrays)[0]

    def free_output_order(self, profile: Profile, arrays: Sequence[Operand]) -> tuple[int, ...]:
        """The output's axes, outermost first, as the last step would lay them out if it might."""
        shapes = ([self.sizes[label] for label in term] for term in self.tree.array_terms)
        strides = [each.strides or dense_strides(shape) for each, shape in zip(arrays, shapes)]
        lowering = Lowering(self.tree, self.sizes, self.dtype, strides, profile, accumulates=False)
        order = outermost_first(self.tree.output, lowering.free_layout())
        return tuple(map(self.tree.output.index, order))

    def _compile(self, device: Device, arrays: tuple[Operand, ...]) -> tuple[Routine, Demand]:
        if device.kind == "gpu" and not gpu_supports(self.dtype):
            raise DeviceError(f"a GPU has no {self.dtype} arithmetic")
        return compile_once(
            self._compiled, device, arrays, lambda: _Compiler(self, device, arrays).run()
        )


class _Compiler:
    """Decides how each array is reached, then cuts until the workspace fits the device."""

    def __init__(self, work: Contraction, device: Device, arrays: tuple[Operand, ...]) -> None:
        self._work, self._device, self._arrays = work, device, arrays
        self._terms = work.tree.array_terms
        self._on_gpu = device.kind == "gpu"
        self._nbytes = [volume(term, work.sizes) * work.dtype.itemsize for term in self._terms]
        here = device.name if self._on_gpu else HOST
        self._local = [here in x.homes or x.resident or not self._on_gpu for x in arrays]
        self._away = [i for i, x in enumerate(arrays) if here not in x.homes]
        self._packed = self._choose_packed()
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

    def run(self) -> tuple[Routine, Demand]:
        work, device = self._work, self._device
        traffic = [self._traffic(array) for array in self._buffered]
        cutters = [Cutter(work.tree, work.sizes, work.dtype, device.profile, traffic)]
        if self._on_gpu and sum(self._nbytes[i] for i in self._buffered) >= _OVERLAP_BYTES:
            overlapping = copy.copy(cutters[0])
            overlapping.overlap()
            cutters += [overlapping] if overlapping.cuts else []
        # The cutter's model knows no layouts, so the programs themselves decide.
        fitted = {cutter: self._fit(cutter, traffic) for cutter in cutters}
        cutter = min(fitted, key=lambda each: fitted[each][1].total_s)
        demand = fitted[cutter][1]
        if demand.total_s > 2 * _LONGEST_PIECE_S * demand.pieces:
            cutter.share(int(demand.total_s / _LONGEST_PIECE_S), device.profile.memory_bytes_per_s)
            shorter = self._fit(cutter, traffic)
            if shorter[1].total_s <= _COST_OF_SHORT_PIECES * demand.total_s:
                return shorter
        return fitted[cutter]

    def _fit(self, cutter: Cutter, traffic: list[Traffic]) -> tuple[Routine, Demand]:
        device = self._device
        while True:
            routine, copied = self._build(cutter.cuts)
            if routine.workspace_bytes <= device.memory_bytes:
                return routine, self._demand(routine, traffic)
            excess = min(routine.workspace_bytes // device.memory_bytes, 10**100)
            if not cutter.shrink(0.7 * excess, {*copied, *self._buffered}):
                raise MemoryLimitError(
                    f"the smallest piece needs {routine.workspace_bytes:,} bytes but "
                    f"{device.name} may use {device.memory_bytes:,}; raise memory_limit"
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

    def _traffic(self, array: int) -> Traffic:
        profile, operand = self._device.profile, self._arrays[array]
        outward = array == len(self._arrays) - 1
        pinned = operand.pinned and operand.dtype == self._work.dtype
        if profile.link is None or self._local[array]:
            curve = profile.permute
        elif outward:
            curve = profile.link.download_pinned if pinned else profile.link.download
        else:
            curve = profile.link.upload_pinned if pinned else profile.link.upload
        term = self._terms[array]
        return Traffic(tuple(term[axis] for axis in self._order(array)), curve, outward)

    def _build(self, cuts: tuple[Cut, ...]) -> tuple[Routine, set[int]]:
        work = self._work
        accumulates = work.adds or any(cut.label not in work.tree.output for cut in cuts)
        programs, copied = {}, set[int]()
        for extents in itertools.product(*(cut.lengths for cut in cuts)):
            sizes = resized(work.sizes, cuts, extents)
            strides = [self._strides(array, sizes) for array in range(len(self._arrays))]
            lowered = Lowering(
                work.tree, sizes, work.dtype, strides, self._device.profile, accumulates
            ).run()
            programs[extents] = lowered.program
            copied |= lowered.copied
            if lowered.program.arena_bytes > self._device.memory_bytes:
                break  # these cuts will not do, whatever the smaller pieces need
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
            travels = not self._local[array] and count_loads(self._terms[array], cuts) > 1
            buffer = Buffer(aligned(end, nbytes), nbytes, 1 + travels, self._order(array))
            buffers[array], end = buffer, buffer.offset_bytes + buffer.copies * nbytes
        routine = Routine(
            work.dtype,
            self._terms,
            cuts,
            programs,
            buffers,
            packed,
            end,
            work.adds,
            self._conjugated,
        )
        return routine, copied

    def _strides(self, array: int, piece_sizes: Shape) -> Shape:
        term = self._terms[array]
        if array in self._buffered:
            layout = dense([term[axis] for axis in self._order(array)], piece_sizes)
            return tuple(layout[label] for label in term)
        if array in self._packed:
            return dense_strides([self._work.sizes[label] for label in term])
        return self._arrays[array].strides or ()

    def _demand(self, routine: Routine, traffic: list[Traffic]) -> Demand:
        work, profile, cuts = self._work, self._device.profile, routine.cuts
        piece_s = program_s(routine.program, profile)
        piped = timing(piece_s, cuts, traffic, work.sizes, work.dtype, profile)
        linked = [each for i, each in zip(self._buffered, traffic) if not self._local[i]]
        moved = timing(0.0, cuts, linked, work.sizes, work.dtype, profile)
        extra_s, bytes_in, bytes_out = self._unpiped_copies()
        multiply_adds = 0
        for extents in routine.programs:
            count = 1
            for cut, extent in zip(cuts, extents):
                count *= cut.extent // cut.chunk if extent == cut.chunk else 1
            multiply_adds += count * work.tree.multiply_adds(resized(work.sizes, cuts, extents))
        return Demand(
            total_s=piped.total_s + extra_s + len(self._arrays) * _PER_OPERAND_S,
            compute_s=piped.compute_s,
            transfer_s=moved.upload_s + moved.download_s + extra_s,
            bytes_in=moved.bytes_in + bytes_in,
            bytes_out=moved.bytes_out + bytes_out,
            workspace_bytes=routine.workspace_bytes,
            pieces=count_pieces(cuts),
            multiply_adds=multiply_adds,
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
