"""How a task divides its workspace, and the largest tiles and panels that fit a budget."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.triples.blocks import Sizes

# The elements in one product of a tile. A GPU's takes two milliseconds, so that its last wave of
# thread blocks matters little. A core's repays the packing that BLAS does at every call.
TILE_ELEMENTS = {"cpu": 10**6, "gpu": 19 * 10**7}
MOST_PARTIAL_SUMS = 2048
_LEAST_TILE_MULTIPLY_ADDS = 4 * 10**6  # smaller tiles spend their time in Python
_TILES_FOR_EACH_THREAD = 8
_ALIGNMENTS = {"cpu": 8, "gpu": 32}  # in elements


class Layout(NamedTuple):
    """A panel's operands are packed together, and then its tiles are multiplied and reduced."""

    kind: str
    sizes: Sizes
    panel: int
    tile: int
    """The longest edges, in virtual orbitals."""
    lanes: int
    """The tiles in progress at once: one for each thread, or on a GPU one beside the next."""
    is_staged: bool
    """Whether a panel's operands must be loaded before they can be packed."""

    @property
    def depth(self) -> int:
        """The products' inner extent. Zeros pad it for cuBLAS, which needs aligned rows."""
        depth = self.sizes.occupied + self.sizes.virtual
        return depth + -depth % 4 * (self.kind == "gpu")

    @property
    def alignment(self) -> int:
        return _ALIGNMENTS[self.kind]

    @property
    def lane_elements(self) -> int:
        """A tile's products; on the cores also three sums of them, for one a, b and c."""
        cubes = min(6 * self.tile**3, self.sizes.virtual**3) + 3 * (self.kind == "cpu")
        return cubes * self.sizes.occupied**3 + 8 * self.alignment

    @property
    def staged_elements(self) -> int:
        (o, v, _), (singles, pairs) = self.sizes, self._panel_orbitals()
        return self.is_staged * ((pairs + singles * o) * o * (v + o) + 18 * self.alignment)

    @property
    def packed_elements(self) -> int:
        (o, _, ranks), (singles, pairs) = self.sizes, self._panel_orbitals()
        blocks = -(-self.panel // self.tile)
        slack = (12 * blocks**2 + 3 * blocks) * self.alignment
        return (pairs + singles * o) * o * self.depth + pairs * ranks * o * o + slack

    @property
    def nbytes(self) -> int:
        """A GPU also has partial sums, and a table of at most five words for each i >= j >= k."""
        elements = self.sizes.orbital_elements + self.staged_elements + self.packed_elements
        elements += self.lanes * self.lane_elements + (6 + self.lanes) * self.alignment
        if self.kind == "gpu":
            elements += MOST_PARTIAL_SUMS + 3 * math.comb(self.sizes.occupied + 2, 3) + 1
        return 8 * elements

    def _panel_orbitals(self) -> tuple[int, int]:
        """At most so many orbitals, and ordered pairs of them."""
        v = self.sizes.virtual
        return min(3 * self.panel, v), min(6 * self.panel**2, v * v)


@functools.lru_cache(maxsize=256)
def choose_layout(
    kind: str, sizes: Sizes, edge: int, threads: int, is_staged: bool, room_bytes: int
) -> Layout:
    """The best that fits, or else the smallest. Given its own size as the room, it comes again."""
    for lanes, tile in _candidates(kind, sizes, edge, threads):
        least = min(edge, tile * (_cube_root(2 * lanes) if kind == "cpu" and lanes > 1 else 1))
        layout = Layout(kind, sizes, least, tile, lanes, is_staged)
        if layout.nbytes <= room_bytes:
            # Whole tiles, unless one panel takes everything.
            panels = (edge, *range(edge // tile * tile, least - 1, -tile), least)
            wider = (layout._replace(panel=panel) for panel in panels)
            return next(each for each in wider if each.nbytes <= room_bytes)
    return layout


def _candidates(kind: str, sizes: Sizes, edge: int, threads: int) -> Iterator[tuple[int, int]]:
    """Lanes and tile edges, the quickest first."""
    o, v, _ = sizes
    tile = max(round(TILE_ELEMENTS[kind] ** (1 / 3) / o), 1)
    if threads > 1:
        smallest = _cube_root(_LEAST_TILE_MULTIPLY_ADDS / (6 * o**3 * (o + v)))
        tile = min(tile, max(edge // _cube_root(_TILES_FOR_EACH_THREAD * threads), smallest))
    tile = -(-edge // -(-edge // tile))  # as `split` will even it out
    if kind == "gpu":
        yield 2, tile
    yield from ((threads, each) for each in range(tile, 0, -1))
    yield from ((lanes, 1) for lanes in range(threads - 1, 0, -1))


def _cube_root(number: float) -> int:
    return max(math.ceil(number ** (1 / 3) - 1e-9), 1)


class Arena:
    """Hands out a range of a workspace, which is a flat NumPy or CuPy array of float64."""

    def __init__(self, memory: Any, alignment: int, start: int = 0, stop: int | None = None):
        self.memory, self._alignment = memory, alignment
        self._start = self._next = start
        self._stop = memory.size if stop is None else stop

    def reserve(self, elements: int) -> int:
        """The offset in the whole workspace."""
        offset = self._next + -self._next % self._alignment
        self._next = offset + elements
        assert self._next <= self._stop or not elements
        return offset

    def take(self, *shape: int) -> Any:
        return self.at(self.reserve(math.prod(shape)), *shape)

    def at(self, offset: int, *shape: int) -> Any:
        return self.memory[offset : offset + math.prod(shape)].reshape(shape)

    def part(self, elements: int) -> "Arena":
        offset = self.reserve(elements)
        return Arena(self.memory, self._alignment, offset, offset + elements)

    def clear(self) -> None:
        self._next = self._start


def arena_of(workspace: Any, layout: Layout) -> Arena:
    return Arena(workspace.view(np.float64), layout.alignment)
