"""Renders a kernel that threads enter together to sweep over the entries of a batch.

Memory works while the core does: between multiply-adds it prefetches later entries, and writes the
results of earlier ones past the cache, which saves reading each line of the output first.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from hybridsched.backends.cpu.batch_stages import StageWriter
from hybridsched.backends.cpu.llvm_text import LINE, Function, Value
from hybridsched.model.entries import Entry, Vectors
from hybridsched.model.entry_stages import LINE_BYTES, SCRATCH, plan_stages

_FIRST_ADDRESS = 3  # in a job, after the fields by which threads share it
_AHEAD_BYTES = 2048
_GROUP_BYTES = 2048
_MOST_LINES = 16  # prefetched for one array at a time


@dataclass(frozen=True)
class BatchKernel:
    entry: Entry
    vectors: Vectors
    adds: bool
    streams: bool
    """Whether results bypass the cache. They must then fill the output, and not add to it."""


def render(kernel: BatchKernel) -> str:
    """The job's fields end with the address of each array."""
    draft = _Writer(kernel, 1)  # only to count the ticks, among which the traffic is then shared
    return _Writer(kernel, draft.ticks).code.text()


class _Writer:
    def __init__(self, kernel: BatchKernel, ticks: int) -> None:
        entry, plan = kernel.entry, plan_stages(kernel.entry, kernel.vectors)
        self.code = code = Function()
        self.ticks, self._ticks = 0, ticks
        self._entry, self._stages = entry, plan.stages
        self._writer = StageWriter(code, entry, kernel.vectors, kernel.adds, self._tick)
        self._origins: dict[int, Value] = {
            array: code.field(_FIRST_ADDRESS + array) for array in range(entry.output + 1)
        }
        # Zeroed, since a row's padding is multiplied too and subnormal numbers would be slow.
        self._origins[SCRATCH] = code.room(plan.scratch_bytes, zeroed=True)
        self._cursors = {
            array: code.variable(0)
            for array in range(entry.output + (not kernel.streams))
            if entry.is_compact(array) and entry.loops[-1].strides[array]
        }
        nbytes = entry.elements(entry.output) * entry.dtype.itemsize
        self._outlet = (
            _Outlet(code, self._origins[entry.output], nbytes) if kernel.streams else None
        )
        for stage in plan.stages:
            if stage.is_shared:
                self._writer.write(stage, self._origins)
        with code.shares() as (first, stop):
            if self._outlet is None:
                with code.steps(first, stop) as index:
                    self._compute(self._addresses(index))
            else:
                with self._outlet.entries(first, stop) as (index, room):
                    self._compute(self._addresses(index), room)
        if kernel.streams:
            code.do("fence seq_cst")

    def _addresses(self, index: Value) -> dict[int, Value]:
        code, addresses, itemsize = self.code, dict(self._origins), self._entry.dtype.itemsize
        for extent, strides in reversed(self._entry.loops):
            position = code.integer("urem", index, extent) if extent else index
            index = code.integer("udiv", index, extent) if extent else 0
            for array, stride in enumerate(strides):
                addresses[array] = code.add(addresses[array], position, stride * itemsize)
        return addresses

    def _compute(self, addresses: dict[int, Value], room: Value | None = None) -> None:
        entry, itemsize = self._entry, self._entry.dtype.itemsize
        for array, cursor in self._cursors.items():
            span, step = entry.span(array), entry.loops[-1].strides[array]
            ahead = -(-_AHEAD_BYTES // (len(span) * itemsize)) * step + span.start
            self.code.set(cursor, self.code.add(addresses[array], ahead * itemsize))
        if room is not None:
            addresses[entry.output] = room
        for stage in self._stages:
            if not stage.is_shared:
                self._writer.write(stage, addresses)

    def _tick(self) -> None:
        code = self.code
        self.ticks += code.repeats
        for array, cursor in self._cursors.items():
            share = -(-len(self._entry.span(array)) * self._entry.dtype.itemsize // self._ticks)
            address = code.get(cursor)
            for offset in range(0, share, LINE_BYTES)[:_MOST_LINES]:
                code.prefetch(address, offset)
            code.set(cursor, code.add(address, share))
        if self._outlet:
            self._outlet.drain(self._ticks)


class _Outlet:
    """Two rooms in turn: a group of entries fills one while the other drains into the output.

    A room holds each byte at its place in a line of the output. Only whole lines drain, so a
    group's last part of a line is carried over to the next.
    """

    def __init__(self, code: Function, output: Value, entry_bytes: int) -> None:
        self._code, self._output, self._entry_bytes = code, output, entry_bytes
        self._group = max(_GROUP_BYTES // entry_bytes, 1)
        self._room_bytes = (self._group * entry_bytes // LINE_BYTES + 3) * LINE_BYTES
        self._rooms = code.room(2 * self._room_bytes)
        self._turn = code.variable(0)
        # The output's next line and the end of its whole ones, and how far off their room is.
        self._next, self._end, self._shift = (code.variable(0) for _ in range(3))

    @contextlib.contextmanager
    def entries(self, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Each index with the address that its results go to."""
        code = self._code
        start, finish = self._address(first), self._address(stop)
        # The lines at both ends may be another thread's too, so they are written the usual way.
        first_line = code.least(self._floor(code.add(start, LINE_BYTES - 1)), finish)
        for variable in (self._next, self._end):
            code.set(variable, first_line)
        with code.steps(first, stop, self._group) as low:
            high, line = code.least(code.add(low, self._group), stop), self._line_of(low)
            code.set(
                self._turn, turn := code.integer("xor", code.get(self._turn), self._room_bytes)
            )
            room = code.add(self._rooms, turn)
            with code.when(code.less(first, low)):
                code.store(LINE, code.load(LINE, code.add(line, code.get(self._shift))), room)
            shift = code.integer("sub", room, line)
            with code.steps(low, high) as index:
                yield index, code.add(self._address(index), shift)
            self._drain_all()
            with code.when(code.integer("icmp eq", first, low)):
                code.copy(start, code.add(start, shift), code.integer("sub", first_line, start))
            code.set(self._shift, shift)
            code.set(self._end, self._line_of(high))
        self._drain_all()
        rest = code.get(self._next)
        code.copy(rest, code.add(rest, code.get(self._shift)), code.integer("sub", finish, rest))

    def drain(self, ticks: int) -> None:
        """One tick's share."""
        code = self._code
        lines = min(-(-self._entry_bytes // (LINE_BYTES * ticks)), _MOST_LINES)
        target = code.get(self._next)
        following = code.add(target, lines * LINE_BYTES)
        with code.when(code.integer("icmp sle", following, code.get(self._end))):
            self._move(target, lines)

    def _drain_all(self) -> None:
        code = self._code
        with code.steps(code.get(self._next), code.get(self._end), LINE_BYTES) as target:
            self._move(target, 1)

    def _move(self, target: Value, lines: int) -> None:
        code = self._code
        source = code.add(target, code.get(self._shift))
        for offset in range(0, lines * LINE_BYTES, LINE_BYTES):
            line, place = code.load(LINE, source, offset), code.pointer(target, offset)
            code.do(f"store {LINE} {line}, ptr {place}, align 64, !nontemporal !0")
        code.set(self._next, code.add(target, lines * LINE_BYTES))

    def _address(self, index: Value) -> Value:
        return self._code.add(self._output, index, self._entry_bytes)

    def _line_of(self, index: Value) -> Value:
        return self._floor(self._address(index))

    def _floor(self, address: Value) -> Value:
        return self._code.integer("and", address, -LINE_BYTES)
