"""The one kind of thing that the scheduler knows: an operation, and tasks that apply one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from hybridsched.cost.profile import Device, Kind
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.routine import Region, Routine

if TYPE_CHECKING:
    from hybridsched.model.blocks.program import BlockProgram, Pieces

HOST = "host"
ON_HOST = frozenset({HOST})
RESIDENT_USES = 32
"""A resident was put there to be used again: its first upload is spread over this many uses."""
_CACHED_ROUTINES = 32

Compiled = TypeVar("Compiled")


@dataclass(frozen=True)
class Operand:
    """Where and how an input lies in memory, or how an output must."""

    dtype: DType
    strides: Shape | None
    """In elements; None where they are no whole number of elements."""
    homes: frozenset[str] = ON_HOST
    """`HOST` and the names of the GPUs that have it."""
    pinned: bool = False
    resident: bool = False
    """Whether it stays on the device that uses it or makes it."""
    detour_s: float = 0.0
    """The copy between its GPU and the host, for any other device, when the host lacks it."""


@dataclass(frozen=True)
class Demand:
    """What a task asks of a device. Copies overlap compute, so `total_s` may be below the sum."""

    total_s: float
    compute_s: float
    transfer_s: float
    bytes_in: int
    bytes_out: int
    workspace_bytes: int
    pieces: int
    multiply_adds: int


class Operation(Protocol):
    """Both methods raise `MemoryLimitError` or `DeviceError` if the device cannot do the work.

    `arrays` are the inputs and then the output.
    """

    def __hash__(self) -> int: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def multiply_adds(self) -> int:
        """Uncut."""

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand: ...

    def routine(
        self, device: Device, arrays: tuple[Operand, ...]
    ) -> "Routine | BlockProgram | Pieces": ...


def compile_once(
    known: dict[object, Compiled],
    device: Device,
    arrays: tuple[Operand, ...],
    build: Callable[[], Compiled],
) -> Compiled:
    """For an operation's own cache. Like workers share a routine, unless one holds an array."""
    holder = device.name if any(device.name in each.homes for each in arrays) else None
    key = (holder, device.profile, device.memory_bytes, device.remote_bytes_per_s, arrays)
    if (compiled := known.get(key)) is None:
        if len(known) >= _CACHED_ROUTINES:
            known.clear()
        compiled = known[key] = build()
    return compiled


@dataclass(frozen=True, slots=True)
class Task:
    """An operation on regions of a graph's arrays, which makes one region of another."""

    name: str
    operation: Operation
    sources: tuple[int, ...]
    regions: tuple[Region | None, ...]
    """For each source; None for the whole of it."""
    target: int
    region: Region
    """Tasks with the same region add up. Other regions of the target do not overlap it."""
    arrays: tuple[Operand, ...]
    only: Kind | None = None


@dataclass(frozen=True)
class Graph:
    """Tasks in an order that can run. The operands are the first arrays."""

    tasks: tuple[Task, ...]
    shapes: dict[int, Shape]
    """Of every target, and of the operands that may be worth keeping on a GPU."""
    results: tuple[int, ...]
    host_bytes: int = 0
    """Of all intermediates and partial sums."""
    piecewise: frozenset[int] = frozenset()
    """The targets whose readers wait only for the tiles that they read, and may make others."""
