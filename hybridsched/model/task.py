"""A workload's own task: a kernel for each kind of device, with what it costs there."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from hybridsched.model.network import Shape
from hybridsched.model.routine import Region

Item = TypeVar("Item")
Value = TypeVar("Value")


class Context(Protocol):
    """What a device lends a running task. Each method raises once the job is cancelled."""

    @property
    def workspace(self) -> Any:
        """As many uninitialised bytes as the task asked for: a NumPy or CuPy array."""

    @property
    def threads(self) -> int:
        """How many items of `map` run at once."""

    def load(self, source: Any, room: Any) -> None:
        """Copy part of an input, with a cast, to a dense array in the workspace.

        On a GPU this goes on beside the kernels that are queued, so none of them may use `room`.
        """

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        """`out = a @ b`, for dense matrices or their transposes, of one floating dtype."""

    def map(self, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        """In order. On the cores the items are shared among threads, with BLAS on one each."""


class Task(abc.ABC):
    """One term of `sum_tasks`. It is pickled, so it should hold no large arrays.

    A kernel takes a context and the inputs, which it must not change, and returns an array that is
    summed over its first axis. It may run more than once.
    """

    name: str = "task"
    """For the dashboard and the report."""
    shape: Shape = ()
    dtype: Any = "float64"
    """Of the term."""

    @property
    @abc.abstractmethod
    def inputs(self) -> Sequence[tuple[int, Region]]:
        """For each input, the number of an operand and a slice for each of its axes."""

    @property
    @abc.abstractmethod
    def multiply_adds(self) -> int:
        """They are predicted to run at the rate of a large matrix product."""

    def traffic_bytes(self, kind: str) -> int:
        """What a "cpu" or "gpu" reads and writes of its own memory while no product runs."""
        return 0

    def workspace_bytes(self, kind: str, threads: int, room_bytes: int) -> int:
        """What it takes of `room_bytes`; if that is too little, the least that would do."""
        return 0

    @abc.abstractmethod
    def on_cpu(self, context: Context, *inputs: Any) -> Any:
        """An input is a NumPy array, or a window on a file that can only be sliced and loaded."""

    def on_gpu(self, context: Context, *inputs: Any) -> Any:
        """Queue the work on CuPy's current stream, within the workspace. It may be left out.

        The inputs are CuPy arrays where there is room for them, and otherwise as for `on_cpu`.
        """
        raise NotImplementedError
