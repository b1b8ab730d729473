"""Gives each intermediate a place in one block of memory, reusing what has been freed."""

from bisect import insort

# cuBLAS picks its fastest kernels for aligned matrices; tiny ones are not worth the padding.
_ALIGNMENT, _SMALL_ALIGNMENT, _SMALL_BYTES = 256, 16, 4096


def padded(nbytes: int) -> int:
    unit = _ALIGNMENT if nbytes >= _SMALL_BYTES else _SMALL_ALIGNMENT
    return -(-nbytes // unit) * unit


def aligned(offset: int, nbytes: int) -> int:
    unit = _ALIGNMENT if nbytes >= _SMALL_BYTES else _SMALL_ALIGNMENT
    return -(-offset // unit) * unit


class Arena:
    """Best fit among the holes; the block grows when none is large enough."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._holes: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        nbytes = padded(nbytes)
        fitting = [hole for hole in self._holes if aligned(hole[0], nbytes) + nbytes <= hole[1]]
        if fitting:
            start, end = min(fitting, key=lambda hole: hole[1] - hole[0])
            self._holes.remove((start, end))
        elif self._holes and self._holes[-1][1] == self.nbytes:
            start, end = self._holes.pop()
        else:
            start = end = self.nbytes
        offset = aligned(start, nbytes)
        for hole in ((start, offset), (offset + nbytes, end)):
            if hole[0] < hole[1]:
                insort(self._holes, hole)
        self.nbytes = max(self.nbytes, offset + nbytes)
        return offset

    def give(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + padded(nbytes)
        for hole in [hole for hole in self._holes if hole[1] == start or hole[0] == end]:
            self._holes.remove(hole)
            start, end = min(start, hole[0]), max(end, hole[1])
        insort(self._holes, (start, end))
