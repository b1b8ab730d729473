"""The terms of a Hamiltonian, checked and brought to Jordan-Wigner form."""

import cmath
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridsched.apps.mps.sites import Array, Site, signs
from hybridsched.checks import whole
from hybridsched.errors import InputError


@dataclass(frozen=True, eq=False)
class Term:
    """`left` on site `first` times `right` on site `last`, with a string between if they are odd.

    `left` includes its own site's part of the string. On one site, `right` is the identity.
    """

    coefficient: complex
    first: int
    last: int
    left: Array
    right: Array
    text: str
    """As the user wrote it."""
    has_adjoint: bool = False


def parse_term(
    sites: Sequence[Site], coefficient: Any, factors: Sequence[tuple[Any, Any]], hc: bool
) -> list[Term]:
    """From one or two operators, each with its site. Errors start with the term."""
    shown = [f"{op if isinstance(op, str) else 'matrix':.40}[{i!s:.20}]" for op, i in factors]
    text = f"{coefficient!s:.50} * {' '.join(shown)}" + " + h.c." * bool(hc)
    try:
        factor = _coefficient(coefficient)
        places = [whole(i, "a site number", 0, len(sites) - 1) for _, i in factors]
        matrices = [sites[i].operator(op) for (op, _), i in zip(factors, places)]
        term = _ordered(sites, factor, places, matrices, text)
    except InputError as error:
        raise InputError(f"the term {text}: {error}") from None
    if not hc:
        return [term]
    term, left, right = replace(term, has_adjoint=True), term.left.conj().T, term.right.conj().T
    return [term, replace(term, coefficient=term.coefficient.conjugate(), left=left, right=right)]


def _coefficient(value: Any) -> complex:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Complex):
        raise InputError(f"the coefficient must be a number, not {type(value).__name__}")
    if not cmath.isfinite(value):
        raise InputError("the coefficient is NaN or infinite")
    return complex(value)


def _ordered(
    sites: Sequence[Site], factor: complex, places: list[int], matrices: list[Array], text: str
) -> Term:
    i, j, left, right = places[0], places[-1], matrices[0], matrices[-1]
    if i == j:
        left, right = left @ right if len(matrices) > 1 else left, sites[i].operators["Id"]
    grades = [(x, y) for x in _parities(sites[i], left) for y in _parities(sites[j], right)]
    if any(x != y for x, y in grades):
        raise InputError("it has an odd number of fermionic operators")
    is_odd = (True, True) in grades
    if i > j:
        i, j, left, right, factor = j, i, right, left, -factor if is_odd else factor
    return Term(factor, i, j, left * signs(sites[i]) if is_odd else left, right, text)


def _parities(site: Site, matrix: Array) -> set[bool]:
    """For each non-zero part, whether it is odd."""
    if not site.odd:
        return {False} if matrix.any() else set()
    sign, (rows, columns) = signs(site), matrix.nonzero()
    return set((sign[rows] != sign[columns]).tolist())
