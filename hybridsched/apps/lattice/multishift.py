"""CG for one system plus each of several shifts, in a single Krylov space."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.lattice.krylov import MOST_UNCHECKED, Counter
from hybridsched.apps.lattice.later import known
from hybridsched.apps.lattice.part import on_host
from hybridsched.apps.lattice.systems import System


class _Scalars(NamedTuple):
    zeta: np.ndarray
    """Each shift's residual is this times the unshifted one."""
    earlier_zeta: np.ndarray
    alpha: float
    beta: float


class Multishift:
    """From zero, or from a `state`. The least shift is 0.

    All residuals are multiples of one, so none can be corrected, and the norms are iterated ones.
    """

    def __init__(
        self, system: System, b: Any, shifts: Sequence[float], dtype: Any, saved: Any
    ) -> None:
        self._system, self._shifts = system, np.array(shifts)
        if saved is None:
            self._r, self._p = system.new(dtype), system.new(dtype)
            system.do("r = b; p = b", r=self._r, p=self._p, b=b)
            self._directions = {i: self._p.copy() for i in range(len(shifts))}
            self._scalars = _Scalars(np.ones(len(shifts)), np.ones(len(shifts)), 1.0, 0.0)
        else:
            vectors, unfinished, self._scalars = saved
            self._r, self._p, *directions = map(system.part.xp.array, vectors)
            self._directions = dict(zip(unfinished, directions))

    def state(self) -> Any:
        vectors = [on_host(x).copy() for x in (self._r, self._p, *self._directions.values())]
        return vectors, [*self._directions], self._scalars

    def steps(self, xs: Sequence[Any], goal: float, counter: Counter) -> Iterator[float]:
        """It ends at the goal."""
        system, do, r, p = self._system, self._system.do, self._r, self._p
        q, (norm,) = system.new(r.dtype), do("r.r", r=r)
        while goal < norm < math.inf and not counter.is_spent:
            alpha, before = norm / known(system.products(q, p, p)[0]).real, norm
            (norm,) = do("r -= a*q; r.r", r=r, q=q, a=alpha)
            if not math.isfinite(norm):
                return
            last, beta = self._scalars, norm / before
            lag = alpha * last.beta / last.alpha * (1 - last.zeta / last.earlier_zeta)
            ratio = 1 / (1 + self._shifts * alpha + lag)
            self._scalars = _Scalars(zeta := last.zeta * ratio, last.zeta, alpha, beta)
            for i, own in list(self._directions.items()):
                numbers = {"a": alpha * ratio[i], "z": zeta[i], "b": beta * ratio[i] ** 2}
                do("x += a*p; p = z*r + b*p", x=xs[i], p=own, r=r, **numbers)
                if zeta[i] ** 2 * norm <= goal:
                    del self._directions[i]
            do("p = r + b*p", p=p, r=r, b=beta)
            counter.done += 1
            if counter.done % MOST_UNCHECKED == 0:
                yield norm
