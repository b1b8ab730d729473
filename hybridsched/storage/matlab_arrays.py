"""What MATLAB's classes and shapes mean in NumPy, in any version of its files."""

import re
import reprlib
from collections.abc import Collection

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import MAX_AXES, Shape

_KEY = re.compile(r"/?([^()]*)(?:\(\s*((?::\s*,\s*)*:)?\s*\))?")
_DTYPES = {"double": "float64", "single": "float32", "logical": "bool"}
_DTYPES |= {f"{u}int{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_NOT_NUMERIC = {
    "cell": "is a cell array; save each of its arrays as a variable",
    "struct": "is a struct; save its fields as variables, with save(file, '-struct', name)",
    "sparse": "is sparse; save full(...) of it",
    "char": "is text (a char array), not numbers",
}


def class_dtype(name: str, matlab_class: str, is_complex: bool) -> DType:
    if matlab_class not in _DTYPES:
        other = f"is of class {matlab_class!r:.80}, not a numeric array"
        raise InputError(f"{name!r:.80} {_NOT_NUMERIC.get(matlab_class, other)}")
    dtype = np.dtype(_DTYPES[matlab_class])
    return np.result_type(dtype, np.complex64) if is_complex else dtype


def split_key(key: str) -> tuple[str, int | None]:
    """The variable's name, and the number of axes if colons follow it, as in v(:)."""
    if not (match := _KEY.fullmatch(key)):
        raise InputError("a variable is named like A, or with a colon for each axis like A(:,:,:)")
    return match[1].strip(), key.count(":") if key.endswith(")") else None


def with_axes(reference: str, axes: int) -> str:
    """The reference to the same variable with so many axes, unless it states them already."""
    reference = reference.strip()
    if reference.endswith(")"):
        return reference
    colon = ":" if reference.lower().rstrip("/\\").endswith(".mat") else ""
    return f"{reference}{colon}({','.join(':' * axes)})"


def chosen_name(name: str, names: Collection[str]) -> str:
    """Without a name, a file of one variable gives that."""
    if name in names:
        return name
    if not name and len(names) == 1:
        return next(iter(names))
    held = reprlib.repr(list(names))
    if not name:
        raise InputError(
            f"holds {len(names)} variables, {held}; name one after a colon, as in data.mat:A"
        )
    if (outer := re.split(r"[./{]", name)[0]) in names:
        raise InputError(
            f"parts of a struct or a cell, here of {outer!r:.80}, are not read; "
            "save the array as a variable"
        )
    raise InputError(f"has no variable {name!r:.80}; it holds {held}")


def fitted(shape: Shape, axes: int | None) -> Shape:
    """MATLAB pads scalars and vectors to two axes, and drops the further ones that end in 1."""
    if max(len(shape), axes or 0) > MAX_AXES:
        raise InputError(f"has {max(len(shape), axes or 0):,} axes; NumPy allows {MAX_AXES}")
    if axes is None:
        return shape
    if axes == 1 and len(shape) == 2 and shape[0] == 1:
        return shape[1:]
    if any(extent != 1 for extent in shape[axes:]):
        raise InputError(f"has shape {shape}, which cannot be taken as {axes} axes")
    return (*shape[:axes], *(1,) * (axes - len(shape)))
