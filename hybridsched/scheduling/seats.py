"""A job's view of its devices: what each has in flight, and what a task would cost there."""

from dataclasses import dataclass, field, replace

from hybridsched.cost.operation import HOST, ON_HOST, Demand, Operand, Task
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, InputError, MemoryLimitError
from hybridsched.model.network import dense_strides
from hybridsched.scheduling.residency import Need, Residency

Priced = tuple[Demand, tuple[Operand, ...]]


class Team:
    """Like devices. A task is priced once for all of them, on the first."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.seats: dict[str, Seat] = {}
        self.open: list[dict[str, Seat]] = [{} for _ in range(device.slots)]
        """The seats that have room, by the number of tasks that they have in flight."""
        self._prices: dict[object, Priced | InputError] = {}
        self._elsewhere: dict[int, tuple[tuple[Operand, ...], list[int]]] = {}

    def price(
        self, task: Task, name: str = "", local: tuple[Need, ...] = (), stays: bool = False
    ) -> Priced | InputError:
        """On the named or the first device, which has the `local` inputs; or why it cannot be."""
        arrays, name = task.arrays, name or next(iter(self.seats))
        if (known := self._elsewhere.get(id(arrays))) is None:
            positions = [i for i, each in enumerate(arrays) if each.homes != ON_HOST]
            known = self._elsewhere[id(arrays)] = arrays, positions  # held, so its id stays its own
        own = tuple([i for i in known[1] if name in arrays[i].homes])
        key = (task.operation, id(arrays), own, tuple([x.position for x in local]), stays)
        if (priced := self._prices.get(key)) is None:
            placed, here = list(arrays), frozenset({self.device.name})
            for i in known[1]:
                homes = arrays[i].homes & ON_HOST | (here if i in own else frozenset())
                placed[i] = replace(arrays[i], homes=homes or frozenset({f"not {HOST}"}))
            for need in local:
                strides = dense_strides([stop - start for start, stop in need.window.bounds])
                placed[need.position] = Operand(arrays[need.position].dtype, strides, here)
            if stays:
                operation = task.operation
                placed[-1] = Operand(operation.dtype, dense_strides(operation.shape), here)
            try:
                priced = task.operation.demand(self.device, tuple(placed)), tuple(placed)
            except (DeviceError, MemoryLimitError) as error:
                priced = error.with_traceback(None)
            self._prices[key] = priced
        return priced


@dataclass(eq=False)
class Seat:
    """`device` has the memory that a task may take beside what the device keeps."""

    device: Device
    team: Team
    residency: Residency
    why_idle: str | None
    running: dict[int, float] = field(default_factory=dict)
    """The predicted time of each task in flight, by handle."""
    free_s: float = 0.0
    full_until_s: float = -1.0

    def wait_s(self, now_s: float) -> float:
        """A device that is late is taken to need as long again."""
        return abs(self.free_s - now_s) if self.running else 0.0

    def reopen(self) -> None:
        """File it under its present load, behind the others."""
        for load, seats in enumerate(self.team.open):
            seats.pop(self.device.name, None)
            if load == len(self.running) and self.device.name in self.team.seats:
                seats[self.device.name] = self
