"""Decides how coarse a formula's tasks are: which steps are bundled, and which are cut."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybridsched.cost.operation import Operand
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Device, Kind
from hybridsched.errors import DeviceError, InputError, MemoryLimitError
from hybridsched.model.dtypes import DType, compute_dtype
from hybridsched.model.network import dense_strides
from hybridsched.planning.chain import Use, viewed
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.formulas.formula import Applied, Formula, Product
from hybridsched.planning.graphs import LONGEST_TASK_S, least_task_s, most_tasks
from hybridsched.planning.tree import Tree

FindTree = Callable[[Product, DType, int], Tree]
"""Takes the dtype to compute in, and how often the formula has this product."""

_LOCAL_GRAIN_S = 0.004  # a task costs about 0.2 ms in the caller's process
_PARTS_PER_DEVICE = 2


@dataclass(frozen=True, slots=True)
class Timed:
    """On the kind of device that is quickest from host memory."""

    seconds: float
    kind: Kind


class Sizing:
    """Products at one depth can run side by side, so together they should fill the devices."""

    def __init__(self, formula: Formula, devices: Sequence[Device], find_tree: FindTree) -> None:
        self.formula, self.devices = formula, devices
        self.is_remote = any(device.dispatch_s for device in devices)
        self._counts = Counter(device.kind for device in devices)
        self._fastest = {device.kind: device for device in sorted(devices, key=_rate)}
        self._times: dict[object, Timed] = {}
        self._dense: dict[object, Operand] = {}
        entries = formula.entries
        self.operands = [
            x.what if isinstance(x.what, Operand) else self.dense(x.shape, compute_dtype(x.dtype))
            for x in entries
        ]
        """How each entry lies, or will, in host memory."""
        runs = Counter((x.what, x.dtype) for x in entries if isinstance(x.what, Product))
        self._works: dict[object, Contraction] = {}
        for (product, dtype), count in runs.items():
            tree = find_tree(product, compute_dtype(dtype), count)
            sizes = product.expression.network.sizes
            self._works[product, dtype] = Contraction(tree, sizes, compute_dtype(dtype))
        self.timed: dict[int, Timed] = {}
        """Of the products, by position."""
        self.depth: list[int] = []
        self._level_s: defaultdict[tuple[int, Kind], float] = defaultdict(float)
        for position, (what, _, _, inputs) in enumerate(entries):
            below = max([self.depth[each] for each in inputs], default=0)
            self.depth.append(below + isinstance(what, Product | Applied))
            if isinstance(what, Product):
                timed = self.timed[position] = self._time_product(position, what)
                self._level_s[self.depth[-1], timed.kind] += timed.seconds
        self.total_s = sum(self._level_s.values())
        busiest = max(
            self._counts, key=lambda x: sum(s for (_, y), s in self._level_s.items() if x == y)
        )
        self._busiest_count = self._counts[busiest]

    @property
    def grain_s(self) -> float:
        return least_task_s(self._busiest_count) if self.is_remote else _LOCAL_GRAIN_S

    @functools.cached_property
    def task_devices(self) -> list[Device]:
        """Half of a budget may go to the arrays that wait between tasks."""
        return [replace(each, memory_bytes=each.memory_bytes // 2) for each in self.devices]

    def nbytes(self, position: int) -> int:
        return (
            math.prod(self.formula.entries[position].shape) * self.operands[position].dtype.itemsize
        )

    def plain(self, position: int) -> Contraction:
        entry = self.formula.entries[position]
        return self._works[entry.what, entry.dtype]

    def dense(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        key = shape, dtype
        return self._dense.get(key) or self._dense.setdefault(
            key, Operand(dtype, dense_strides(shape))
        )

    def fastest(self, kind: Kind) -> Device:
        return self._fastest[kind]

    def time(self, work: Contraction, arrays: Sequence[Operand], only: Kind | None) -> Timed:
        key = (work, only, *map(id, arrays))
        if (timed := self._times.get(key)) is None:
            times, refusals = [], list[InputError]()
            described = (*arrays, self.dense(work.shape, work.dtype))
            for kind, device in self._fastest.items():
                if only in (None, kind) or only not in self._fastest:
                    try:
                        times.append(Timed(work.demand(device, described).total_s, kind))
                    except (DeviceError, MemoryLimitError) as error:
                        refusals.append(error)
            if not times:
                raise refusals[0]
            timed = self._times[key] = min(times, key=lambda each: each.seconds)
        return timed

    def view(self, position: int, axes: tuple[int, ...] | None) -> Operand:
        operand = self.operands[position]
        if axes is None:
            return operand
        use = Use(0, self.formula.entries[position].shape, None, axes)
        return self._dense.setdefault((id(operand), use), viewed(operand, use))

    def parts(self, position: int, timed: Timed) -> int:
        """How many tasks an entry that takes this long should be."""
        devices = self._counts[timed.kind]
        level_s = max(self._level_s[self.depth[position], timed.kind], timed.seconds)
        share = devices * timed.seconds / level_s
        wanted = _PARTS_PER_DEVICE * share if devices > 1 and share > 1 else 1.0
        if self.is_remote and timed.seconds > 2 * LONGEST_TASK_S:
            wanted = max(wanted, timed.seconds / LONGEST_TASK_S)
        return max(int(min(wanted, timed.seconds / self.grain_s, most_tasks(devices))), 1)

    def even_grains(self) -> Iterator[float]:
        """The time of each bundle in turn."""
        return itertools.repeat(self.grain_s)

    def single_waves(self, scheduler_s: float) -> Iterator[Iterator[float]]:
        """One bundle a device, where more would wait for the scheduler. Later ones may be less."""
        devices = self._busiest_count
        if scheduler_s and devices > 1 and 0 < self.total_s <= 8 * devices * self.grain_s:
            count = max(min(devices, int(math.sqrt(2 * self.total_s / scheduler_s))), 1)
            mean_s = self.total_s / count
            tapered = (mean_s + ((count - 1) / 2 - k) * scheduler_s for k in range(count))
            yield itertools.repeat(mean_s)
            yield itertools.chain(tapered, itertools.repeat(mean_s))

    def _time_product(self, position: int, product: Product) -> Timed:
        expression, inputs = product.expression, self.formula.entries[position].inputs
        arrays = [self.operands[each] for each in inputs]
        for i in expression.folded:
            arrays[i] = self.view(inputs[i], expression.axes[i])
        return self.time(self.plain(position), arrays, product.only)


def _rate(device: Device) -> tuple[float, bool]:
    return multiply_add_rate(np.dtype(float), device.profile), not device.host
