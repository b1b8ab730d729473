"""A site: its states, their charges and the operators that act on them."""

import hashlib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybridsched as hs
from hybridsched.errors import InputError

Array = NDArray[Any]
Charge = tuple[int, ...]

MAX_DIMENSION = 1024


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Site:
    """`operators` maps names to matrices in the order of `states`; "Id" is always there.

    `charges` has shape (d,) or (d, kinds), and `modulus` is a Leg's. `odd` names the states that
    hold an odd number of fermions.
    """

    states: tuple[str, ...]
    operators: Mapping[str, Array]
    charges: Array
    modulus: tuple[int, ...]
    odd: tuple[str, ...]
    leg: hs.Leg
    _digest: bytes

    def __init__(
        self,
        states: Sequence[str],
        operators: Mapping[str, Any],
        charges: Any = None,
        modulus: Any = None,
        odd: Sequence[str] = (),
    ) -> None:
        names, fermionic = _names(states, "states"), _names(odd, "odd states")
        if not 1 <= len(names) <= MAX_DIMENSION:
            raise InputError(f"a site has 1 to {MAX_DIMENSION:,} states, not {len(names):,}")
        for name in set(fermionic).difference(names):
            raise InputError(f"the odd state {name!r} is not among {reprlib.repr(names)}")
        leg, matrices = _leg(charges, modulus, len(names)), _matrices(operators, len(names))
        rows, fermionic = frozen(leg.element_charges()), tuple(x for x in names if x in fermionic)
        header = repr((names, fermionic, leg.modulus, rows.tolist(), list(matrices)))
        vars(self).update(
            states=names,
            operators=MappingProxyType(matrices),
            charges=rows,
            modulus=leg.modulus,
            odd=fermionic,
            leg=leg,
            _digest=digest(header.encode(), *map(value_bytes, matrices.values())),
        )

    @property
    def dimension(self) -> int:
        return len(self.states)

    def operator(self, operator: Any) -> Array:
        """A read-only matrix, from a name, a product of names like "Sp Sm", or a matrix."""
        if not isinstance(operator, str):
            return _matrix(operator, self.dimension, "the operator")
        names = operator.split() or [operator]
        for name in names:
            if name not in self.operators:
                known = ", ".join(self.operators)
                raise InputError(f"there is no operator {name!r:.80}; the site has {known}")
        if len(names) == 1:
            return self.operators[names[0]]
        product = np.linalg.multi_dot([self.operators[name] for name in names])
        return _matrix(product, self.dimension, repr(operator))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.states, dict(self.operators), self.charges, self.modulus, self.odd)

    def __repr__(self) -> str:
        return (
            f"<Site {reprlib.repr(list(self.states))}, {show_symmetry(self.modulus)}: "
            f"{', '.join(self.operators)}>"
        )


def check_sites(sites: Any) -> tuple[Site, ...]:
    if not (isinstance(sites, Sequence) and sites and all(isinstance(x, Site) for x in sites)):
        raise InputError(f"give a list of sites, like [spin()] * 10, not {reprlib.repr(sites)}")
    for i, site in enumerate(sites):
        if site.modulus != sites[0].modulus:
            raise InputError(
                f"all sites need one symmetry, but site 0 has {show_symmetry(sites[0].modulus)} "
                f"and site {i} has {show_symmetry(site.modulus)}"
            )
    return tuple(sites)


def check_same_space(ours: Sequence[Site], theirs: Sequence[Site], owner: str) -> None:
    """Whether a state on our sites has a meaning on those of `owner`."""
    if len(ours) != len(theirs):
        raise InputError(f"the state has {len(ours):,} sites but {owner} has {len(theirs):,}")
    for i, (one, other) in enumerate(zip(ours, theirs)):
        if one == other:
            continue
        for what, first, second in (
            ("dimension", one.dimension, other.dimension),
            ("symmetry", show_symmetry(one.modulus), show_symmetry(other.modulus)),
            ("charges", *([show_charge(row) for row in x.charges] for x in (one, other))),
            ("fermionic signs", *(signs(x).astype(int).tolist() for x in (one, other))),
        ):
            if first != second:
                raise InputError(
                    f"site {i} differs in {what}: {first} in the state but {second} in {owner}"
                )


