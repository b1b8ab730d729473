"""The (T) energy of amplitudes and integrals."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.triples import inputs, tasks
from hybridsched.apps.triples.blocks import OPERANDS, Sizes


def energy(
    t1: Any,
    t2: Any,
    ovvv: Any,
    ovoo: Any,
    ovov: Any,
    mo_energy: Any,
    *,
    fock_ov: Any = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    progress: Callable[[float], object] | None = None,
    report: Callable[[Any], object] | None = None,
) -> float:
    """The closed-shell (T) correction, in the unit of the integrals.

    Integrals are in chemists' notation, as in `ovvv[i,a,b,f]` = (ia|bf), and `mo_energy` lists the
    occupied orbitals first. `fock_ov` is the Fock matrix's block between occupied and virtual
    orbitals, which vanishes for Hartree-Fock. Any array may be a memory map or a path. The other
    keywords are those of `hybridsched.sum_tasks`.
    """
    given = {"t1": t1, "t2": t2, "ovvv": ovvv, "ovoo": ovoo, "ovov": ovov, "mo_energy": mo_energy}
    arrays = inputs.checked(given if fock_ov is None else {**given, "fock_ov": fock_ov})
    o, v = arrays["t1"].shape
    if not (o and v):
        return 0.0
    has_fock = fock_ov is not None and arrays["fock_ov"].any()
    factors = [arrays["t1"], arrays["fock_ov"]] if has_fock else [arrays["t1"]]
    vectors = np.stack(factors).transpose(2, 0, 1) / 2
    arrays["orbitals"] = np.concatenate([arrays["mo_energy"], vectors.ravel()])
    operands = [arrays[name] for name in OPERANDS]
    reads_files = not all(isinstance(each, np.ndarray) for each in operands)
    total = hs.sum_tasks(
        functools.partial(tasks.cut, Sizes(o, v, len(factors)), reads_files),
        operands,
        device=device,
        memory_limit=memory_limit,
        cluster=cluster,
        progress=progress,
        report=report,
    )
    if not math.isfinite(total):
        raise hs.InputError(f"the (T) energy is {total}: {_cause(arrays['mo_energy'], o)}")
    return float(total)


def _cause(mo_energy: Any, occupied: int) -> str:
    highest, lowest = mo_energy[:occupied].max(), mo_energy[occupied:].min()
    values = "t2, ovvv, ovoo or ovov has values that are not finite, or far too large"
    if highest < lowest:
        return values
    return (
        f"a denominator may be zero, since mo_energy has an occupied orbital at {highest:g} "
        f"and a virtual one at {lowest:g}; or {values}"
    )
