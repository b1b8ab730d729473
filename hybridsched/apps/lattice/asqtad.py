"""The fat and long links of the asqtad action."""

import itertools
from typing import Any

from hybridsched.apps.lattice.paths import Step, add_path, walk, zeros

# Of one path, by its number of links. On the free field the fat link's add up to 9/8.
_ONE, _STAPLE, _FIVE, _SEVEN, _LEPAGE, _NAIK = 5 / 8, 1 / 16, 1 / 64, 1 / 384, -1 / 16, -1 / 24


def fat_links(xp: Any, gauge: Any, u0: float, threads: int) -> Any:
    fat, staple, five = gauge * _ONE, zeros(xp, gauge), zeros(xp, gauge)

    def add_staple(out: Any, index: int, weight: float, middle: Step, *move: int) -> None:
        axis, sign = move
        there, back = walk(gauge, (axis, sign), (axis, -sign))
        add_path(out, index, weight, [there, middle, back], threads)

    for mu, nu in itertools.permutations(range(4), 2):
        link, around = Step(mu, 1, gauge, mu), Step(mu, 1, staple, 0)
        staple.fill(0)
        for sign in (1, -1):  # Lepage's path goes twice the same way, so `five` holds one staple
            five.fill(0)
            add_staple(five, 0, 1.0, link, nu, sign)
            add_staple(fat, mu, _LEPAGE / u0**4, Step(mu, 1, five, 0), nu, sign)
            add_path(staple, 0, 1.0, [Step(mu, 1, five, 0)], threads)
        add_path(fat, mu, _STAPLE / u0**2, [around], threads)
        for rho, sigma in itertools.permutations({0, 1, 2, 3} - {mu, nu}):
            five.fill(0)
            for sign in (1, -1):
                add_staple(five, 0, 1.0, around, rho, sign)
            add_path(fat, mu, _FIVE / u0**4, [Step(mu, 1, five, 0)], threads)
            for sign in (1, -1):
                add_staple(fat, mu, _SEVEN / u0**6, Step(mu, 1, five, 0), sigma, sign)
    return fat


def long_links(xp: Any, gauge: Any, u0: float, threads: int) -> Any:
    long = zeros(xp, gauge, 4)
    for mu in range(4):
        add_path(long, mu, _NAIK / u0**2, walk(gauge, (mu, 1)) * 3, threads)
    return long
