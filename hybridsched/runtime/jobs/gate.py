"""Lets a task start while its operands are still being copied into shared memory.

The owner copies them in the order in which the task's pieces read them, and counts the pieces.
"""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hybridsched.backends import host_memory
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import Operand, Operation
from hybridsched.cost.profile import Device
from hybridsched.model.routine import Cut, Routine, count_pieces, part_of
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.shared import SharedArray
from hybridsched.scheduling.router import Schedule

ALL = 2**62
_MOST_PIECES = 4096
_POLL_S = 0.0005


class Gate(NamedTuple):
    counter: SharedArray
    cuts: tuple[Cut, ...]


def streamed_routine(schedule: Schedule) -> Routine | None:
    """That of a job which is one contraction in several pieces."""
    (task, *others), route = schedule.graph.tasks, schedule.routes[0]
    if others or not isinstance(task.operation, Contraction):
        return None
    routine = task.operation.routine(route.device, route.arrays)
    return routine if 1 < count_pieces(routine.cuts) <= _MOST_PIECES else None


def fill(routine: Routine, pairs: Mapping[int, tuple[Array, Array]], counter: Array) -> None:
    """`pairs` has the shared array and the caller's, by the operand's position."""
    copied, team = set(), this_machine().cpu.team
    for number, (piece, _, _) in enumerate(routine.walk()):
        for position, (shared, own) in pairs.items():
            region = routine.region(position, piece)
            if (key := (id(shared), repr(region))) not in copied:
                copied.add(key)
                host_memory.copy(part_of(shared, region), part_of(own, region), team)
        counter[...] = number + 1


def behind(
    gate: Gate,
    operation: Operation,
    device: Device,
    operands: tuple[Operand, ...],
    on_piece: OnPiece,
) -> Callable[[], None]:
    """Waits for the first piece, and gives an `on_piece` that waits for each next one.

    A device that cuts the task in another way waits for everything.
    """
    counter, needed = gate.counter.open(), ALL

    def wait() -> None:
        nonlocal needed
        needed += needed < ALL
        while True:
            if on_piece:
                on_piece()
            if counter >= needed:
                return
            time.sleep(_POLL_S)

    routine = operation.routine(device, operands)
    if isinstance(routine, Routine) and routine.cuts == gate.cuts:
        needed = 0
    wait()
    return wait
