"""The operation that runs several contractions in turn: the terms of a sum, or small steps."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from hybridsched.cost.operation import ON_HOST, Demand, Operand, compile_once
from hybridsched.cost.profile import Device
from hybridsched.errors import MemoryLimitError
from hybridsched.model.bounds import Bounds
from hybridsched.model.dtypes import DType, gpu_supports
from hybridsched.model.network import Shape, Term, dense_strides, fold
from hybridsched.model.units import KIB, rounded_down
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.sums import Summed, find_sums
from hybridsched.planning.tree import Tree

OUTPUT, SCRATCH = -1, -2
_PER_LINK_S = {"cpu": 5e-6, "gpu": 4e-5}  # Python, for a link's views and its launch
_PACKED_BYTES = 256 * KIB
_MINOR = 16  # an input this much smaller than the output gains nothing by being streamed
_FEW_OPERANDS = 4  # a link with more packs its own


class Use(NamedTuple):
    """A view of one of the task's inputs, or of `OUTPUT` or `SCRATCH`, made in this order."""

    array: int
    shape: Shape
    offset: int | None = None
    """Where a dense array of `shape` starts within a flat one."""
    axes: Term | None = None
    """For a diagonal or a broadcast."""
    bounds: Bounds | None = None

    @property
    def is_whole(self) -> bool:
        return self.offset is None and self.axes is None and self.bounds is None


class Link(NamedTuple):
    work: Contraction
    uses: tuple[Use, ...]
    """The operands and then the output."""


class _Reading(NamedTuple):
    shape: Shape
    whole_uses: int
    is_for_small_links: bool


@dataclass(frozen=True)
class Fitted:
    """A chain on one device. `device` has the memory that is left for each link."""

    device: Device
    arrays: list[tuple[Operand, ...]]
    """For each link. Links of the same work on like arrays have the same object."""
    staged: list[int]
    """The inputs that are copied to the GPU first, since several links read them."""
    packed: list[int]
    """The small inputs, which go there first in one copy."""
    makes_output: bool
    """Whether the output is made on the GPU, and copied out at the end."""
    demand: Demand
    sums: dict[int, Summed]
    """By their first links."""


