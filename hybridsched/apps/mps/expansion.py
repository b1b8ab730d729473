"""The sum of a model's terms in a basis of operators, where equal sums have equal coefficients.

Whether the sum is real, is Hermitian or conserves the charge can then be read off, although single
terms may be none of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hybridsched.apps.mps.sites import Array, Charge, Site, graded_parts, reduced, show_charge
from hybridsched.apps.mps.terms import Term
from hybridsched.errors import InputError

# Both are shares of the size of the terms that were summed.
_ROUNDING = 1e-14
_HERMITIAN = 1e-12


@dataclass(frozen=True, eq=False)
class Basis:
    """Real matrices, orthonormal under tr(a.T b) / d, each of one charge and fermionic parity.

    The identity comes first, and zeros pad all of a model's bases to one length.
    """

    matrices: Array
    charges: Array
    odd: Array

    def coefficients(self, matrices: Array) -> Array:
        return np.tensordot(matrices, self.matrices, ((-2, -1), (1, 2))) / self.matrices.shape[1]


class Expansion:
    """H is the sum of `singles[i, a]` times matrix a on site i, and of `pairs[p, a, b]` times
    matrices a and b on the sites `places[p]`. No pair has an identity.
    """

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self.sites, self._terms = sites, terms
        ends = np.array([(x.first, x.last) for x in terms], np.int64).reshape(-1, 2)
        self.bases, self._left, self._right = _expanded(sites, terms)
        self.places, index = np.unique(ends, axis=0, return_inverse=True)
        self._index, width = index.ravel(), self._left.shape[1]
        self._written = np.zeros((len(self.places), width, width), complex)
        np.add.at(self._written, self._index, self._left[:, :, None] * self._right[:, None])
        sizes = abs(self._left).max(axis=1) * abs(self._right).max(axis=1)
        self._pair_sizes = np.bincount(self._index, sizes, len(self.places))[:, None, None]
        self._single_sizes = np.bincount(ends.ravel(), sizes.repeat(2), len(sites))[:, None]
        if not np.isfinite(self._single_sizes).all():
            raise InputError("the sum of the terms overflows to infinity")
        singles, pairs = self._without_identities(self._written)
        singles, pairs = _cleaned(singles, self._single_sizes), _cleaned(pairs, self._pair_sizes)
        self._imaginary_constant = float(singles[:, 0].imag.sum())
        if abs(self._imaginary_constant) <= _ROUNDING * sizes.sum():
            singles[:, 0], self._imaginary_constant = singles[:, 0].real, 0.0
        is_complex = singles.imag.any() or pairs.imag.any()
        self.singles, self.pairs = (x if is_complex else x.real for x in (singles, pairs))

    def check_charges(self) -> None:
        first, last = self.places.T
        charges = np.array([basis.charges for basis in self.bases])
        joint = reduced(charges[first, :, None] + charges[last, None], self.sites[0].modulus)
        for values, changes in ((self.pairs, joint), (self.singles, charges)):
            for at in map(tuple, np.argwhere((values != 0) & changes.any(axis=-1))[:1]):
                singles, pairs = np.zeros_like(self.singles), np.zeros_like(self.pairs)
                (pairs if values is self.pairs else singles)[at] = values[at]
                raise InputError(
                    f"the term {self._culprit(singles, pairs)} changes the conserved charge by "
                    f"{show_charge(changes[at])}, and no other term cancels that; remove it, or "
                    "use sites that conserve less"
                )

    def non_hermitian_term(self) -> str | None:
        first, last = self.places.T
        flips = {x: x.coefficients(x.matrices.swapaxes(1, 2)) for x in set(self.bases)}
        flip = np.array([flips[basis] for basis in self.bases])
        singles = self.singles - np.einsum("ia,iab->ib", self.singles.conj(), flip) + 0j
        pairs = self.pairs - flip[first].swapaxes(1, 2) @ self.pairs.conj() @ flip[last]
        singles[abs(singles) <= _HERMITIAN * self._single_sizes] = 0
        pairs[abs(pairs) <= _HERMITIAN * self._pair_sizes] = 0
        singles[:, 0] = 2j * self._imaginary_constant
        if not (singles.any() or pairs.any()):
            return None
        return self._culprit(singles, pairs, np.array([not x.has_adjoint for x in self._terms]))

    def bond_hamiltonians(self) -> list[Array]:
        """Neighbours keep their terms as written, since the split decides the Trotter error."""
        first, last = self.places.T
        near = last - first == 1
        if (far := self.pairs * ~near[:, None, None]).any():
            raise InputError(
                f"the term {self._culprit(np.zeros_like(self.singles), far)} reaches beyond the "
                "next site, but TEBD needs nearest-neighbour terms"
            )
        if len(self.sites) < 2:
            raise InputError("a model of one site has no bonds")
        shares = self._without_identities(self._written * ~near[:, None, None])[0]
        shares[1:-1] /= 2
        bonds = np.zeros((len(self.sites) - 1, *self._written.shape[1:]), complex)
        bonds[first[near]] = self._written[near]
        bonds[:, :, 0] += shares[:-1]
        bonds[:, 0, :] += shares[1:]
        # What the sum lacks can be dropped from each bond without changing the sum.
        bonds = bonds if self.pairs.dtype.kind == "c" else bonds.real
        is_hermitian = self.non_hermitian_term() is None
        keys = [(*self.bases[i : i + 2], bond.tobytes()) for i, bond in enumerate(bonds)]
        made = {}
        for key, i in {key: i for i, key in enumerate(keys)}.items():
            left, right = self.bases[i : i + 2]
            changes = reduced(left.charges[:, None] + right.charges, self.sites[0].modulus)
            partners = np.tensordot(bonds[i] * ~changes.any(axis=-1), right.matrices, 1)
            h = np.tensordot(left.matrices, partners, (0, 0)).transpose(0, 2, 1, 3)
            h = (h + h.transpose(2, 3, 0, 1).conj()) / 2 if is_hermitian else h
            made[key] = np.ascontiguousarray(h)
            made[key].setflags(write=False)
        return [made[key] for key in keys]

    def _without_identities(self, written: Array) -> tuple[Array, Array]:
        singles, pairs = np.zeros((len(self.sites), written.shape[1]), complex), written.copy()
        np.add.at(singles, self.places[:, 0], written[:, :, 0])
        np.add.at(singles[:, 1:], self.places[:, 1], written[:, 0, 1:])
        pairs[:, 0] = pairs[:, :, 0] = 0
        return singles, pairs

    def _culprit(self, singles: Array, pairs: Array, among: Array | bool = True) -> str:
        """The term that best accounts for a part of the sum, at that part's first place."""
        left, right, (first, last) = self._left, self._right, self.places[self._index].T
        if pairs.any():
            at = pairs.any(axis=(1, 2)).argmax()
            direction = pairs[at].conj() / abs(pairs[at]).max()
            shares = ((left @ direction) * right).sum(axis=1) * (self._index == at)
        elif singles[:, 1:].any():
            at = singles[:, 1:].any(axis=1).argmax()
            direction = singles[at, 1:].conj() / abs(singles[at, 1:]).max()
            shares = (left[:, 1:] @ direction) * right[:, 0] * (first == at)
            shares += (right[:, 1:] @ direction) * left[:, 0] * (last == at)
        else:
            shares = left[:, 0] * right[:, 0] * singles[0, 0].conj() / abs(singles[0, 0])
        misses = np.where(among & (shares.real > 0), abs(shares.real - shares.real.sum()), np.inf)
        return self._terms[int(misses.argmin())].text


