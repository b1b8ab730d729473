"""What calibration knows about a device."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Kind = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Curve:
    """Seconds by size: flat below the first point, a constant rate above the last."""

    sizes: tuple[float, ...]
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        rising = all(low < high for low, high in zip(self.sizes, self.sizes[1:]))
        positive = all(0 < value < math.inf for value in (*self.sizes, *self.seconds))
        if not (rising and positive and len(self.sizes) == len(self.seconds) > 0):
            raise ValueError("a curve needs rising sizes and a positive time for each")

    def __call__(self, size: float) -> float:
        sizes, seconds = self.sizes, self.seconds
        i = bisect_left(sizes, size)
        if i == 0:
            return seconds[0]
        if i == len(sizes):
            return size / self.rate
        share = (size - sizes[i - 1]) / (sizes[i] - sizes[i - 1])
        return seconds[i - 1] + share * (seconds[i] - seconds[i - 1])

    @property
    def rate(self) -> float:
        return self.sizes[-1] / self.seconds[-1]

    @property
    def latency_s(self) -> float:
        return self.seconds[0]


@dataclass(frozen=True)
class Link:
    """The way between host memory and a GPU. Curves are by bytes."""

    upload: Curve
    upload_pinned: Curve
    download: Curve
    download_pinned: Curve
    duplex_bytes_per_s: float
    """Both directions together, while both are busy."""


class Tuned(NamedTuple):
    """The quickest way that was timed on a problem."""

    kernel: str
    seconds: float


class Tunings(Protocol):
    def get(self, key: str, /) -> Tuned | None:
        """By a problem's key."""


class Solver(NamedTuple):
    """One of LAPACK's routines in one dtype, by the side of a square problem."""

    seconds: Curve
    threads: tuple[int, ...]
    """The quickest number at each of the curve's sizes."""


@dataclass(frozen=True, eq=False)
class Profile:
    kind: Kind
    model: str
    threads: int
    call_s: float
    """What a task costs before its first kernel and after its last."""
    launch_s: float
    gemm: Mapping[str, Curve]
    """By dtype, then by the multiply-adds of a square product."""
    direct: Curve
    """By multiply-adds."""
    permute: Curve
    """By bytes read and written."""
    memory_bytes_per_s: float
    link: Link | None = None
    tuned: Tunings = field(default_factory=dict[str, Tuned], repr=False)
    solvers: dict[str, Mapping[str, Solver]] = field(default_factory=dict, repr=False)
    """By dtype, then by routine. A dtype is measured when it is first needed."""

    @property
    def streaming_bytes_per_s(self) -> float:
        """On many cores, the calibrated permutation is quicker than the plain copy."""
        return max(self.memory_bytes_per_s, self.permute.rate)


@dataclass(frozen=True)
class Device:
    """A place where tasks run: a process's cores, a GPU, or a worker that has one of those."""

    name: str
    profile: Profile
    memory_bytes: int
    """What one task may allocate."""
    dispatch_s: float = 0.0
    """The delay from a task being ready to its start."""
    remote_bytes_per_s: float | None = None
    """The network's rate, for a worker that does not share our memory."""
    host: str = ""
    """Equal for devices that share memory, and empty for those that share ours."""
    peer_bytes_per_s: float | None = None
    """The rate from another GPU of its host, where there is a way past host memory."""

    @property
    def kind(self) -> Kind:
        return self.profile.kind

    @property
    def slots(self) -> int:
        """The tasks that may be in flight: a second one's orders and inputs travel meanwhile."""
        return 2 if self.dispatch_s or self.profile.kind == "gpu" else 1


def linear_curve(latency_s: float, rate: float) -> Curve:
    return Curve((1.0, 1e9), (latency_s, latency_s + 1e9 / rate))


NOMINAL_CPU = Profile(
    kind="cpu",
    model="one nominal core",
    threads=1,
    call_s=3e-6,
    launch_s=2e-6,
    gemm={
        "float32": linear_curve(2e-6, 4e10),
        "float64": linear_curve(2e-6, 2e10),
        "complex64": linear_curve(2e-6, 1e10),
        "complex128": linear_curve(2e-6, 5e9),
    },
    direct=linear_curve(4e-6, 1e9),
    permute=linear_curve(2e-6, 5e9),
    memory_bytes_per_s=2e10,
)
"""Stands in for calibration where the work is so small that no GPU could win it."""
