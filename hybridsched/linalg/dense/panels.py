"""The task that brings one panel of LU up to date, and factors it.

A panel is some whole columns. Once factored it has one more row, which holds its pivots as numbers
of its own dtype. Its rows have had its own swaps and all earlier ones, but no later ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.backends.bench import Bench, OnPiece
from hybridsched.backends.host_memory import Array
from hybridsched.cost import solvers
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, aligned, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.linalg.dense.needs import is_usable, scratch_bytes
from hybridsched.linalg.dense.pivots import row_order
from hybridsched.linalg.dense.tiles import STEP_S, rooms_bytes
from hybridsched.model.dtypes import DType
from hybridsched.model.singular import SingularError
from hybridsched.runtime.solvers.benches import bench_on


def pivots_in(row: Array) -> Array:
    return row.real.ravel().astype(np.int32)


@dataclass(frozen=True)
class Panel(Procedure):
    """Reads the columns so far, and then each earlier panel from its diagonal down."""

    n: int
    width: int
    side: int
    """The width of the earlier panels."""
    steps: range
    """Their first columns."""
    scalar: DType
    start: int | None
    """Its own first column, if it is to be factored."""
    raises: bool = True

    @property
    def name(self) -> str:
        return "lu ahead" if self.start is None else "lu panel"

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result((self.n + (self.start is not None), self.width), self.scalar),)

    @property
    def multiply_adds(self) -> int:
        updates = sum(self.n - at - self.side // 2 for at in self.steps) * self.side * self.width
        return updates + (3 * self._height - self.width) * self.width**2 // 6 * bool(self._height)

    @property
    def _height(self) -> int:
        """Of what is factored."""
        return 0 if self.start is None else self.n - self.start

    @property
    def _spare_elements(self) -> int:
        return self.width * max(self._height, min(2 * self.side, self.n) * bool(self.steps))

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        n, width, side, dtype, profile = self.n, self.width, self.side, self.scalar, device.profile
        earlier = [(n + 1 - at) * side for at in self.steps]
        sizes = [*(x * dtype.itemsize for x in (n * width, *earlier)), self.results[0].nbytes]
        is_streamed = not all(is_usable(each, device, dtype) for each in arrays[1:-1])
        nbytes = rooms_bytes(device, is_streamed, side * side, dtype)
        nbytes += aligned(sizes[-1]) * (not is_there(arrays[-1], device))
        nbytes += aligned(self._spare_elements * dtype.itemsize) + scratch_bytes(device, n, dtype)
        blocks = sum(-(-(n - at) // side) for at in self.steps)
        compute_s = blocks * (
            solvers.product_s(side, width, side, dtype, profile) + STEP_S[device.kind]
        )
        compute_s += STEP_S[device.kind] * 4 * (len(self.steps) + 1)
        if self._height:
            compute_s += solvers.panel_s(self._height, width, dtype, profile)
        return priced(self, device, arrays, sizes, compute_s, nbytes, max(len(self.steps), 1))

    def run(self, device: Device, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        (columns, *earlier, out), n, start = arrays, self.n, self.start
        with bench_on(device.name, self.scalar, on_piece, is_urgent=start is not None) as bench:
            room, spare = bench.room_for(out), bench.empty((self._spare_elements,))
            bench.load(columns, room[:n])
            # Before any work is queued, since reading them waits for the device.
            swaps = [pivots_in(bench.on_host(each[-1:])) for each in earlier]
            for at, factored, pivots in zip(self.steps, earlier, swaps):
                self._update(bench, room[at:n], factored, pivots - at, spare)
            if start is not None:
                pivots, status, _, _ = bench.factor_tall(room[start:n], spare)
                if status and self.raises:
                    raise SingularError(False, start + status)
                bench.load((start + pivots)[None].astype(self.scalar), room[n:])
            bench.deliver(room, out)

    def _update(self, bench: Bench, rows: Any, factored: Any, pivots: Array, spare: Any) -> None:
        side, height = self.side, len(rows)
        order = row_order(pivots, height)
        moved = np.flatnonzero(order != np.arange(height))
        aside = spare[: len(moved) * self.width].reshape(len(moved), self.width)
        bench.gather(aside, rows, order[moved])
        bench.scatter(rows, moved, aside)
        bench.turn()
        bench.substitute(bench.fetch(factored[:side], side * side), rows[:side], True, unit=True)
        step = height if bench.is_usable(factored) else side
        for at in range(side, height, step):
            block = slice(at, min(at + step, height))
            bench.turn()
            bench.subtract_product(
                rows[block], bench.fetch(factored[block], side * side), rows[:side]
            )
