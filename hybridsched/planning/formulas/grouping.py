"""Decides which of a formula's sums share a task."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hybridsched.cost.predict import PYTHON_S
from hybridsched.model.dtypes import compute_dtype
from hybridsched.model.units import MIB
from hybridsched.planning.arena import padded
from hybridsched.planning.formulas.sizing import Sizing, Timed
from hybridsched.planning.formulas.terms import Sum

SHARE_OF_BUDGET = 8
"""A task's own arrays get one part: tasks may have half of a budget, and two run at once."""
_BUNDLE_BYTES = 64 * MIB


@dataclass(frozen=True)
class Grain:
    bundles_s: Iterator[float]
    """The time of each bundle of small sums in turn."""
    may_cut: bool
    chain_s: float = 0.0
    """Up to this time, a sum shares the task of the one that it waits for."""


@dataclass(eq=False)
class Group:
    """The sums that make one of the graph's arrays. `timed` and `parts` are the first one's."""

    number: int
    timed: Timed
    parts: int
    is_bundle: bool
    likeness: object
    left_s: float = 0.0
    seconds: float = 0.0
    live_bytes: int = 0
    sums: list[Sum] = field(default_factory=list)


class Grouping:
    """A sum joins a group only if all that it reads is in that one or in earlier groups."""

    def __init__(self, sizing: Sizing, grain: Grain, sums: Sequence[Sum]) -> None:
        self._sizing, self._grain = sizing, grain
        self._room = min(device.memory_bytes for device in sizing.devices) // SHARE_OF_BUDGET
        self._growing: dict[object, Group] = {}
        self._bundle_s, self._owed_s = next(grain.bundles_s), 0.0
        self.groups: list[Group] = []
        self.group_of: dict[int, Group] = {}
        self.has_chains = False
        self.unread = Counter([at for each in sums for at in operands_of(each)])
        self.unread.update(sizing.formula.roots)
        """At the end, above 0 for the results and for what another group reads."""
        for each in sums:
            self._place(each)

    def nbytes(self, position: int) -> int:
        entry = self._sizing.formula.entries[position]
        return padded(math.prod(entry.shape) * compute_dtype(entry.dtype).itemsize)

    def _place(self, each: Sum) -> None:
        sizing, group_of, operands = self._sizing, self.group_of, operands_of(each)
        if not each.summands:  # a procedure shares its tasks with nothing
            group_of[each.position] = Group(len(self.groups), Timed(0.0, "cpu"), 1, False, None)
            self.groups.append(group_of[each.position])
            self.groups[-1].sums.append(each)
            return
        timed, nbytes = self._time(each), self.nbytes(each.position)
        read = [group_of[at] for at in operands if at in group_of]
        latest = max(read, key=lambda group: group.number, default=None)
        likeness = timed.kind, sizing.formula.entries[each.position].dtype, each.only
        parts = sizing.parts(each.position, timed) if self._grain.may_cut else 1
        room = min(self._room, _BUNDLE_BYTES)
        is_small = timed.seconds < self._bundle_s and nbytes <= room // 2 and parts == 1
        waits_for = max([x.number for x in read if not x.is_bundle], default=-1)
        key = likeness, waits_for, timed.seconds < PYTHON_S and not sizing.is_remote
        group = self._growing.get(key) if is_small else None
        if group and group.left_s < timed.seconds / 2:
            self._owed_s, group = group.left_s, None  # the next makes up for this one's rounding
        if group and (
            group.live_bytes + nbytes > room or (latest and latest.number > group.number)
        ):
            group = None
        if group is None and latest and latest.likeness == likeness and parts == latest.parts == 1:
            is_next = latest.sums[-1].position in operands
            is_short = latest.seconds + timed.seconds <= self._grain.chain_s
            if is_next and is_short and latest.live_bytes + nbytes <= self._room:
                group, self.has_chains, self._owed_s = latest, True, 0.0
        if group is None:
            group = Group(len(self.groups), timed, parts, is_small, likeness)
            self.groups.append(group)
            if is_small:
                self._growing[key], group.left_s = group, self._bundle_s + self._owed_s
                self._bundle_s, self._owed_s = next(self._grain.bundles_s), 0.0
        group.sums.append(each)
        group.left_s, group.seconds = group.left_s - timed.seconds, group.seconds + timed.seconds
        group.live_bytes += nbytes
        for at in operands:
            if group_of.get(at) is group:
                self.unread[at] -= 1
                group.live_bytes -= 0 if self.unread[at] else self.nbytes(at)
        group_of[each.position] = group

    def _time(self, each: Sum) -> Timed:
        sizing, times = self._sizing, []
        if len(each.summands) == 1 and each.position in sizing.timed:
            return sizing.timed[each.position]
        for work, operands, axes, factors in each.summands:
            arrays = [sizing.view(at, own) for at, own in zip(operands, axes)]
            arrays += [sizing.dense((), work.dtype)] * len(factors)
            times.append(sizing.time(work, arrays, each.only))
        return Timed(sum(x.seconds for x in times), max(times, key=lambda x: x.seconds).kind)


def operands_of(each: Sum) -> list[int]:
    return [*each.inputs, *[at for summand in each.summands for at in summand.operands]]
