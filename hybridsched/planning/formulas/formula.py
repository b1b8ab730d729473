"""A lazy expression as a flat list without any values, which is all that a plan depends on."""

import abc
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridsched.cost.operation import Operand
from hybridsched.cost.procedure import Procedure
from hybridsched.cost.profile import Kind
from hybridsched.model.bounds import Bounds
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression, Shape


@dataclass(frozen=True, eq=False)
class Product:
    """A contraction. Equal ones are one object, so that large networks are not compared."""

    expression: Expression
    optimize: Any
    only: Kind | None
    memory_limit: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return product, (self.expression, self.optimize, self.only, self.memory_limit)


@functools.lru_cache(maxsize=4096)
def product(
    expression: Expression, optimize: Any, only: Kind | None, memory_limit: int | None
) -> Product:
    return Product(expression, optimize, only, memory_limit)


class Mix(NamedTuple):
    """The sum of the inputs, or of their conjugates, each times its factor."""

    factors: tuple[Any, ...]
    conjugates: bool = False


@dataclass(frozen=True)
class Applied:
    """One result of a procedure on the inputs."""

    work: Procedure
    result: int
    unpack: Procedure | None
    """Takes it out of the work's output, if that holds several."""
    only: Kind | None
    memory_limit: int | None


class Generated(abc.ABC):
    """An array without inputs, of which any region can be made by itself."""

    @property
    @abc.abstractmethod
    def has_gpu_kernel(self) -> bool: ...

    @abc.abstractmethod
    def part(self, bounds: Bounds) -> Procedure: ...


Rule = Product | Mix | Applied | Generated


class Entry(NamedTuple):
    what: Operand | Rule
    shape: Shape
    dtype: DType
    inputs: tuple[int, ...]
    """The positions of earlier entries."""


class Formula(NamedTuple):
    """Its operands are the entries that are an `Operand`, in their order."""

    entries: tuple[Entry, ...]
    roots: tuple[int, ...]
