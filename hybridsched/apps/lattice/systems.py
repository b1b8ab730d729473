"""The linear systems that the Krylov solvers see, in any precision."""

import math
from collections.abc import Sequence
from typing import Any

from hybridsched.apps.lattice.fermions import Staggered
from hybridsched.apps.lattice.geometry import EVEN, ODD
from hybridsched.apps.lattice.later import Number
from hybridsched.apps.lattice.part import Part


class System:
    is_definite: bool
    """Hermitian and positive."""

    def __init__(self, part: Part, parities: int, between: int) -> None:
        self.part, self.do, self.soon = part, part.do, part.soon
        self._parities, self._between = parities, between
        self.unknowns = math.prod(part.problem.cut.shape) // 2 * parities * part.components
        self._scratches: dict[Any, Any] = {}

    def new(self, dtype: Any) -> Any:
        return self.part.new(dtype, self._parities)

    def apply(self, out: Any, x: Any, dagger: bool = False) -> None:
        raise NotImplementedError

    def products(self, out: Any, x: Any, against: Any, dagger: bool = False) -> list[Number]:
        """Applies it, and gives against.out and out.out."""
        self.apply(out, x, dagger)
        return self._products(out, against)

    def _products(self, out: Any, against: Any) -> list[Number]:
        return self.soon("u.v; v.v", u=against, v=out)

    def _scratch(self, dtype: Any) -> Any:
        if dtype not in self._scratches:
            self._scratches[dtype] = self.part.new(dtype, self._between)
        return self._scratches[dtype]


class Schur(System):
    """A - H A⁻¹ H on the even sites. Its residual is also that of the whole operator."""

    def __init__(self, part: Part) -> None:
        super().__init__(part, 1, 1)
        self.is_definite = isinstance(part.fermion, Staggered)

    def apply(self, out: Any, x: Any, dagger: bool = False) -> None:
        self._apply(out, x, dagger, None)

    def products(self, out: Any, x: Any, against: Any, dagger: bool = False) -> list[Number]:
        return self._apply(out, x, dagger, against) or self._products(out, against)

    def source(self, b: Any) -> Any:
        """Of this system, from that of the whole operator."""
        even, odd = self.part.halves(b)
        out, divided = self.new(b.dtype), self._scratch(b.dtype)
        self.part.divide(divided, even, 0.0, odd)
        self.part.hop(out, EVEN, divided, -1.0, even)
        return out

    def complete(self, x: Any, b: Any) -> None:
        """Fills the solution's odd sites from its even ones."""
        even, odd = self.part.halves(x)
        self.part.divide(odd, even, -1.0, self.part.halves(b)[ODD])

    def _apply(self, out: Any, x: Any, dagger: bool, against: Any) -> list[Number]:
        odd = self._scratch(out.dtype)
        self.part.divide(odd, x, 1.0, dagger=dagger)
        return self.part.combine(out, EVEN, odd, -1.0, x, dagger, against)


class Normal(System):
    """M†M + `shift`. For staggered fermions the parities are apart, so it may have only one."""

    is_definite = True

    def __init__(self, part: Part, parities: Sequence[int]) -> None:
        self._is_staggered = isinstance(part.fermion, Staggered)
        super().__init__(part, len(parities), 1 if self._is_staggered else 2)
        self._own, self.shift = parities, 0.0

    def apply(self, out: Any, x: Any, dagger: bool = False) -> None:
        part, between = self.part, self._scratch(out.dtype)
        if self._is_staggered:
            diagonal = part.fermion.mass**2 + self.shift
            for parity, result, own in zip(self._own, part.halves(out), part.halves(x)):
                part.hop(between, 1 - parity, own, 1.0)
                part.hop(result, parity, between, -1.0, own, diagonal)
            return
        part.apply(between, x)
        part.apply(out, between, dagger=True)
        if self.shift:
            self.do("out += shift*x", out=out, x=x, shift=self.shift)
