"""Resident matrices as SciPy's linear operators."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hybridsched.api import put
from hybridsched.errors import InputError
from hybridsched.linalg.settings import OnReport, Settings
from hybridsched.linalg.vectors import products
from hybridsched.linalg.vectors.spread import Spread
from hybridsched.model.dtypes import working_dtype
from hybridsched.model.panels import LOWER, PLAIN, UPPER
from hybridsched.model.sparse import Sparse, from_scipy
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, as_operand, delivered, on_host
from hybridsched.runtime.sparse import ResidentSparse


class Operator(LinearOperator):  # type: ignore[misc]
    """Made by `linalg.operator`. `devices` has the device of each member, if it is spread."""

    def __init__(self, a: Any, form: int | None, members: int | None, settings: Settings) -> None:
        self._form, self._members, self._settings = form, members, settings
        self._spread: Spread | None = None
        self._flipped: Operator | None = None
        self._matrix: Any
        if form is None:
            super().__init__(a.pattern.dtype, a.pattern.shape)
        else:
            super().__init__(working_dtype(a=a.dtype), a.shape)
        if members is not None or settings.cluster is not None:
            self._spread = Spread(a, form, members, settings)
            is_resident = isinstance(a.data if form is None else a, Resident)
            self._matrix = a if is_resident else None
        elif form is None:
            self._matrix = Sparse(a.pattern, *map(put, a[1:]))
        else:
            self._matrix = put(a)
        self.devices = self._spread.group.devices if self._spread else ()

    def run(self, function: Callable[..., Any], /, *arrays: Any, **keywords: Any) -> Any:
        """Call `function(part, *arrays, **keywords)` on all members, as for a whole Krylov loop.

        Each gets a copy, on its device, of its own rows of the arrays. Of what they return, alone
        or in tuples, lists and dictionaries, such rows are joined. Anything else is the first
        member's.
        """
        if self._spread is None:
            raise InputError("run needs an operator that was made with a cluster or with members")
        return self._spread.run(function, arrays, keywords)

    def close(self) -> None:
        """End the members of a spread operator, and free what they hold."""
        if self._spread:
            self._spread.group.close()
        if self._flipped:
            self._flipped.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _product(self, x: Any, report: OnReport) -> Any:
        """With the vectors along the last axis, and the usual kind of result."""
        settings = self._settings._replace(report=report) if report else self._settings
        x = as_operand(products.operand(x, "x"), "x")
        if self._spread:
            products.check_vectors(self.shape, x.shape)
            y = self._spread.multiply(on_host(x), settings.report)
        elif self._form is None:
            y = products.sparse_product(self._matrix, x, settings)
        else:
            y = products.dense_product(self._matrix, x, self._form, settings)
        home = placement.result_home([x], None)
        if isinstance(y, Resident):  # it is ours alone, so its array needs no copy
            return y if home is None else y._on(home)
        return delivered(home, y)

    def _matvec(self, x: Any) -> Any:
        return self._product(np.asarray(x).reshape(-1), None)

    def _matmat(self, x: Any) -> Any:
        return self._product(np.asarray(x).T, None).T

    def _adjoint(self) -> "Operator":
        """Of a general matrix it is a second copy, made when it is first needed."""
        if self._form in (LOWER, UPPER):
            return self
        if self._flipped is None:
            if self._matrix is None:
                raise InputError("a spread matrix has an adjoint only if it came from hs.put")
            flipped: Any
            if self._form == PLAIN:
                flipped = on_host(self._matrix).conj().T
            else:
                flipped = from_scipy(ResidentSparse(self._matrix).to_scipy().T.conj(copy=False))
            self._flipped = Operator(flipped, self._form, self._members, self._settings)
        return self._flipped

    def _rmatvec(self, x: Any) -> Any:
        return self._adjoint()._matvec(x)

    def _rmatmat(self, x: Any) -> Any:
        return self._adjoint()._matmat(x)
