"""Checks the amplitudes and integrals, without reading the large ones."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import hybridsched as hs

_AXES = {
    **{"t1": "ov", "t2": "oovv", "ovvv": "ovvv", "ovoo": "ovoo", "ovov": "ovov"},
    **{"mo_energy": "n", "fock_ov": "ov"},
}
_SMALL = ("t1", "mo_energy", "fock_ov")


def open_shell(evidence: str) -> hs.InputError:
    return hs.InputError(
        f"open-shell input is not supported: {evidence}. "
        "(T) needs closed-shell CCSD on a restricted reference (RHF), in spatial orbitals"
    )


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The small ones become arrays of float64. The others stay where they are."""
    arrays = {name: _array(name, value) for name, value in given.items()}
    _check_shapes({name: tuple(array.shape) for name, array in arrays.items()})
    for name in arrays.keys() & _SMALL:
        array = arrays[name]
        array = array.get() if type(array).__module__.startswith("cupy") else array
        arrays[name] = np.asarray(array, np.float64)
        if not np.isfinite(arrays[name]).all():
            raise hs.InputError(f"{name} has values that are not finite")
    return arrays


def _array(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list) and _is_by_spin(name, value):
        raise open_shell(f"{name} is a {type(value).__name__} of {len(value)} spin blocks (UCCSD)")
    if value is None:
        raise hs.InputError(f"{name} is None, but must be an array")
    try:
        if isinstance(value, str | os.PathLike):
            value = hs.lazy(value)
        elif not (hasattr(value, "shape") and isinstance(getattr(value, "dtype", 0), np.dtype)):
            value = np.asarray(value)
    except hs.InputError as error:
        raise hs.InputError(f"{name}: {error}") from None
    except (TypeError, ValueError) as error:
        raise hs.InputError(f"{name} is not an array: {error}") from None
    if value.dtype.kind == "c":
        raise hs.InputError(f"{name} is complex, but only real orbitals are supported")
    if value.dtype.kind not in "iuf":
        raise hs.InputError(f"{name} has dtype {value.dtype}, but must hold real numbers")
    return value


def _is_by_spin(name: str, blocks: Any) -> bool:
    """Each block has all the axes that the whole should have."""
    try:
        return 2 <= len(blocks) <= 4 and all(np.ndim(x) == len(_AXES[name]) for x in blocks)
    except ValueError:
        return False


def _check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if len(shape) == len(_AXES[name]) + 1 and 2 <= shape[0] <= 4:
            raise open_shell(f"{name} has shape {shape}, with a first axis for spin (UCCSD)")
    if len(shapes["t1"]) != 2:
        raise hs.InputError(f"t1 must be (occupied, virtual), but has shape {shapes['t1']}")
    o, v = shapes["t1"]
    for name, shape in shapes.items():
        expected = tuple({"o": o, "v": v, "n": o + v}[axis] for axis in _AXES[name])
        if shape == expected:
            continue
        hint = ""
        if name == "ovvv" and shape == (o, v, v * (v + 1) // 2):
            hint = "; its last two axes are packed, which PySCF's eris.get_ovvv() undoes"
        elif name == "mo_energy" and len(shape) == 1 and shape[0] > o + v:
            hint = "; leave out the frozen orbitals"
        raise hs.InputError(
            f"{name} has shape {shape}, but t1's {o} occupied and {v} virtual orbitals "
            f"call for {expected}{hint}"
        )
