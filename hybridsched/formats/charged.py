"""A block tensor as a dense array with the charges of its elements: network format 1."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.formats.entries import Entries
from hybridsched.model.blocks import packing
from hybridsched.model.blocks.charges import (
    Ints,
    charge_rows,
    integers,
    parse_modulus,
    parse_total,
)
from hybridsched.model.blocks.legs import Leg
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.storage.files import reading

_KIND_BYTES = 256  # numpy.unique makes a field of each, even where there are no rows


def charged_entries(tensor: BlockTensor, number: int) -> Iterator[tuple[str, Any]]:
    """A tensor without charges is its dense array alone."""
    try:
        yield f"t{number}", tensor.to_dense()
    except MemoryLimitError as error:
        raise MemoryLimitError(f"operand {number}: {error}; save it with compact=True") from None
    if not (modulus := tensor.legs[0].modulus):
        return
    for axis, leg in enumerate(tensor.legs):
        yield f"charges_{number}_{axis}", leg.element_charges()
    yield f"directions_{number}", [leg.direction for leg in tensor.legs]
    yield f"total_{number}", tensor.total
    if any(modulus):
        yield f"modulus_{number}", modulus


def read_charged(
    entries: Entries, number: int, array: np.ndarray, present: Collection[str]
) -> BlockTensor | np.ndarray:
    """`present` are this tensor's keys. What blocks cannot hold is checked and stays dense."""
    name, modulus_key = f"t{number}", f"modulus_{number}"
    charge_keys = [f"charges_{number}_{axis}" for axis in range(array.ndim)]
    needed = [*charge_keys, f"directions_{number}", f"total_{number}"]
    for key in sorted(set(present).difference(needed, [modulus_key])):
        raise InputError(f"{key}: {name} has {array.ndim} axes, which are numbered from 0")
    if not array.ndim:
        return array
    for key in (key for key in needed if key not in present):
        raise InputError(f"{key} is missing; with {min(present)}, {name} needs {', '.join(needed)}")
    charges = _read_charges(entries, charge_keys, array.shape)
    kinds = charges[0].shape[1]
    entries.allowance.spend(_KIND_BYTES * kinds, f"the kinds of charge of {name}")
    directions = _read_directions(entries, f"directions_{number}", array.ndim)
    written = np.squeeze(entries.array(modulus_key)) if modulus_key in present else None
    with reading(modulus_key):
        modulus = parse_modulus(written, kinds)
    written = np.squeeze(entries.array(f"total_{number}"))
    with reading(f"total_{number}"):
        total = parse_total(written, modulus)
    with reading(name):
        legs = [Leg.from_charges(*each, modulus) for each in zip(charges, directions)]
        blocks = min(math.prod(len(leg.sizes) for leg in legs), int(np.count_nonzero(array)))
        widening = 0 if array.dtype in BLAS_DTYPES else 8 * array.size - array.nbytes
        entries.allowance.spend(24 * (array.ndim + kinds) * blocks + widening, "its blocks")
        if _fits_blocks(array):
            return BlockTensor.from_dense(array, legs, total=total)
        packing.occupied(array, legs, total, 0.0)
        return array


def _read_charges(entries: Entries, keys: list[str], shape: tuple[int, ...]) -> list[Ints]:
    charges = {}
    for key, extent in zip(keys, shape):
        written = np.atleast_1d(entries.table(key))
        with reading(key):
            charges[key] = charge_rows(written, "charges")
            if len(written) != extent:
                raise InputError(
                    f"has shape {written.shape}, but its axis has {extent} elements "
                    "and needs a row for each"
                )
    # An empty list does not show how many kinds of charge there are.
    first = next((key for key in keys if len(charges[key])), keys[0])
    kinds = charges[first].shape[1]
    for key, rows in charges.items():
        if len(rows) and rows.shape[1] != kinds:
            raise InputError(f"{key}: has {rows.shape[1]} kinds of charge but {first} has {kinds}")
    return [rows.reshape(len(rows), kinds) for rows in charges.values()]


def _read_directions(entries: Entries, key: str, ndim: int) -> list[int]:
    written = entries.array(key).ravel()
    with reading(key):
        if len(written) != ndim:
            raise InputError(f"has {len(written)} directions but the tensor has {ndim} axes")
        # True means -1 in libraries that mark dual legs, so it is not taken for +1.
        if written.dtype.kind not in "iuf" or not np.isin(written, (1, -1)).all():
            raise InputError(f"each direction is +1 or -1, unlike {written.tolist()!r:.80}")
        return integers(written, "directions").tolist()


def _fits_blocks(array: np.ndarray) -> bool:
    """Whether double precision holds every element exactly."""
    if array.dtype.kind in "iu":
        return max(int(array.max(initial=0)), -int(array.min(initial=0))) <= 2**53
    return bool(np.can_cast(array.dtype, np.complex128))