def _cleaned(values: Array, sizes: Array) -> Array:
    for part in (values.real, values.imag):
        part[abs(part) <= _ROUNDING * sizes] = 0
    return values


def _expanded(sites: Sequence[Site], terms: Sequence[Term]) -> tuple[list[Basis], Array, Array]:
    """Each site's basis, and each term's two vectors in them. The left one has the coefficient."""
    numbers: dict[tuple[Site, bytes], int] = {}
    used: dict[Site, dict[int, Array]] = {site: {} for site in sites}

    def number(i: int, matrix: Array) -> int:
        found = numbers.setdefault((sites[i], matrix.tobytes()), len(numbers))
        used[sites[i]][found] = matrix
        return found

    lefts = [number(term.first, term.left) for term in terms]
    rights = [number(term.last, term.right) for term in terms]
    spans = {site: _span(site, list(matrices.values())) for site, matrices in used.items()}
    width, bases = max(map(len, spans.values())), {}
    vectors = np.zeros((len(numbers), width), complex)
    for site, span in spans.items():
        span += [(0 * span[0][0], *span[0][1:])] * (width - len(span))
        matrices, charges, odd = zip(*span)
        bases[site] = Basis(np.array(matrices), np.array(charges, np.int64), np.array(odd))
        if used[site]:
            vectors[list(used[site])] = bases[site].coefficients(np.array([*used[site].values()]))
    factors = np.array([term.coefficient for term in terms])[:, None]
    return [bases[site] for site in sites], factors * vectors[lefts], vectors[rights]


def _span(site: Site, matrices: Sequence[Array]) -> list[tuple[Array, Charge, bool]]:
    """By Gram and Schmidt, of the matrices and their adjoints."""
    found = {((0,) * len(site.modulus), False): [np.eye(site.dimension)]}
    for matrix in matrices:
        unit = matrix / (abs(matrix).max() or 1)
        for real in (unit.real, unit.real.T, unit.imag, unit.imag.T):
            for grade, part in graded_parts(site, real).items():
                known = found.setdefault(grade, [])
                for other in known * 2:  # the second pass removes the first one's rounding
                    part = part - other * (np.vdot(other, part) / site.dimension)
                if abs(part).max() > _ROUNDING:
                    known.append(part / np.sqrt(np.vdot(part, part) / site.dimension))
    return [(matrix, *grade) for grade, known in found.items() for matrix in known]
