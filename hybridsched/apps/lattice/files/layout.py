"""The links as both formats store them: x runs fastest and t slowest, with four links a site."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from hybridsched.apps.lattice.checks import AXES, written
from hybridsched.apps.lattice.gauge import check_room, third_row
from hybridsched.errors import InputError

_LEAST_SITES = 4096  # at a time, so that a long, thin lattice is not all overhead
_REVERSED = (3, 2, 1, 0, 4, 5, 6)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: np.dtype  # complex, with the file's byte order
    rows: int

    @property
    def bits(self) -> int:
        """Of a real number."""
        return self.dtype.itemsize * 4

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * 4 * self.rows * 3 * self.dtype.itemsize

    def check_bytes(self, found: int) -> None:
        if found != self.nbytes:
            cause = "cut short" if found < self.nbytes else "too long"
            raise InputError(
                f"the links are {cause}, or the header is wrong: {written(self.shape)} "
                f"sites with {self.rows} rows in {self.bits} bits take {self.nbytes:,} bytes, "
                f"but there are {found:,}"
            )


def spans(shape: tuple[int, ...], axis: int) -> Iterator[slice]:
    """Slabs across an axis, which bound the size of temporary arrays."""
    step = math.ceil(_LEAST_SITES * shape[axis] / math.prod(shape[:4]))
    return (slice(x, min(x + step, shape[axis])) for x in range(0, shape[axis], step))


def packed(gauge: np.ndarray, layout: Layout) -> Iterator[np.ndarray]:
    """Time slices as they lie in the file."""
    for span in spans(layout.shape, 3):
        links = gauge[:, :, :, span, :, : layout.rows]
        yield np.ascontiguousarray(links.transpose(_REVERSED), layout.dtype)


def read_links(
    stream: IO[bytes], layout: Layout, add: Callable[[np.ndarray], None] | None
) -> np.ndarray:
    """`add` is shown the time slices as they lie in the file."""
    check_room(layout.shape)
    gauge = np.empty((*layout.shape, 4, 3, 3), np.complex128)
    for span in spans(layout.shape, 3):
        part = gauge[:, :, :, span].transpose(_REVERSED)
        shape = (*part.shape[:5], layout.rows, 3)
        data = stream.read(math.prod(shape) * layout.dtype.itemsize)
        stored = np.frombuffer(data, layout.dtype).reshape(shape)
        if add:
            add(stored)
        with np.errstate(all="ignore"):  # damaged numbers are reported below
            part[...] = links = completed(stored)
        if not np.isfinite(links.view(np.float64)).all():
            t, z, y, x, mu = np.argwhere(~np.isfinite(links))[0, :5]
            raise InputError(f"{link_name(x, y, z, span.start + t, mu)} is not finite")
    return gauge


def link_name(x: int, y: int, z: int, t: int, mu: int) -> str:
    return f"the link at ({x}, {y}, {z}, {t}) along {AXES[mu]}"


def completed(stored: np.ndarray) -> np.ndarray:
    links = np.empty((*stored.shape[:-2], 3, 3), np.complex128)
    links[..., : stored.shape[-2], :] = stored
    if stored.shape[-2] == 2:
        links[..., 2, :] = third_row(links[..., 0, :], links[..., 1, :])
    return links
