"""The GPU's reducing kernel for a number of occupied orbitals: its source and its table."""

import functools
import itertools
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

_MOST_THREADS = 1024
_BUSY_THREADS = 640  # on one multiprocessor: more have too few registers for their loads


class Cubes(NamedTuple):
    """W for one a, b and c is cut into cubes, of which a thread block holds one or six."""

    occupied: int
    ranks: int
    edge: int

    @property
    def held(self) -> int:
        return 1 if self.edge == self.occupied else 6

    @property
    def groups(self) -> int:
        """Of threads, which share a cube's planes. Each has a thread for each element of one."""
        steps = -(-self.edge // min(_MOST_THREADS // self.edge**2, max(self.edge // 4, 1)))
        return -(-self.edge // steps)

    @property
    def threads(self) -> int:
        return -(-self.groups * self.edge**2 // 32) * 32

    @property
    def resident(self) -> int:
        """The thread blocks that share a multiprocessor, as far as its registers go."""
        return min(max(_BUSY_THREADS // self.threads, 1), 16)

    @property
    def shared_bytes(self) -> int:
        return 8 * max(self.held * self.edge * (self.edge * (self.edge | 1) | 1), 32)

    @property
    def triples(self) -> int:
        blocks = -(-self.occupied // self.edge)
        return blocks * (blocks + 1) * (blocks + 2) // 6

    def source(self) -> str:
        macros = {
            **{"OCCUPIED": self.occupied, "RANKS": self.ranks, "EDGE": self.edge},
            **{"CUBES": self.held, "GROUPS": self.groups, "THREADS": self.threads},
            "RESIDENT": self.resident,
        }
        text = files(__package__).joinpath("reduce.cu").read_text(encoding="utf-8")
        return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + text


def choose_cubes(occupied: int, ranks: int, shared_bytes: int) -> Cubes:
    """The largest that fit, since their rows are what is read in one piece."""
    edges = (-(-occupied // blocks) for blocks in range(1, occupied + 1))
    options = (Cubes(occupied, ranks, edge) for edge in edges if edge**2 <= _MOST_THREADS)
    return next(each for each in options if each.shared_bytes <= shared_bytes)


@functools.lru_cache(maxsize=8)
def orbit_table(cubes: Cubes) -> Any:
    """As `reduce.cu` describes it. R vanishes for i = j = k, which is left out."""
    o, edge = cubes.occupied, cubes.edge
    heads, orbits, listed = [], [], 0
    for corner in itertools.combinations_with_replacement(range(0, o, edge)[::-1], 3):
        local = np.indices([min(edge, o - start) for start in corner]).reshape(3, -1)
        i, j, k = local + np.array(corner)[:, None]
        x, y, z = local[:, (i >= j) & (j >= k) & (i > k)]
        heads.append([*corner, listed])
        orbits.append(x << 20 | y << 10 | z)
        listed += len(x)
    return np.concatenate([*heads, [0, 0, 0, listed], *orbits]).astype(np.int32)
