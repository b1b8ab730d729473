"""A block tensor as its legs, its blocks' sectors and their values: eight arrays, none dense.

No array is optional, so the loss of one cannot go unnoticed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.arrays import as_tensor
from hybridsched.formats.entries import Entries
from hybridsched.model.blocks import packing
from hybridsched.model.blocks.charges import Ints, Modulus, integers, parse_modulus, parse_total
from hybridsched.model.blocks.legs import MAX_BLOCKS, Leg, fuse_legs, make_leg, starts_of
from hybridsched.model.blocks.structure import Structure, check_legs
from hybridsched.model.network import Shape
from hybridsched.model.units import MIB
from hybridsched.runtime.arrays import on_host
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.storage.files import reading

MAX_FUSION_DEPTH = 100
MAX_TABLE_BYTES = MIB

_TOO_DEEP = f"legs are fused more than {MAX_FUSION_DEPTH} levels deep"


@dataclass(frozen=True, eq=False)
class _StoredLeg:
    leg: Leg
    """Without its parts."""
    parts: Sequence["_StoredLeg"]
    row: int
    depth: int


def compact_entries(tensor: BlockTensor, prefix: str = "") -> Iterator[tuple[str, Any]]:
    legs = list(_parts_first(tensor.legs))
    orders = [np.empty(0, np.int64) if leg._order is None else leg._order for leg in legs]
    table = [
        (leg.direction, len(leg.sizes), len(order), len(leg._fusion.parts) if leg._fusion else 0)
        for leg, order in zip(legs, orders)
    ]
    arrays = {
        "modulus": np.array(tensor.legs[0].modulus, np.int64),
        "total": np.array(tensor.total, np.int64),
        "legs": np.array(table, np.int64),
        "sizes": np.concatenate([leg.sizes for leg in legs]),
        "charges": np.concatenate([leg.charges for leg in legs]),
        "positions": np.concatenate(orders),
        "sectors": tensor._structure.sectors,
        "values": on_host(tensor._data),
    }
    return ((prefix + key, array) for key, array in arrays.items())


def read_compact(entries: Entries, prefix: str = "") -> BlockTensor:
    """Each array's shape is checked before it is read, and legs are fused only after all checks."""
    written = entries.array(f"{prefix}modulus", max_bytes=MAX_TABLE_BYTES)
    with reading(f"{prefix}modulus"):
        modulus = parse_modulus(written, written.size)
    total = parse_total(_integers(entries, f"{prefix}total", (len(modulus),)), modulus)
    stored = _read_legs(entries, prefix, modulus)
    with reading(f"{prefix}legs"):
        legs = check_legs([each.leg for each in stored])
    written = entries.table(f"{prefix}sectors", max_bytes=8 * MAX_BLOCKS * len(legs) + MIB)
    entries.allowance.spend(_table_bytes(stored, written.size // len(legs)), f"{prefix}legs")
    with reading(f"{prefix}sectors"):
        structure = packing.checked_structure(legs, total, _sorted_sectors(written, len(legs)))
    values = entries.array(f"{prefix}values", (structure.size,))
    with reading(f"{prefix}values"):
        values = as_tensor(values)
        dtype = packing.block_dtype(values.dtype, "it")
        entries.allowance.spend(values.size * dtype.itemsize - values.nbytes, f"as {dtype}, it")
        values = values.astype(dtype, copy=False)
    with reading(f"{prefix}legs"):
        structure = Structure([_fused(each) for each in stored], total, structure.sectors)
    return BlockTensor._make(structure, values)


def _parts_first(legs: Sequence[Leg], depth: int = 0) -> Iterator[Leg]:
    if depth > MAX_FUSION_DEPTH:
        raise InputError(_TOO_DEEP)
    for leg in legs:
        if leg._fusion:
            yield from _parts_first(leg._fusion.parts, depth + 1)
        yield leg


def _integers(entries: Entries, key: str, shape: Shape) -> Ints:
    written = entries.table(key, shape)
    with reading(key):
        return integers(written, "its elements")


def _read_legs(entries: Entries, prefix: str, modulus: Modulus) -> list[_StoredLeg]:
    written = entries.array(f"{prefix}legs", max_bytes=MAX_TABLE_BYTES)
    with reading(f"{prefix}legs"):
        table = integers(written, "its elements")
        if table.ndim != 2 or table.shape[1] != 4 or (table[:, 1:] < 0).any():
            raise InputError("each row holds a direction and counts of sectors, positions, parts")
    sector_count, position_count = (sum(table[:, column].tolist()) for column in (1, 2))
    sizes = _integers(entries, f"{prefix}sizes", (sector_count,))
    charges = _integers(entries, f"{prefix}charges", (sector_count, len(modulus)))
    positions = _integers(entries, f"{prefix}positions", (position_count,))
    sector_starts, position_starts = starts_of(table[:, 1]), starts_of(table[:, 2])
    stack: list[_StoredLeg] = []
    for row, (direction, _, _, count) in enumerate(table.tolist()):
        own = slice(*sector_starts[row : row + 2])
        with reading(f"{prefix}legs: row {row}"):
            leg = Leg(charges[own], sizes[own], direction if modulus else 1, modulus)
            if len(order := positions[slice(*position_starts[row : row + 2])]):
                leg = _reordered(leg, order)
            if count > len(stack):
                raise InputError(f"has {count:,} parts but {len(stack)} legs come before it")
            parts = [stack.pop() for _ in range(count)][::-1]
            if parts and math.prod(part.leg.extent for part in parts) != leg.extent:
                raise InputError(f"its parts' extents do not multiply to its own, {leg.extent:,}")
            if (depth := max((part.depth + 1 for part in parts), default=0)) > MAX_FUSION_DEPTH:
                raise InputError(_TOO_DEEP)
        stack.append(_StoredLeg(leg, parts, row, depth))
    return stack


def _table_bytes(axes: Sequence[_StoredLeg], blocks: int) -> int:
    """Of the tables that the file only implies: for each block, element of a leg and fusion."""
    kinds, legs = len(axes[0].leg.modulus), list(axes)
    rows = blocks + sum(each.leg.extent for each in axes)
    for each in legs:
        legs += each.parts
        rows += math.prod(max(len(part.leg.sizes), 1) for part in each.parts)
        if not each.leg.extent:  # its parts may still be long
            rows += math.prod(max(part.leg.extent, 1) for part in each.parts)
    return 8 * (kinds + 3) * rows


def _reordered(leg: Leg, order: Ints) -> Leg:
    if len(order) != leg.extent or (np.sort(order) != np.arange(leg.extent)).any():
        raise InputError(f"its positions are no permutation of 0 to {leg.extent - 1:,}")
    return make_leg(leg.charges, leg.sizes, leg.direction, leg.modulus, order)


def _fused(stored: _StoredLeg) -> Leg:
    if not stored.parts:
        return stored.leg
    leg = fuse_legs([_fused(part) for part in stored.parts], stored.leg.direction or None)
    if stored.leg != make_leg(leg.charges, leg.sizes, leg.direction, leg.modulus):
        raise InputError(f"row {stored.row}: its sectors are not those that its parts fuse to")
    return leg


def _sorted_sectors(written: np.ndarray, ndim: int) -> Ints:
    if written.ndim != 2 or written.shape[1] != ndim:
        raise InputError(f"has shape {written.shape} but needs a column for each of {ndim} legs")
    sectors = integers(written, "its elements")
    steps = np.diff(sectors, axis=0)
    leading = steps[np.arange(len(steps)), (steps != 0).argmax(axis=1)]
    for row in np.flatnonzero(leading <= 0)[:1]:
        before, block = map(tuple, sectors[row : row + 2].tolist())
        cause = "occurs twice" if block == before else f"follows {before}, but blocks are sorted"
        raise InputError(f"block {block} {cause}")
    return sectors
