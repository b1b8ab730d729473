"""Matrices of one size along leading axes: a procedure that goes through them in pieces."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.small_solves import FACTORISES, LARGEST, LARGEST_TINY
from hybridsched.cost.operation import HOST, Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.linalg.batches import jobs, large
from hybridsched.linalg.batches.express import hurry
from hybridsched.linalg.batches.jobs import INT32
from hybridsched.linalg.batches.pieces import Piece, entry_stride
from hybridsched.linalg.calls import apply
from hybridsched.linalg.questions import Question
from hybridsched.linalg.settings import Settings
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.model.network import Shape, dense_strides
from hybridsched.model.routine import Region
from hybridsched.model.units import GIB
from hybridsched.runtime.arrays import element_strides

_NAMES = {1: ("a",), 2: ("a", "b"), 3: ("a", "piv", "b")}
_MOST_STAGED_BYTES = GIB
_MOST_MULTIPLY_ADDS = {"cpu": 2**37, "gpu": 2**42}  # of a piece, so that a job can be cancelled
_SHARED_ELEMENTS = 2**17  # from so many repeats of its elements, a matrix gets pieces of its own


def answer_stack(question: Question, arrays: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
    work = _checked(question, *[(each.shape, each.dtype) for each in arrays])
    options, cluster, report = settings
    is_free = options.device != "cpu" and options.memory_limit is cluster is report is None
    if is_free and (made := hurry(work, arrays)):
        return made
    made = apply(work, arrays, settings)
    return made if len(work.results) > 1 else (made,)


@functools.lru_cache(maxsize=1024)
def _checked(question: Question, *operands: tuple[Shape, DType]) -> "Stack":
    names, shapes = _NAMES[len(operands)], tuple(shape for shape, _ in operands)
    dtypes = {name: dtype for name, (_, dtype) in zip(names, operands)}
    a, b = shapes[0], shapes[-1]
    if len(a) < 2 or a[-1] != a[-2]:
        raise InputError(f"a has shape {a}, but its last two axes must be a square matrix")
    cores = [a[-2:]]
    if "piv" in dtypes:
        jobs.check_pivot_dtype(dtypes.pop("piv"), "piv")
        cores.append(a[-1:])
        if shapes[1] != a[:-1]:
            raise InputError(f"a has shape {a}, so piv must have {a[:-1]}, not {shapes[1]}")
    batch = a[:-2]
    if question.is_solve:
        cores.append(b[-2:])
        if b[-2:][:1] != a[-1:]:
            hint = "; a batch of vectors is b[..., None]" if b[-1:] == a[-1:] else ""
            raise InputError(f"a has shape {a} and b has shape {b}: b needs {a[-1]} rows{hint}")
        try:
            batch = np.broadcast_shapes(batch, b[:-2])
        except ValueError:
            raise InputError(
                f"a has shape {a} and b has shape {b}: "
                f"the batches {a[:-2]} and {b[:-2]} do not broadcast"
            ) from None
    return Stack(question, shapes, tuple(cores), batch, working_dtype(**dtypes))


class _Lie(NamedTuple):
    """How an array reaches the device."""

    dtype: DType
    strides: Shape | None
    is_there: bool


class _Cut(NamedTuple):
    entries: int
    """Of a piece."""
    nbytes: int
    in_place: tuple[bool, ...]
    """For each operand, and for the output."""


@dataclass(frozen=True)
class Stack(Procedure):
    question: Question
    shapes: tuple[Shape, ...]
    cores: tuple[Shape, ...]
    """Of each operand, the axes after its batch."""
    batch: Shape
    working: DType

    @property
    def name(self) -> str:
        return f"batched {self.question.kind}"

    @property
    def n(self) -> int:
        return self.cores[0][0]

    @property
    def columns(self) -> int:
        return math.prod(self.cores[-1][1:]) if self.question.is_solve else 0

    def __hash__(self) -> int:
        return hash((self.question, self.shapes))

    @functools.cached_property
    def results(self) -> tuple[Result, ...]:
        results = [Result(self.batch + self.cores[-1], self.working)]
        if self.question.kind == "lu_factor":
            results.append(Result((*self.batch, self.n), INT32))
        return (*results, *[Result(self.batch, INT32)] * self.question.return_info)

    @property
    def multiply_adds(self) -> int:
        each, factorising = (
            jobs.multiply_adds(self.question, self.n, k) for k in (self.columns, 0)
        )
        count = math.prod(self.batch)
        return count * (each - factorising) + min(count, self._matrices) * factorising

    @property
    def calibrated_dtype(self) -> DType | None:
        return self.working if self.n > LARGEST else None

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        lies = tuple(_Lie(x.dtype, x.strides, is_there(x, device)) for x in arrays)
        cut, count = _cut(self, device, lies), math.prod(self.batch)
        pieces = max(-(-count // cut.entries), 1)
        if self.n > LARGEST:
            demand = large.demand(self.question, self.n, self._width, self.working, device)
            compute_s = demand.compute_s * min(count, self._matrices)
        else:
            sizes = float(self.n), float(self.columns)
            compute_s = jobs.predicted_s(self.question, *sizes, count, self.working, device.profile)
        sizes_bytes = [math.prod(shape) * x.dtype.itemsize for shape, x in zip(self.shapes, arrays)]
        sizes_bytes.append(sum(each.nbytes for each in self.results))
        return priced(self, device, arrays, sizes_bytes, compute_s, cut.nbytes, pieces)

    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        home = HOST if device.kind == "cpu" else device.name
        if 0 in self.batch:
            return
        layouts = [(x.dtype, x.strides, isinstance(x, np.ndarray)) for x in arrays]
        cut = _cut_for_run(self, device, *layouts)
        results, is_whole = self.views(arrays[-1]), cut.entries >= math.prod(self.batch)
        for region, start in [((), 0)] if is_whole else self._regions(cut.entries):
            piece = Piece(self.question, self.working, self.batch, region, start, home)
            piece.answer(device, arrays[:-1], self.cores, results, cut.in_place)
            if on_piece:
                on_piece()

    @property
    def _matrices(self) -> int:
        return math.prod(self.shapes[0][:-2])

    @property
    def _repeats(self) -> int:
        """How many entries in a row have the same matrix."""
        own, repeats = self.shapes[0][:-2], 1
        for axis in range(1, len(self.batch) + 1):
            if axis <= len(own) and own[-axis] != 1:
                break
            repeats *= self.batch[-axis]
        return max(repeats, 1)

    @property
    def _width(self) -> int:
        return self.columns * self._repeats

    def _regions(self, entries: int) -> Iterator[tuple[Region, int]]:
        for index, start in host_memory.chunks(np.broadcast_to(0, self.batch), entries):
            yield host_memory.as_region(index, len(self.batch)), start


@functools.lru_cache(maxsize=1024)
def _cut_for_run(work: Stack, device: Device, *arrays: tuple[DType, Shape | None, bool]) -> _Cut:
    """From each array's dtype, its strides in bytes, and whether it is NumPy's."""
    lies = []
    for shape, (dtype, strides, is_numpy) in zip((*work.shapes, work.shape), arrays):
        is_home = strides is not None and is_numpy == (device.kind == "cpu")
        lies.append(_Lie(dtype, strides and element_strides(shape, strides, dtype), is_home))
    return _cut(work, device, tuple(lies))


def _cut(work: Stack, device: Device, lies: tuple[_Lie, ...]) -> _Cut:
    """As many entries as fit, or one."""
    question, n, size = work.question, work.n, work.working.itemsize
    count, is_gpu = math.prod(work.batch), device.kind == "gpu"
    factorises = bool(jobs.flags_of(question) & FACTORISES)
    is_shared = work._repeats >= count or work._repeats * n * n >= _SHARED_ELEMENTS
    is_alone = n > LARGEST or (is_shared and work._repeats > 1)  # each piece has one matrix
    in_place, once, each = [], 0, 4
    for number, (shape, core, lie) in enumerate(zip(work.shapes, work.cores, lies)):
        is_pivots = len(lies) == 4 and number == 1
        own = shape[: len(shape) - len(core)]
        stays = lie.is_there and lie.dtype == (INT32 if is_pivots else work.working)
        if lie.strides is None or entry_stride(own, lie.strides, work.batch) is None:
            stays = False
        elif is_pivots or (number == 0 and is_gpu and factorises and n <= LARGEST_TINY):
            stays &= _is_dense(shape, lie.strides)
        in_place.append(stays)
        # Pivots arrive in their own dtype, and what is partly broadcast is spread out by a copy.
        nbytes = math.prod(core) * (12 if is_pivots else size) * (not stays)
        if math.prod(own) == 1 or (is_alone and (number == 0 or is_pivots)):
            once += nbytes
        else:
            each += nbytes * (1 if math.prod(own) == count else 2)
    output = lies[-1]
    in_place.append(output.is_there and _is_dense(work.shape, output.strides))
    each += (not in_place[-1]) * sum(x.nbytes for x in work.results) // max(count, 1)
    factor_bytes = n * (n * size + 4) * (factorises and question.is_solve)
    if n > LARGEST:
        once += large.demand(question, n, work.columns, work.working, device).workspace_bytes
        once += n * (n * size + 4) * (not question.is_solve)
        each += 3 * n * work.columns * size  # side by side, and solved there
    elif is_alone or not is_gpu:
        once += factor_bytes
    else:
        each += factor_bytes
    room_bytes = min(device.memory_bytes - once, _MOST_STAGED_BYTES)
    entry_work = max(work.multiply_adds // max(count, 1), 1)
    entries = min(room_bytes // each, _MOST_MULTIPLY_ADDS[device.kind] // entry_work)
    entries = max(min(entries, work._repeats if is_alone else count), 1)
    return _Cut(entries, once + entries * each, tuple(in_place))


def _is_dense(shape: Shape, strides: Shape | None) -> bool:
    pairs = zip(shape, strides or dense_strides(shape), dense_strides(shape))
    return all(extent == 1 or stride == dense for extent, stride, dense in pairs)
