"""Lists of matrices, pivots and right-hand sides, checked against each other."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np

from hybridsched.api import contract
from hybridsched.backends.host_memory import Array
from hybridsched.errors import InputError
from hybridsched.linalg.batches import jobs
from hybridsched.linalg.lists import result_home
from hybridsched.linalg.matrices import Matrices, first_true
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.runtime.arrays import Resident, as_operand, homes, is_cupy, on_host
from hybridsched.runtime.lazy.array import Lazy


@dataclass(frozen=True)
class Systems:
    operands: list[Sequence[Any]]
    """As arrays, in the question's order."""
    a: Matrices
    b: Matrices | None
    """With vectors as columns."""
    pivots: Array | None
    """End to end, on the host. None also if any is lazy."""
    dtype: DType
    is_lazy: bool

    @classmethod
    def checked(cls, question: Question, operands: Sequence[Any]) -> Self:
        a = Matrices.checked(operands[0], "a")
        orders, count = a.shapes[0], len(a.items)
        if (i := first_true(orders != a.shapes[1])) is not None:
            raise InputError(f"a[{i}] has shape {a.items[i].shape}, but must be square")
        lists, b, pivots = [a.items], None, None
        is_lazy = Lazy in a.kinds
        if question.kind == "lu_solve":
            lists.append(_arrays(operands[1], "piv", count))
            is_lazy |= Lazy in map(type, lists[-1])
            pivots = None if is_lazy else _checked_pivots(lists[-1], orders)
        if question.is_solve:
            lists.append(_arrays(operands[-1], "b", count))
            b = Matrices.checked([x if x.ndim != 1 else _column(x) for x in lists[-1]], "b")
            is_lazy |= Lazy in b.kinds
            if (i := first_true(b.shapes[0] != orders)) is not None:
                raise InputError(
                    f"a[{i}] has shape {a.items[i].shape} and b[{i}] has shape "
                    f"{lists[-1][i].shape}: it needs {orders[i]} rows"
                )
        named = [("a", x) for x in a.dtypes] + [("b", x) for x in (b.dtypes if b else ())]
        dtypes = [working_dtype(**{name: dtype}) for name, dtype in named]
        return cls(lists, a, b, pivots, np.result_type(np.float32, *dtypes), is_lazy)

    @property
    def count(self) -> int:
        return len(self.a.items)

    @property
    def orders(self) -> Array:
        return self.a.shapes[0]

    @property
    def columns(self) -> Array:
        return self.b.shapes[1] if self.b else np.zeros_like(self.orders)

    @property
    def homes(self) -> set[str]:
        return self.a.homes | self.b.homes if self.b else self.a.homes

    @property
    def goal(self) -> str | None:
        """Where the results belong; None for resident ones."""
        return result_home([self.a, self.b] if self.b else [self.a])

    def entry(self, i: int) -> list[Any]:
        return [each[i] for each in self.operands]


def _arrays(values: Any, name: str, count: int) -> Sequence[Any]:
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InputError(f"{name} must be a list of {count:,} arrays, as a is")
    kinds = set(map(type, values))
    if kinds <= {np.ndarray} or (len(kinds) == 1 and is_cupy(values[0])):
        return tuple(values)
    return [x if type(x) is Lazy else as_operand(x, f"{name}[{i}]") for i, x in enumerate(values)]


def _column(vector: Any) -> Any:
    if isinstance(vector, Resident):
        home = homes(vector)[0]
        return Resident(home, vector._on(home)[:, None])
    if type(vector) is Lazy:
        return contract("i,j->ij", vector, np.ones(1, vector.dtype))
    return vector[:, None]


def _checked_pivots(pivots: Sequence[Any], orders: Array) -> Array:
    wanted = [*zip(orders.tolist())]
    if (shapes := [*map(attrgetter("shape"), pivots)]) != wanted:
        i = next(i for i, shape in enumerate(shapes) if shape != wanted[i])
        raise InputError(f"piv[{i}] has shape {shapes[i]}, but its matrix needs {wanted[i]}")
    for dtype, i in dict(zip(map(attrgetter("dtype"), pivots), itertools.count())).items():
        jobs.check_pivot_dtype(dtype, f"piv[{i}]")
    if not pivots:
        return np.zeros(0, jobs.INT32)
    is_one_gpu = all(map(is_cupy, pivots)) and len(set(map(attrgetter("device.id"), pivots))) == 1
    if is_one_gpu:
        with pivots[0].device:
            flat = on_host(np.concatenate(pivots))
    else:
        flat = np.concatenate([*map(on_host, pivots)])
    if (at := first_true((flat < 0) | (flat >= np.repeat(orders, orders)))) is not None:
        i = int(np.searchsorted(np.cumsum(orders), at, "right"))
        raise jobs.stray_pivot(f"piv[{i}]", int(flat[at]), int(orders[i]))
    return flat.astype(jobs.INT32)
