"""The tasks that make one tile of a Cholesky factor or of a solution.

Each looks left: it takes all its products with earlier tiles, streamed through the device, and is
then final. So a tile is written once, and no task changes its inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hybridsched.backends.bench import OnPiece, first_bad_pivot
from hybridsched.cost import solvers
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, aligned, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.linalg.dense.needs import as_matrix, is_usable, scratch_bytes
from hybridsched.model.dtypes import DType
from hybridsched.model.singular import SingularError
from hybridsched.runtime.solvers.benches import bench_on

STEP_S = {"cpu": 3e-5, "gpu": 6e-5}
"""Python's part in each product."""


def rooms_bytes(device: Device, count: int, elements: int, dtype: DType) -> int:
    """For so many operands of each step, which on a GPU arrive while the step before computes."""
    return (2 if device.kind == "gpu" else 1) * count * aligned(elements * dtype.itemsize)


@dataclass(frozen=True)
class Diagonal(Procedure):
    """Reads the matrix's tile, and then each earlier tile of the factor that lies beside it."""

    side: int
    depths: tuple[int, ...]
    scalar: DType
    lower: bool
    start: int
    raises: bool
    """Otherwise the rows from a bad pivot on are NaN, and so is all that follows from them."""
    name = "cholesky diagonal"

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result((self.side, self.side), self.scalar),)

    @property
    def multiply_adds(self) -> int:
        return self.side**2 * (self.side + 3 * sum(self.depths)) // 6

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        side, dtype, profile, steps = self.side, self.scalar, device.profile, len(self.depths) + 1
        sizes = [side * x * dtype.itemsize for x in (side, *self.depths, side)]
        is_streamed = not all(is_usable(each, device, dtype) for each in arrays[1:-1])
        nbytes = rooms_bytes(device, is_streamed, side * max(self.depths, default=0), dtype)
        nbytes += aligned(sizes[-1]) * (not is_there(arrays[-1], device))
        compute_s = solvers.square_s("cholesky", side, dtype, profile) + steps * STEP_S[device.kind]
        compute_s += solvers.product_s(side, side // 2, sum(self.depths), dtype, profile)
        nbytes += scratch_bytes(device, side, dtype)
        return priced(self, device, arrays, sizes, compute_s, nbytes, steps)

    def run(self, device: Device, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        tile, *earlier, out = arrays
        with bench_on(device.name, self.scalar, on_piece, is_urgent=True) as bench:
            bench.load(tile, room := bench.room_for(out))
            for each in earlier:
                bench.turn()
                beside = bench.fetch(each, self.side * max(self.depths))
                bench.subtract_square(room, beside, self.lower)
            if status := bench.cholesky(room, self.lower):
                if self.raises:
                    raise SingularError(True, self.start + status)
                bench.spoil(room[status - 1 :])
            bench.deliver(room, out)


@dataclass(frozen=True)
class Substitution(Procedure):
    """A tile less some products, divided by a triangle. Reads those two, and then each pair."""

    name: str
    rows: int
    columns: int | None
    """None for a vector."""
    depths: tuple[int, ...]
    scalar: DType
    trans_of_pairs: tuple[int, int]
    lower: bool
    trans: int
    unit: bool = False
    left: bool = True
    checked_from: int | None = None
    """The triangle's first row in its matrix, if a bad pivot there is to raise."""

    @property
    def results(self) -> tuple[Result, ...]:
        shape = (self.rows,) if self.columns is None else (self.rows, self.columns)
        return (Result(shape, self.scalar),)

    @property
    def multiply_adds(self) -> int:
        return self.rows * (self.columns or 1) * (self._side + 2 * sum(self.depths)) // 2

    @property
    def _side(self) -> int:
        return self.rows if self.left else self.columns or 1

    @property
    def _room_elements(self) -> int:
        return max(self.rows, self.columns or 1) * max(self._side, *self.depths, 0)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        rows, columns, dtype, profile = self.rows, self.columns or 1, self.scalar, device.profile
        pairs = [x * depth for depth in self.depths for x in (rows, columns)]
        sizes = [
            x * dtype.itemsize for x in (rows * columns, self._side**2, *pairs, rows * columns)
        ]
        is_away = [not is_usable(each, device, dtype) for each in arrays[1:-1]]
        count = max([is_away[0], *map(sum, zip(is_away[1::2], is_away[2::2]))])
        nbytes = rooms_bytes(device, count, self._room_elements, dtype)
        nbytes += aligned(sizes[-1]) * (not is_there(arrays[-1], device))
        steps, others = len(self.depths) + 1, rows * columns // self._side
        compute_s = solvers.triangular_s(self._side, others, dtype, profile)
        compute_s += solvers.product_s(rows, columns, sum(self.depths), dtype, profile)
        nbytes += (device.kind == "gpu") * aligned(self._side * dtype.itemsize)
        return priced(
            self, device, arrays, sizes, compute_s + steps * STEP_S[device.kind], nbytes, steps
        )

    def run(self, device: Device, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        (tile, triangle, *pairs, out), most = map(as_matrix, arrays), self._room_elements
        with bench_on(device.name, self.scalar, on_piece) as bench:
            bench.load(tile, room := bench.room_for(out))
            for a, b in zip(pairs[::2], pairs[1::2]):
                bench.turn()
                factors = bench.fetch(a, most), bench.fetch(b, most)
                bench.subtract_product(room, *factors, *self.trans_of_pairs)
            bench.turn()
            triangle = bench.fetch(triangle, most)
            if self.checked_from is not None and (bad := first_bad_pivot(bench.diagonal(triangle))):
                raise SingularError(False, self.checked_from + bad)
            bench.substitute(triangle, room, self.lower, self.trans, self.unit, self.left)
            bench.deliver(room, out)
