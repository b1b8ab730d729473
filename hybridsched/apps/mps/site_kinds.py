"""Ready-made sites. The first state of a spin is up; particles count upwards from none."""

import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from hybridsched.apps.mps.sites import MAX_DIMENSION, Array, Site
from hybridsched.checks import whole
from hybridsched.errors import InputError

Conserve = str | Sequence[str] | None


def spin(s: float = 0.5, conserve: Conserve = "Sz") -> Site:
    """`conserve` is "Sz", whose charge is 2 Sz, "parity", which is that of Sz + s, or None."""
    if not (isinstance(s, numbers.Real) and 2 * s in range(1, MAX_DIMENSION)):
        raise InputError(f"a spin is 0.5, 1, 1.5 and so on to {MAX_DIMENSION / 2 - 0.5}, not {s!r}")
    top = int(2 * s)
    twice = np.arange(top, -top - 1, -2)
    states = ["up", *(str(Fraction(m, 2)) for m in twice[1:-1].tolist()), "down"]
    raising = np.diag(np.sqrt((top - twice[1:]) * (top + twice[1:] + 2)) / 2, 1)
    quantities = {"Sz": twice, "parity": (twice + top) // 2}
    return Site(states, _spin_operators(twice, raising), *_charges(conserve, quantities))


def fermion(conserve: Conserve = "N") -> Site:
    """Spinless. `conserve` is "N", "parity" or None."""
    lowering, count = np.diag([1.0], 1), np.arange(2)
    operators = {"C": lowering, "Cd": lowering.T, "N": np.diag(count)}
    charges = _charges(conserve, {"N": count, "parity": count})
    return Site(["empty", "full"], operators, *charges, odd=["full"])


def electron(conserve: Conserve = ("N", "Sz")) -> Site:
    """Any of "N", "parity" and "Sz" can be conserved. The full state is Cdu Cdd on the empty."""
    up, down = np.diag([1.0, 0.0, 1.0], 1), np.diag([1.0, -1.0], 2)
    ups, downs = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
    counts = {"Nu": ups, "Nd": downs, "N": ups + downs, "NuNd": ups * downs}
    operators = {
        **{"Cu": up, "Cdu": up.T, "Cd": down, "Cdd": down.T},
        **{name: np.diag(count) for name, count in counts.items()},
        **_spin_operators(ups - downs, up.T @ down),
    }
    charges = _charges(conserve, {"N": ups + downs, "parity": ups + downs, "Sz": ups - downs})
    return Site(["empty", "up", "down", "full"], operators, *charges, odd=["up", "down"])


def boson(most: int, conserve: Conserve = "N") -> Site:
    """With states "0" to `most`. `conserve` is "N", "parity" or None."""
    count = np.arange(whole(most, "the most bosons on a site", 1, MAX_DIMENSION - 1) + 1)
    lowering = np.diag(np.sqrt(count[1:]), 1)
    operators = {"B": lowering, "Bd": lowering.T, "N": np.diag(count)}
    charges = _charges(conserve, {"N": count, "parity": count})
    return Site(list(map(str, count)), operators, *charges)


def _spin_operators(twice: Array, raising: Array) -> dict[str, Array]:
    return {
        "Sz": np.diag(twice / 2),
        "Sp": raising,
        "Sm": raising.T,
        "Sx": (raising + raising.T) / 2,
        "Sy": (raising - raising.T) / 2j,
    }


def _charges(conserve: Any, quantities: Mapping[str, Array]) -> tuple[Any, Any]:
    """Charges and modulus, with the kinds in the order of `quantities`."""
    wanted = [] if conserve is None else conserve
    wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
    if not all(isinstance(name, str) and name in quantities for name in wanted):
        known = ", ".join(map(repr, quantities))
        raise InputError(f"this site can conserve {known} or None, not {conserve!r:.80}")
    if not (names := [name for name in quantities if name in wanted]):
        return None, None
    moduli = [2 if name == "parity" else 0 for name in names]
    return np.column_stack([quantities[name] for name in names]), moduli
