"""A member's resident part of a Dirac operator, which is a diagonal A plus hops H."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.apps.lattice import asqtad, clover, formulas
from hybridsched.apps.lattice.fermions import Fermion, Staggered, Wilson
from hybridsched.apps.lattice.geometry import EVEN, ODD, Cut
from hybridsched.apps.lattice.halo import order_sites, plan_halo, room_for
from hybridsched.apps.lattice.kernels import (
    CLOVER_ON_ALL,
    CLOVER_ON_X,
    DOUBLE,
    PRECISIONS,
    SINGLE,
    Hops,
    Kernels,
    Sweep,
    tiled,
)
from hybridsched.apps.lattice.later import Number, known
from hybridsched.apps.lattice.links import Picker

_CHIRAL_ORDER = np.arange(12).reshape(2, 2, 3).swapaxes(1, 2).ravel()


@dataclass(frozen=True)
class Problem:
    fermion: Fermion
    cut: Cut
    antiperiodic: tuple[bool, ...]

    @property
    def depth(self) -> int:
        """Of the faces, and of the gauge field's margin that the links are built from."""
        return max(self.fermion.reaches)


class Part:
    """Fields hold one parity, or the even sites and then the odd ones."""

    def __init__(self, member: Any, kernels: Kernels, gauge: Any, problem: Problem) -> None:
        self.member, self.kernels, self.problem = member, kernels, problem
        self.xp, self.fermion = xp, fermion = member.xp, problem.fermion
        cut, rank = problem.cut, member.rank
        self.sites = order_sites(cut, rank, problem.depth)
        self.room, self.components = room_for(self.sites), math.prod(fermion.site_shape)
        self._halos = [plan_halo(cut, rank, fermion.reaches, self.sites, x) for x in (EVEN, ODD)]
        self._packings = [kernels.packing(each.packing) for each in self._halos]
        self.dtypes = dict(zip(PRECISIONS, (kernels.half(self.components), SINGLE, DOUBLE)))
        count, face = max(each.ghosts for each in self._halos), fermion.face_components
        self._ghost_sizes = {x: kernels.ghost_size(face, x) for x in self.dtypes.values()}
        self._ghosts = {x: xp.zeros(count * n, x) for x, n in self._ghost_sizes.items()}
        self._hops: dict[tuple[int, Any], Hops] = {}
        self._clovers: dict[tuple[int, bool, Any], Any] = {}
        gauge, picker = xp.asarray(gauge), Picker(xp, cut, rank, problem.depth, self.room)
        if isinstance(fermion, Wilson) and fermion.clover:
            self._store_clover(gauge, picker, fermion)
        self._store_hops(gauge, picker)

    def new(self, dtype: Any, parities: int = 1) -> Any:
        return self.xp.zeros(parities * self.room * self.components, dtype)

    def halves(self, field: Any) -> list[Any]:
        length = self.room * self.components
        return [field[start : start + length] for start in range(0, len(field), length)]

    def soon(self, text: str, **values: Any) -> list[Number]:
        """Evaluates a formula, and gives its products, summed over all members."""
        formula, member = formulas.parse(text), self.member
        fields = [values[name] for name in formula.fields]
        sums = self.kernels.evaluate(formula, fields, [values[x] for x in formula.coefficients])
        if sums and member.size > 1:
            return list(member.sum([known(each) for each in sums]))
        member.check()
        return sums

    def do(self, text: str, **values: Any) -> list[Any]:
        """Like `soon`, but it waits for the products, and norms are real."""
        sums = zip(formulas.parse(text).products, map(known, self.soon(text, **values)))
        return [x.real if u == v else x for (u, v), x in sums]

    def converted(self, field: Any, dtype: Any) -> Any:
        if field.dtype == dtype:
            return field
        self.soon("y = x", x=field, y=(out := self.xp.zeros(field.size, dtype)))
        return out

    def hop(
        self, out: Any, parity: int, source: Any, b: float, x: Any = None, a: float = 1.0
    ) -> None:
        """out = a x + b H source, on this parity."""
        self._sweep(parity, Sweep(out, source, b, x, a))

    def combine(
        self,
        out: Any,
        parity: int,
        source: Any,
        b: float,
        x: Any,
        dagger: bool,
        against: Any = None,
    ) -> list[Number]:
        """out = A x + b H source. It gives against.out and out.out where that saves a pass."""
        sweep = Sweep(out, source, b, x, self.fermion.diagonal, against=against)
        if self._clovers:
            blocks = self._clovers[parity, False, out.dtype]
            sweep = sweep._replace(a=1.0, mode=CLOVER_ON_X, clover=blocks)
        return self._sweep(parity, sweep, dagger)

    def divide(self, out: Any, source: Any, b: float, x: Any = None, dagger: bool = False) -> None:
        """out = (x + b H source) / A, on the odd sites."""
        if self._clovers:
            blocks = self._clovers[ODD, True, out.dtype]
            sweep = Sweep(out, source, b, x, 1.0, mode=CLOVER_ON_ALL, clover=blocks)
        else:
            sweep = Sweep(out, source, b / self.fermion.diagonal, x, 1 / self.fermion.diagonal)
        self._sweep(ODD, sweep, dagger)

    def apply(self, out: Any, field: Any, dagger: bool = False) -> None:
        """The whole operator, on both parities."""
        outs, halves = self.halves(out), self.halves(field)
        for parity in (EVEN, ODD):
            self.combine(outs[parity], parity, halves[1 - parity], 1.0, halves[parity], dagger)

    def link_bytes(self) -> dict[str, int]:
        return {name: self._hops[EVEN, dtype].link_bytes for name, dtype in self.dtypes.items()}

    def scattered(self, box: np.ndarray) -> Any:
        """From the caller's order."""
        xp = self.xp
        values = xp.asarray(box).reshape(-1, self.components)
        rows = xp.zeros((2, self.room, self.components), DOUBLE)
        for parity, sites in enumerate(self.sites):
            rows[parity, : len(sites.places)] = values.take(xp.asarray(sites.places), 0)
        if isinstance(self.fermion, Wilson):
            rows = rows.take(xp.asarray(_CHIRAL_ORDER), 2)
        return tiled(rows.reshape(2 * self.room, -1), self.kernels.tile, DOUBLE)

    def gathered(self, field: Any) -> np.ndarray:
        """In the caller's order, on the host."""
        xp, box = self.xp, self.problem.cut.box
        values = xp.empty((math.prod(box), self.components), field.dtype)
        for sites, rows in zip(self.sites, self._by_site(field)):
            values[xp.asarray(sites.places)] = rows[: len(sites.places)]
        if isinstance(self.fermion, Wilson):
            values = values.take(xp.asarray(np.argsort(_CHIRAL_ORDER)), 1)
        return on_host(values).reshape(*box, *self.fermion.site_shape)

    def squares_by_time(self, field: Any) -> np.ndarray:
        """This member's share of the sum of |field|² on each time slice."""
        tiles = field.reshape(-1, self.components, self.kernels.tile)
        squares = on_host((tiles.real**2 + tiles.imag**2).sum(1)).reshape(2, -1)
        total = np.zeros(self.problem.cut.shape[3])
        for sites, each in zip(self.sites, squares):
            total += np.bincount(sites.coordinates[3], each[: len(sites.places)], len(total))
        return total

    def scale_by_time(self, field: Any, factors: np.ndarray) -> None:
        by_site, tile = np.zeros((2, self.room)), self.kernels.tile
        for sites, each in zip(self.sites, by_site):
            each[: len(sites.places)] = factors[sites.coordinates[3]]
        tiles = field.reshape(-1, self.components, tile)
        tiles *= self.xp.asarray(by_site.reshape(-1, 1, tile))

    def _by_site(self, field: Any) -> Any:
        """By parity, site and component."""
        tiles = field.reshape(-1, self.components, self.kernels.tile)
        return tiles.swapaxes(1, 2).reshape(2, self.room, self.components)

    def _sweep(self, parity: int, sweep: Sweep, dagger: bool = False) -> list[Number]:
        """The sites that need other members' faces come last, once those have arrived."""
        halo, dtype = self._halos[parity], sweep.out.dtype
        hops, ghosts, b = self._hops[parity, dtype], self._ghosts[dtype], sweep.b
        b *= -1 if dagger and isinstance(self.fermion, Staggered) else 1
        sweep = sweep._replace(b=b * self.fermion.hop_weight, sign=-1.0 if dagger else 1.0)
        if len(halo.packing):
            hops.pack(sweep, self._packings[parity], ghosts)
        staying = ghosts if halo.stays else None
        if not (halo.leaving or halo.arriving):
            return hops.sweep(sweep, staying, 0, self.room)
        n, interior = self._ghost_sizes[dtype], self.sites[parity].interior
        sweep = sweep._replace(against=None)
        send, receive = (
            {peer: ghosts[n * run.start : n * run.stop] for peer, run in each.items()}
            for each in (halo.leaving, halo.arriving)
        )
        with self.member.exchange(send, receive):
            if interior:
                hops.sweep(sweep, staying, 0, interior)
        if interior < self.room:
            hops.sweep(sweep, ghosts, interior, self.room)
        return []

    def _store_hops(self, gauge: Any, picker: Picker) -> None:
        fermion, signs, dtypes = self.fermion, self.problem.antiperiodic, [*self._ghosts]
        fields: Sequence[Any] = [gauge]
        if isinstance(fermion, Staggered):
            builders = asqtad.fat_links, asqtad.long_links
            fields = [build(self.xp, gauge, fermion.u0, self.member.threads) for build in builders]
        for parity, (sites, halo) in enumerate(zip(self.sites, self._halos)):
            pairs = zip(fields, fermion.reaches)
            links = [picker.hops(field, sites, reach, fermion, signs) for field, reach in pairs]
            for dtype, hops in zip(dtypes, self.kernels.hops(halo.table, links, dtypes)):
                self._hops[parity, dtype] = hops
            del links

    def _store_clover(self, gauge: Any, picker: Picker, fermion: Wilson) -> None:
        leaves = clover.field_strength(self.xp, gauge, self.member.threads)
        for parity, is_inverse in ((EVEN, False), (ODD, False), (ODD, True)):
            own = picker.at(leaves, self.sites[parity])
            blocks = clover.packed_blocks(self.xp, own, fermion, is_inverse)
            blocks = tiled(blocks, self.kernels.tile, DOUBLE)
            for dtype in self._ghosts:
                self._clovers[parity, is_inverse, dtype] = self.converted(blocks, dtype)


def on_host(array: Any) -> np.ndarray:
    return array if type(array) is np.ndarray else array.get()
