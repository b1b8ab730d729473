"""States without entanglement."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.sites import (
    Array,
    Site,
    charged_leg,
    finite_array,
    reduced,
    show_charge,
    signs,
)
from hybridsched.apps.mps.state import State
from hybridsched.checks import whole
from hybridsched.errors import InputError

_ALTERNATING = (("up", "down"), ("full", "empty"), ("1", "0"))


def product_state(model: Model, states: Sequence[Any]) -> State:
    """From a name, an index or amplitudes for each site. A shorter list repeats."""
    sites = check_model(model).sites
    listed = isinstance(states, Sequence) or getattr(states, "ndim", 0) > 0
    if isinstance(states, str) or not listed:
        raise InputError(f'give a list of states, like ["up", "down"], not {reprlib.repr(states)}')
    if not len(states) or len(sites) % len(states):
        raise InputError(f"{len(states):,} states do not repeat to fill {len(sites):,} sites")
    vectors = []
    for i, site in enumerate(sites):
        try:
            vectors.append(_amplitudes(site, states[i % len(states)]))
        except InputError as error:
            raise InputError(f"site {i}: {error}") from None
    modulus, dtype = sites[0].modulus, np.result_type(*{vector.dtype for vector in vectors})
    charge, tensors, made = np.zeros(len(modulus), np.int64), [], {}
    for site, vector in zip(sites, vectors):
        after = reduced(charge + site.charges[abs(vector).argmax()], modulus)
        if (key := (site, charge.tobytes(), vector.tobytes())) not in made:
            left, right = (charged_leg([each], [1], modulus) for each in (charge, after))
            values = vector.astype(dtype)[None, :, None]
            made[key] = hs.BlockTensor.from_dense(values, [left, site.leg, right.dual()])
        tensors.append(made[key])
        charge = after
    return State(sites, tensors, np.ones((len(sites) + 1, 1)).tolist())


def neel(model: Model) -> State:
    """Up, down, up and so on; for spinless fermions and bosons one particle, none, one."""
    states = []
    for i, site in enumerate(check_model(model).sites):
        pair = next((x for x in _ALTERNATING if set(x).issubset(site.states)), None)
        if pair is None:
            raise InputError(f"site {i} has no states 'up' and 'down'; use product_state")
        states.append(pair[i % 2])
    return product_state(model, states)


def _amplitudes(site: Site, state: Any) -> Array:
    if isinstance(state, str):
        if state not in site.states:
            known = ", ".join(site.states)
            raise InputError(f"there is no state {state!r:.80}; the site has {known:.200}")
        state = site.states.index(state)
    if isinstance(state, numbers.Number):
        return np.eye(1, site.dimension, whole(state, "a state's index", 0, site.dimension - 1))[0]
    vector = finite_array(state, "the vector")
    if vector.shape != (site.dimension,):
        raise InputError(f"{site.dimension} amplitudes are needed, not shape {vector.shape}")
    if not vector.any():
        raise InputError("the vector is zero")
    vector = vector / abs(vector).max()
    vector[abs(vector) < 1e-15] = 0  # as in cos(pi / 2)
    if len(charges := np.unique(site.charges[vector != 0], axis=0)) > 1:
        shown = " and ".join(map(show_charge, charges))
        raise InputError(
            f"the vector is a superposition of the charges {shown}; use sites that conserve less"
        )
    if np.ptp(signs(site)[vector != 0]):
        raise InputError("the vector is a superposition of even and odd numbers of fermions")
    return vector / np.linalg.norm(vector)
