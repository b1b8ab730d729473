"""Regions of an array with every range spelt out, so that they can be compared and looked up."""

from hybridsched.model.network import Shape
from hybridsched.model.routine import Region

Bounds = tuple[tuple[int, int], ...]


def bounds_of(region: Region | None, shape: Shape) -> Bounds:
    if region is None:
        return tuple([(0, extent) for extent in shape])
    return tuple([part.indices(extent)[:2] for part, extent in zip(region, shape)])


def region_from(bounds: Bounds) -> Region:
    return tuple([slice(start, stop) for start, stop in bounds])


def extents(bounds: Bounds) -> Shape:
    return tuple([stop - start for start, stop in bounds])


def overlap(one: Bounds, other: Bounds) -> Bounds | None:
    common = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other)])
    return common if all(start < stop for start, stop in common) else None


def within(inner: Bounds, outer: Bounds) -> Region:
    """`inner` as a region of the array that holds `outer`."""
    return tuple([slice(a - origin, b - origin) for (a, b), (origin, _) in zip(inner, outer)])