@dataclass(frozen=True, eq=False)
class Chain:
    links: tuple[Link, ...]
    shape: Shape
    dtype: DType
    scratch: int = 0
    """The elements of the results that only later links read."""
    _fitted: dict[object, Fitted] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Chain, (self.links, self.shape, self.dtype, self.scratch)

    @cached_property
    def multiply_adds(self) -> int:
        counts = Counter(link.work for link in self.links)
        return sum(work.multiply_adds * count for work, count in counts.items())

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        return self.fit(device, arrays).demand

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> NoReturn:
        raise AssertionError("each link has its own routine")

    def fit(self, device: Device, arrays: tuple[Operand, ...]) -> Fitted:
        return compile_once(self._fitted, device, arrays, lambda: self._fit(device, arrays))

    def _fit(self, device: Device, arrays: tuple[Operand, ...]) -> Fitted:
        link, itemsize = device.profile.link, self.dtype.itemsize
        here = frozenset({device.name}) if link else ON_HOST
        *inputs, output = arrays
        makes_output = bool(link) and device.name not in output.homes and len(self.links) > 1
        bytes_out = makes_output * math.prod(self.shape) * itemsize
        if makes_output:
            output = Operand(self.dtype, dense_strides(self.shape), here)
        staged, packed = self._staged(device, inputs) if link else ({}, {})
        sizes = [*staged.values(), sum(packed.values())] if packed else [*staged.values()]
        arrived = functools.cache(lambda shape, dtype: Operand(dtype, dense_strides(shape), here))
        for i in (*staged, *packed):
            inputs[i] = arrived(self._read[i].shape, inputs[i].dtype)
        held = sum(map(_allocated, (bytes_out, self.scratch * itemsize, *sizes)))
        if held >= device.memory_bytes:
            raise MemoryLimitError(
                f"a sum or a group of small steps needs {held:,} bytes and more but "
                f"{device.name} may use {device.memory_bytes:,}; raise memory_limit"
            )
        inner = replace(
            device, memory_bytes=rounded_down(device.memory_bytes - held), remote_bytes_per_s=None
        )
        wholes = [*inputs, Operand(self.dtype, (1,), here), output]
        linked, counts = self._linked(wholes)
        demands = [(work.demand(inner, each), n) for (work, each), n in counts.items()]

        def total(name: str) -> Any:
            return sum(getattr(demand, name) * count for demand, count in demands)

        copies_s = (
            sum(map(link.upload, sizes)) + makes_output * link.download(bytes_out) if link else 0
        )
        if rate := device.remote_bytes_per_s:
            read = (math.prod(self._read[i].shape) * x.dtype.itemsize for i, x in enumerate(inputs))
            copies_s += (sum(read) + math.prod(self.shape) * itemsize) / rate
        python_s = len(self.links) * _PER_LINK_S[device.kind]
        sums = find_sums(self.links, linked, inner) if link else {}
        for each in sums.values():
            if tuned := device.profile.tuned.get(each.problem.key):
                python_s += tuned.seconds - each.library_s
        demand = Demand(
            total_s=total("total_s") + copies_s + python_s,
            compute_s=total("compute_s") + python_s,
            transfer_s=total("transfer_s") + copies_s,
            bytes_in=total("bytes_in") + sum(sizes),
            bytes_out=total("bytes_out") + bytes_out,
            workspace_bytes=held + max(demand.workspace_bytes for demand, _ in demands),
            pieces=total("pieces"),
            multiply_adds=total("multiply_adds"),
        )
        return Fitted(inner, linked, list(staged), list(packed), makes_output, demand, sums)

    @cached_property
    def _read(self) -> dict[int, _Reading]:
        read: dict[int, _Reading] = {}
        for link in self.links:
            is_small = len(link.uses) <= _FEW_OPERANDS + 1
            for use in link.uses:
                _, uses, are_small = read.get(use.array, ((), 0, True))
                are_small = are_small and is_small and use.is_whole
                read[use.array] = _Reading(use.shape, uses + use.is_whole, are_small)
        return read

    def _staged(
        self, device: Device, inputs: list[Operand]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """The bytes of the inputs that go ahead alone, and of those that go ahead together."""
        staged, packed, room = {}, {}, device.memory_bytes // 4
        for i, each in enumerate(inputs if len(self.links) > 1 else ()):
            shape, uses, is_for_small_links = self._read[i]
            nbytes = math.prod(shape) * each.dtype.itemsize
            if each.homes != ON_HOST or each.resident or _allocated(nbytes) > room:
                continue
            # Terms whose operands are all there can be summed by one kernel.
            is_minor = uses == 1 and _MINOR * math.prod(shape) <= math.prod(self.shape)
            if is_for_small_links and nbytes <= _PACKED_BYTES and each.dtype == self.dtype:
                packed[i], room = nbytes, room - nbytes
            elif (uses > 1 or is_minor) and each.dtype.isnative and gpu_supports(each.dtype):
                staged[i], room = nbytes, room - _allocated(nbytes)
        return staged, packed

    def _linked(
        self, wholes: list[Operand]
    ) -> tuple[list[tuple[Operand, ...]], Counter[tuple[Contraction, tuple[Operand, ...]]]]:
        """Thousands of links have few kinds of array, so those are told apart by identity."""
        views: dict[object, Operand] = {}
        kinds: dict[object, list[Any]] = {}
        linked = []
        for work, uses in self.links:
            arrays = []
            for use in uses:
                whole = wholes[use.array]
                if use.offset is not None or use.axes is not None:
                    key = id(whole), use.offset is None, use.shape, use.axes
                    whole = views.get(key) or views.setdefault(key, viewed(whole, use))
                arrays.append(whole)
            kind = kinds.setdefault((id(work), *map(id, arrays)), [work, tuple(arrays), 0])
            kind[2] += 1
            linked.append(kind[1])
        counts: Counter[tuple[Contraction, tuple[Operand, ...]]] = Counter()
        for work, each, count in kinds.values():
            counts[work, each] += count
        return linked, counts


def copying(shape: Shape, dtype: DType, adds: bool) -> Contraction:
    labels = tuple(range(len(shape)))
    return Contraction(Tree((labels,), (), labels), shape, dtype, adds)


def adding(shape: Shape, dtype: DType, count: int) -> Chain:
    first, rest = copying(shape, dtype, False), copying(shape, dtype, True)
    links = (Link(rest if i else first, (Use(i, shape), Use(OUTPUT, shape))) for i in range(count))
    return Chain(tuple(links), shape, dtype)


def viewed(whole: Operand, use: Use) -> Operand:
    strides = whole.strides if use.offset is None else dense_strides(use.shape)
    if use.axes is not None and strides is not None:
        strides = fold(use.axes, use.shape, strides)[1]
    return replace(whole, strides=strides)


def _allocated(nbytes: int) -> int:
    return -(-nbytes // 16) * 16
