"""A Hamiltonian on a chain, as a sum of terms on one or two sites."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.expansion import Expansion
from hybridsched.apps.mps.mpo import build_mpo
from hybridsched.apps.mps.sites import (
    Array,
    Site,
    check_sites,
    digest,
    show_symmetry,
    sites_digest,
    value_bytes,
)
from hybridsched.apps.mps.terms import Term, parse_term
from hybridsched.errors import InputError


class Model:
    """Starts without terms. The sites may differ, but they share one symmetry."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = check_sites(sites)
        self._terms: list[Term] = []

    @property
    def sites(self) -> tuple[Site, ...]:
        return self._sites

    @property
    def dtype(self) -> np.dtype[Any]:
        """float64 if the sum of the terms is real, else complex128."""
        return self._expansion.pairs.dtype

    def add(
        self,
        coefficient: complex,
        op_i: Any,
        i: int,
        op_j: Any = None,
        j: int | None = None,
        hc: bool = False,
    ) -> "Model":
        """Add coefficient * op_i[i] * op_j[j], and with `hc` its conjugate. Gives the model.

        Operators are names or matrices. Fermionic ones anticommute between sites.
        """
        factors = [(op_i, i)] if op_j is None and j is None else [(op_i, i), (op_j, j)]
        self._terms += parse_term(self._sites, coefficient, factors, hc)
        for name in ("_expansion", "_mpo", "_bonds", "_fingerprint"):
            vars(self).pop(name, None)
        return self

    def check_hermitian(self) -> None:
        """Raise an InputError that names a term, unless the sum of all terms is Hermitian."""
        if term := self._expansion.non_hermitian_term():
            raise InputError(
                f"the Hamiltonian is not Hermitian: no term is the conjugate of {term}; "
                "hc=True adds one"
            )

    def mpo(self) -> list[hs.BlockTensor]:
        """W[left, out, in, right] for each site. On every bond, the first channel has only
        identities to its left and the last only identities to its right.
        """
        return list(self._mpo)

    def bond_hamiltonians(self) -> list[Array]:
        """Read-only h[out_i, out_j, in_i, in_j] for each bond, which sum to the Hamiltonian."""
        return list(self._bonds)

    def fingerprint(self) -> str:
        """A digest of the sites and the terms, in whatever order these were added."""
        return self._fingerprint

    @property
    def coupling(self) -> float:
        """The median size of the terms on two sites, or without any, of all. 1 if H is zero."""
        sizes = [abs(x.coefficient) * abs(x.left).max() * abs(x.right).max() for x in self._terms]
        joining = [size for size, x in zip(sizes, self._terms) if size and x.first != x.last]
        return float(np.median(joining or [size for size in sizes if size] or [1]))

    def __len__(self) -> int:
        return len(self._sites)

    def __getstate__(self) -> dict[str, Any]:
        return {"_sites": self._sites, "_terms": list(self._terms)}

    def __repr__(self) -> str:
        symmetry = show_symmetry(self._sites[0].modulus)
        return f"<Model of {len(self):,} sites, {symmetry}: {len(self._terms):,} terms>"

    @cached_property
    def _expansion(self) -> Expansion:
        return Expansion(self._sites, tuple(self._terms))

    @cached_property
    def _mpo(self) -> list[hs.BlockTensor]:
        self._expansion.check_charges()
        return build_mpo(self._expansion)

    @cached_property
    def _bonds(self) -> list[Array]:
        self._expansion.check_charges()
        return self._expansion.bond_hamiltonians()

    @cached_property
    def _fingerprint(self) -> str:
        """From exact sums and not from the expansion, whose rounding depends on the BLAS."""
        alike: dict[bytes, list[complex]] = {}
        for term in self._terms:
            places = f"{term.first},{term.last};".encode()
            key = digest(places, value_bytes(term.left), value_bytes(term.right))
            alike.setdefault(key, []).append(term.coefficient)
        parts = [sites_digest(self._sites)]
        for key, values in sorted(alike.items()):
            total = complex(math.fsum(x.real for x in values), math.fsum(x.imag for x in values))
            parts += [key, value_bytes(total)] if total else []
        return digest(*parts).hex()


def check_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"a Model is needed here, not {type(model).__name__}")
    return model
