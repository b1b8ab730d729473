"""The kinds of Dirac operator. Each is a diagonal term plus hops to neighbouring sites."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hybridsched.checks import real
from hybridsched.errors import InputError

_LARGEST, _LEAST_DIAGONAL = 1e4, 1e-8  # so that single precision has the range for both

CORNERS = np.array(
    [[[0, 1j], [1j, 0]], [[0, -1], [1, 0]], [[1j, 0], [0, -1j]], [[1, 0], [0, 1]]], np.complex128
)
"""The upper right block of each γ matrix."""

GAMMA = np.array(
    [
        *(np.block([[0 * each, each], [each.conj().T, 0 * each]]) for each in CORNERS),
        np.diag([1, 1, -1, -1]),
    ]
)
"""γx, γy, γz, γt and their product γ5, in the chiral basis of DeGrand and Rossi."""
GAMMA.flags.writeable = False


@dataclass(frozen=True)
class Wilson:
    """Has 4 + `mass` on its diagonal. `clover` is the Sheikholeslami-Wohlert coefficient."""

    mass: float
    clover: float = 0.0

    site_shape: ClassVar[tuple[int, ...]] = (4, 3)
    reaches: ClassVar[tuple[int, ...]] = (1,)
    hop_weight: ClassVar[float] = -0.5
    face_components: ClassVar[int] = 6

    def __post_init__(self) -> None:
        for name in ("mass", "clover"):
            value = real(getattr(self, name), name, -_LARGEST, _LARGEST)
            object.__setattr__(self, name, value)
        if abs(self.diagonal) < _LEAST_DIAGONAL:
            raise InputError(f"a mass of {self.mass} leaves no diagonal to precondition with")

    @property
    def diagonal(self) -> float:
        return 4 + self.mass


@dataclass(frozen=True)
class Staggered:
    """The asqtad operator, with `mass` on its diagonal and the tadpole factor `u0`."""

    mass: float
    u0: float = 1.0

    site_shape: ClassVar[tuple[int, ...]] = (3,)
    reaches: ClassVar[tuple[int, ...]] = (1, 3)
    hop_weight: ClassVar[float] = 0.5
    face_components: ClassVar[int] = 3

    def __post_init__(self) -> None:
        mass = real(self.mass, "a staggered mass", _LEAST_DIAGONAL, _LARGEST)
        object.__setattr__(self, "mass", mass)
        object.__setattr__(self, "u0", real(self.u0, "u0", 0.1, 10))

    @property
    def diagonal(self) -> float:
        return self.mass


Fermion = Wilson | Staggered