def sites_digest(sites: Sequence[Site]) -> bytes:
    return digest(*(site._digest for site in sites))


def signs(site: Site) -> Array:
    """The diagonal of the Jordan-Wigner operator."""
    return np.array([-1.0 if name in site.odd else 1.0 for name in site.states])


def graded_parts(site: Site, matrix: Array) -> dict[tuple[Charge, bool], Array]:
    """The non-zero parts of a matrix, by the charge that each adds and whether it is odd."""
    rows, columns = np.nonzero(matrix)
    changes, sign = reduced(site.charges[rows] - site.charges[columns], site.modulus), signs(site)
    parts: dict[tuple[Charge, bool], Array] = {}
    for row, column, change in zip(rows.tolist(), columns.tolist(), changes.tolist()):
        if (grade := (tuple(change), bool(sign[row] != sign[column]))) not in parts:
            parts[grade] = np.zeros_like(matrix)
        parts[grade][row, column] = matrix[row, column]
    return parts


def reduced(charges: Array, modulus: Sequence[int]) -> Array:
    moduli = np.array(modulus, np.int64)
    return np.where(moduli > 0, charges % np.maximum(moduli, 1), charges)


def charged_leg(charges: Any, sizes: Any, modulus: tuple[int, ...]) -> hs.Leg:
    """Of direction +1, also where there are no kinds of charge."""
    return hs.Leg(np.array(charges, np.int64).reshape(len(sizes), len(modulus)), sizes, 1, modulus)


def show_charge(charge: Any) -> str:
    values = tuple(map(int, charge))
    return str(values[0] if len(values) == 1 else values)


def show_symmetry(modulus: Sequence[int]) -> str:
    return " x ".join(f"Z_{n}" if n else "U(1)" for n in modulus) or "no charges"


def finite_array(value: Any, owner: str) -> Array:
    """A read-only copy in double precision, real unless it has an imaginary part."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc":
        raise InputError(f"{owner} must hold numbers, not {reprlib.repr(value)}")
    if not np.isfinite(array).all():
        raise InputError(f"{owner} holds NaN or infinity")
    return frozen(array.astype(complex) if array.imag.any() else array.real.astype(float))


def frozen(array: Array) -> Array:
    array.setflags(write=False)
    return array


def value_bytes(array: Any) -> bytes:
    """Equal for equal values, whatever the dtype, the strides and the signs of zeros."""
    return (np.asarray(array, "<c16") + 0j).tobytes()


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


def _names(given: Any, what: str) -> tuple[str, ...]:
    listed = isinstance(given, Sequence) and not isinstance(given, str)
    if not (listed and all(isinstance(x, str) for x in given) and len(set(given)) == len(given)):
        raise InputError(f"a site's {what} are a list of distinct names, not {reprlib.repr(given)}")
    return tuple(map(str, given))


def _leg(charges: Any, modulus: Any, dimension: int) -> hs.Leg:
    if charges is None:
        if modulus is not None:
            raise InputError("a site with a modulus needs charges too")
        return hs.Leg.plain([dimension])
    leg = hs.Leg.from_charges(charges, 1, modulus)
    if leg.extent != dimension:
        raise InputError(f"the site has {dimension} states but charges for {leg.extent}")
    return leg


def _matrices(operators: Any, dimension: int) -> dict[str, Array]:
    if not isinstance(operators, Mapping):
        raise InputError(f"operators must map names to matrices, not {reprlib.repr(operators)}")
    matrices = {}
    for name, matrix in {"Id": np.eye(dimension), **operators}.items():
        if not isinstance(name, str) or name.split() != [name]:
            raise InputError(f"an operator's name is one word, not {name!r:.80}")
        matrices[str(name)] = _matrix(matrix, dimension, f"operator {name!r}")
    if not np.array_equal(matrices["Id"], np.eye(dimension)):
        raise InputError("operator 'Id' must be the identity")
    return {name: matrices[name] for name in sorted(matrices)}


def _matrix(value: Any, dimension: int, owner: str) -> Array:
    matrix = finite_array(value, owner)
    if matrix.shape != (dimension, dimension):
        raise InputError(f"{owner} has shape {matrix.shape} but the site has {dimension} states")
    return matrix
