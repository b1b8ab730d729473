"""A finite matrix product state in right-canonical form."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps import observables
from hybridsched.apps.mps.canonical import canonical_form, check_chain
from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.observables import Limit
from hybridsched.apps.mps.sites import (
    Array,
    Site,
    check_same_space,
    check_sites,
    finite_array,
    show_charge,
)
from hybridsched.checks import finite
from hybridsched.errors import InputError

MAX_DENSE_ELEMENTS = 2**26


class State:
    """Tensors B[left, physical, right] of total charge zero, and each bond's Schmidt values.

    Both end bonds count and have extent 1. A bond's charge is that of the sites to its left, and
    its values lie in its leg's order. A state never changes.
    """

    _known_densities: list[Array] | None = None

    def __init__(
        self,
        sites: Sequence[Site],
        tensors: Sequence[hs.BlockTensor],
        schmidt: Sequence[Any],
        *,
        time: float = 0.0,
        discarded: float = 0.0,
        run: Any = None,
    ) -> None:
        self._describe(sites, time, discarded, run)
        self._tensors = check_chain(tensors)
        if len(tensors) != len(sites):
            raise InputError(f"there are {len(sites):,} sites but {len(tensors):,} tensors")
        for i, (site, tensor) in enumerate(zip(sites, tensors)):
            if tensor.legs[1] != site.leg:
                raise InputError(f"tensor {i} has {tensor.legs[1]} but its site has {site.leg}")
            if not math.isfinite(tensor.norm()):
                raise InputError(f"tensor {i} holds NaN or infinity")
        self._schmidt = _checked_values(schmidt, [1, *(x.shape[2] for x in tensors)])

    @property
    def sites(self) -> tuple[Site, ...]:
        return self._sites

    @property
    def tensors(self) -> Sequence[hs.BlockTensor]:
        return self._tensors

    @property
    def schmidt(self) -> Sequence[Array]:
        return self._schmidt

    @property
    def time(self) -> float:
        return self._time

    @property
    def discarded(self) -> float:
        """The weight that all truncations so far have dropped."""
        return self._discarded

    @property
    def run(self) -> Any:
        """The record of the run that made this state, if any."""
        return self._run

    @property
    def bonds(self) -> list[int]:
        """The dimensions of the inner bonds."""
        return [len(values) for values in self.schmidt[1:-1]]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*{tensor.dtype for tensor in self.tensors})

    @property
    def charge(self) -> tuple[int, ...]:
        """One number for each kind of charge."""
        return tuple(self.tensors[-1].legs[2].element_charges()[0].tolist())

    def expect(self, operator: Any) -> Array:
        """One value for each site, real if the operator is Hermitian."""
        return observables.expect(self.sites, self._densities(), operator)

    def correlation(
        self,
        a: Any,
        b: Any,
        sites: Any = None,
        others: Any = None,
        *,
        device: str = "auto",
        memory_limit: Limit = None,
    ) -> Array:
        """The matrix <a_i b_j> for i in `sites` and j in `others`. None is every site."""
        from hybridsched.apps.mps.correlations import correlation

        return correlation(self, a, b, sites, others, device, memory_limit)

    def entropy(self, order: float = 1) -> Array:
        """For each inner bond: von Neumann's, or Renyi's of another order. In natural units."""
        return observables.entropy(self.schmidt[1:-1], order)

    def energy(self, model: Model, *, device: str = "auto", memory_limit: Limit = None) -> Any:
        """A float, or a complex number if the model is not Hermitian."""
        self.check_fits(model)
        return observables.energy(self.tensors, model, device, memory_limit)

    def variance(self, model: Model, *, device: str = "auto", memory_limit: Limit = None) -> float:
        """The squared norm of (H - E) applied to the normalised state."""
        self.check_fits(model)
        return observables.variance(self.tensors, model, device, memory_limit)

    def overlap(self, other: "State", *, device: str = "auto", memory_limit: Limit = None) -> Any:
        """<self|other>."""
        if not isinstance(other, State):
            raise InputError(f"an overlap needs a State, not {type(other).__name__}")
        check_same_space(self.sites, other.sites, "the other state")
        return observables.overlap(self.tensors, other.tensors, device, memory_limit)

    def canonical(self, *, device: str = "auto", memory_limit: Limit = None) -> "State":
        """Normalised and exactly canonical, which truncation and imaginary time leave it not."""
        form = canonical_form(self.tensors, device, memory_limit)
        return State(self.sites, *form, time=self.time, discarded=self.discarded, run=self.run)

    def check_fits(self, model: Model) -> None:
        """Raise an InputError unless the model's sites have our dimensions and charges."""
        check_same_space(self.sites, check_model(model).sites, "the model")

    def to_dense(self) -> Array:
        """The state vector, in which site 0 varies slowest. At most 2^26 elements."""
        size = 1
        for site in self.sites:
            if (size := size * site.dimension) > MAX_DENSE_ELEMENTS:
                raise InputError(
                    f"the state vector of {len(self):,} sites would have more than "
                    f"{MAX_DENSE_ELEMENTS:,} elements"
                )
        # From both ends, since one sweep would hold the vector times a bond.
        left = right = np.ones((1, 1))
        for tensor in self.tensors[: len(self) // 2]:
            left = np.tensordot(left, tensor.to_dense(), 1).reshape(-1, tensor.shape[2])
        for tensor in reversed(self.tensors[len(self) // 2 :]):
            right = np.tensordot(tensor.to_dense(), right, 1).reshape(tensor.shape[0], -1)
        return (left @ right).ravel()

    def to_tenpy(self, sites: Sequence[Any] | None = None) -> Any:
        """A finite TeNPy MPS, on the given TeNPy sites or on those that match ours."""
        from hybridsched.apps.mps.tenpy_states import to_tenpy

        return to_tenpy(self, sites)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz archive under exactly this name. `run` is not saved."""
        from hybridsched.apps.mps.files import state_entries, write_entries

        write_entries(path, state_entries(self))

    def __len__(self) -> int:
        return len(self.sites)

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(State, time=self.time, discarded=self.discarded, run=self.run)
        return make, (self.sites, tuple(self.tensors), tuple(self.schmidt))

    def __repr__(self) -> str:
        charge = f", charge {show_charge(self.charge)}" if self.charge else ""
        return (
            f"<State of {len(self):,} sites, {self.dtype}{charge}: bonds up to "
            f"{max(self.bonds, default=1):,}, time {self.time:g}, discarded {self.discarded:.2g}>"
        )

    def _describe(self, sites: Sequence[Site], time: float, discarded: float, run: Any) -> None:
        """All that a subclass with its own `tensors` and `schmidt` needs of `__init__`."""
        self._time, self._discarded = finite(time, "time"), finite(discarded, "discarded")
        self._sites, self._run = check_sites(sites), run

    def _densities(self) -> list[Array]:
        """rho[s, t] = <s|rho|t> for each site, of trace 1."""
        if self._known_densities is None:
            self._known_densities = observables.densities(self.tensors, self.schmidt)
        return self._known_densities


def _checked_values(schmidt: Any, extents: Sequence[int]) -> tuple[Array, ...]:
    if not hasattr(schmidt, "__len__") or len(schmidt) != len(extents):
        raise InputError(f"give Schmidt values for all {len(extents):,} bonds, with both ends")
    vectors = tuple(finite_array(x, f"bond {i}'s Schmidt vector") for i, x in enumerate(schmidt))
    for i, (vector, extent) in enumerate(zip(vectors, extents)):
        if vector.shape != (extent,):
            raise InputError(f"bond {i} needs {extent:,} Schmidt values, not shape {vector.shape}")
        if vector.dtype.kind == "c" or vector.min() < 0 or abs(vector @ vector - 1) > 1e-5:
            raise InputError(f"bond {i}'s Schmidt values must be from 0 up and have norm 1")
    return vectors
