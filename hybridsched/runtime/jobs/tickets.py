"""What a job's owner tells a device about one task, and what it hears back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import Operation
from hybridsched.cost.profile import Kind
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.routine import Region
from hybridsched.model.spans import Span
from hybridsched.runtime.jobs.gate import Gate
from hybridsched.scheduling.residency import Release

Problem = Literal["full", "lost", "unseen"]
"""The GPU is out of memory; an input is gone from its holder; a file cannot be opened."""


class Held(NamedTuple):
    """A result that waits with the device that made it."""

    device: str
    address: str
    handle: int


class Source(NamedTuple):
    """A region of an array, of a reference to one, or of the Dask dependency with this number."""

    value: Any
    region: Region | None = None
    axes: Term | None = None
    """If it has yet to be folded."""


class Patchwork(NamedTuple):
    """An input whose tiles lie in several places."""

    shape: Shape
    dtype: DType
    patches: tuple[tuple[Region, Source], ...]


Input = Source | Patchwork | Array


@dataclass(frozen=True)
class Ticket:
    job: str
    handle: int
    device: str
    kind: Kind
    memory_bytes: int
    operation: Operation
    inputs: tuple[Input, ...]
    copies: Mapping[int, int]
    """The handles under which inputs are on the GPU, or are to be put there, by position."""
    pinned: tuple[int, ...]
    """The positions, among the inputs and the output, that were planned as page-locked."""
    destination: Source | None
    """Without one, the result is held or else sent back."""
    tile: int
    """The same for every run of the task."""
    stays: bool
    is_held: bool
    releases: tuple[Release, ...]
    store_bytes: int
    gate: Gate | None = None
    on_cores: bool = False
    """Whether a GPU's worker is to use its cores instead."""


@dataclass
class Outcome:
    """Times are those of `time.time`, which hosts share."""

    value: Array | None = None
    seconds: float = 0.0
    busy_s: float | None = None
    """Less the overlap with the device's task before. None if it waited for its owner."""
    spans: tuple[Span, ...] = ()
    problem: Problem | None = None
    culprit: str = ""
    """The holder of what was lost."""
    message: str = ""
    keeps: object = field(default=None, repr=False)
    """What must live on a worker for as long as Dask holds this. It does not travel."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "keeps": None}

    def __sizeof__(self) -> int:
        """For Dask's accounts of memory and transfers."""
        return 256 + (0 if self.value is None else self.value.nbytes)


class Trouble(Exception):
    """A task could not run, for a reason that the job can get past."""

    def __init__(self, problem: Problem, message: str, culprit: str = "") -> None:
        super().__init__(problem, message, culprit)
        self.outcome = Outcome(problem=problem, message=message, culprit=culprit)
