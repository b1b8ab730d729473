"""Writes the cores' kernels for hops. A vector lies within one site, so any lattice suits them.

A sweep's job has the addresses of out, source, x, clover, ghosts, table and links, the first site
and the mode, and then a, b and the sign. A packing's has ghosts, source, packing and the sign.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from hybridsched.apps.lattice.clover import LOWER
from hybridsched.apps.lattice.fermions import CORNERS
from hybridsched.apps.lattice.geometry import FACES
from hybridsched.apps.lattice.kernels import CLOVER_ON_ALL, CLOVER_ON_X
from hybridsched.toolkit import CpuKernel, Function, Lanes, Value, Variable

_OUT, _SOURCE, _X, _CLOVER, _GHOSTS, _TABLE, _LINKS, _START, _MODE, _A, _B, _SIGN = range(
    CpuKernel.FIRST_FIELD, CpuKernel.FIRST_FIELD + 12
)
_PACKED, _PACKING, _PACKING_SIGN = _OUT, _X, _CLOVER
_AHEAD_BYTES, _AHEAD_SITES, _LINE_BYTES = 4096, 16, 64
_FAR_AXES = 2  # along the others, neighbours are still in the cache


class _Writer:
    components: int
    face_components: int
    hops: int
    elements: int
    """Of a vector."""

    def __init__(self, itemsize: int) -> None:
        self.code, self.itemsize = Function(), itemsize
        self.lanes = Lanes(self.code, itemsize, 2, self.elements)

    def number(self, field: int) -> str:
        return self.lanes.repeat(self.code.load("double", "%job", 8 * field))

    def record(self, base: Value, index: Value, components: int) -> Value:
        return self.code.add(base, index, components * self.itemsize)

    def entry(self, address: Value, place: int) -> str:
        return self.code.value(f"sext i32 {self.code.load('i32', address, 4 * place)} to i64")

    def select(self, condition: str, yes: Value, no: Value) -> str:
        return self.code.value(f"select i1 {condition}, i64 {yes}, i64 {no}")

    def is_equal(self, value: Value, constant: int) -> str:
        return self.code.integer("icmp eq", value, constant)

    def neighbour(self, entry: str, source: Value, ghosts: Value) -> tuple[str, str]:
        """Its address, and whether it is a ghost."""
        is_ghost, ghost = self.code.less(entry, 0), self.code.integer("xor", entry, -1)
        theirs = self.record(ghosts, ghost, self.face_components)
        return self.select(is_ghost, theirs, self.record(source, entry, self.components)), is_ghost

    @contextlib.contextmanager
    def sites(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, its row of the table and its links."""
        code = self.code
        start, table, links = map(code.field, (_START, _TABLE, _LINKS))
        with code.shares() as (first, last), code.steps(first, last) as index:
            site = code.add(start, index)
            self.fetch_later_site(self.record(code.field(_OUT), site, self.components))
            yield (
                site,
                code.add(table, site, 4 * self.hops),
                self.record(links, site, 9 * self.hops),
            )

    def fetch_ahead(self, links: Value, neighbour: Value, hop: int) -> None:
        """The processor's own fetching ahead stops at every page, and follows few streams."""
        start, stop = (9 * self.itemsize * each for each in (hop, hop + 1))
        for offset in range(start + -start % _LINE_BYTES, stop, _LINE_BYTES):
            self.code.prefetch(links, _AHEAD_BYTES + offset)
        if FACES[hop % len(FACES)][0] < _FAR_AXES:
            self.fetch_later_site(neighbour)

    def fetch_later_site(self, address: Value) -> None:
        nbytes = self.components * self.itemsize
        for offset in range(0, nbytes, _LINE_BYTES):
            self.code.prefetch(address, _AHEAD_SITES * nbytes + offset)

    @contextlib.contextmanager
    def ghosts(self) -> Iterator[tuple[Value, Value, str]]:
        """The address of each one, that of its site, and its face."""
        code = self.code
        packed, source, packing = map(code.field, (_PACKED, _SOURCE, _PACKING))
        with code.shares() as (first, last), code.steps(first, last) as index:
            entry = self.entry(code.add(packing, index, 4), 0)
            site = self.record(source, code.integer("lshr", entry, 3), self.components)
            ghost = self.record(packed, index, self.face_components)
            yield ghost, site, code.integer("and", entry, 7)


class Staggered(_Writer):
    """A vector is the three colours, and a fourth element that is never stored."""

    components, face_components, hops, elements = 3, 3, 16, 4

    def sweep(self) -> Function:
        code, lanes, size = self.code, self.lanes, self.itemsize
        out, source, x, ghosts = map(code.field, (_OUT, _SOURCE, _X, _GHOSTS))
        a, b, three = self.number(_A), self.number(_B), lanes.mask(3)
        with self.sites() as (site, row, links):
            sums = [lanes.zeros() for _ in range(3)]
            for hop in range(self.hops):
                neighbour = self.neighbour(self.entry(row, hop), source, ghosts)[0]
                self.fetch_ahead(links, neighbour, hop)
                for colour, totals in enumerate(sums):
                    column = lanes.load(links, (9 * hop + 3 * colour) * size)
                    lanes.accumulate(totals, column, lanes.broadcast(neighbour, colour * size))
            first, second, third = (lanes.join([*map(code.get, each)]) for each in sums)
            total = lanes.multiply(lanes.add(lanes.add(first, second), third), b)
            result = code.variable(total, lanes.kind)
            with code.when(code.less(0, x)):
                own = lanes.load(self.record(x, site, 3), 0, three)
                code.set(result, lanes.multiply_add(own, a, total))
            lanes.store(code.get(result), self.record(out, site, 3), 0, three)
        return code

    def pack(self) -> Function:
        with self.ghosts() as (ghost, site, _):
            self.code.copy(ghost, site, 3 * self.itemsize)
        return self.code


class Wilson(_Writer):
    """A vector is the two spins of one chirality and colour.

    With γ = [[0, B], [B†, 0]], (1 + sγ) of an upper part u and a lower part l is h = u + s B l
    above and s B† h below. So only h meets the link, and a ghost is a spinor with h and zeros.
    """

    components, face_components, hops, elements = 12, 6, 8, 2

    def sweep(self) -> Function:
        code, lanes = self.code, self.lanes
        out, source, x, clover, ghosts, mode = map(
            code.field, (_OUT, _SOURCE, _X, _CLOVER, _GHOSTS, _MODE)
        )
        a, b, sign = map(self.number, (_A, _B, _SIGN))
        nothing = code.room(6 * self.itemsize, zeroed=True)
        with self.sites() as (site, row, links):
            sums = ["zeroinitializer"] * 6
            for face in range(len(FACES)):
                upper, is_ghost = self.neighbour(self.entry(row, face), source, ghosts)
                lower = self.select(is_ghost, nothing, code.add(upper, 6 * self.itemsize))
                self.fetch_ahead(links, upper, face)
                half = self._times_link(self._projected(upper, lower, face, sign), links, face)
                sums[:3] = map(lanes.add, sums[:3], half)
                sums[3:] = self._spun(half, sums[3:], face, sign, is_adjoint=True)
            result = [code.variable(lanes.multiply(each, b), lanes.kind) for each in sums]
            blocks = self.record(clover, site, 36)
            with code.when(code.less(0, x)):
                own = [
                    code.variable(v, lanes.kind) for v in self._load(self.record(x, site, 12), 6)
                ]
                with code.when(self.is_equal(mode, CLOVER_ON_X)):
                    self._apply_clover(blocks, own)
                for total, each in zip(result, own):
                    code.set(total, lanes.multiply_add(code.get(each), a, code.get(total)))
            with code.when(self.is_equal(mode, CLOVER_ON_ALL)):
                self._apply_clover(blocks, result)
            self._store([*map(code.get, result)], self.record(out, site, 12))
        return code

    def pack(self) -> Function:
        code, sign = self.code, self.number(_PACKING_SIGN)
        with self.ghosts() as (ghost, site, which):
            for face in range(len(FACES)):
                with code.when(self.is_equal(which, face)):
                    lower = code.add(site, 6 * self.itemsize)
                    self._store(self._projected(site, lower, face, sign), ghost)
        return code

    def _load(self, address: Value, count: int) -> list[str]:
        return [self.lanes.load(address, 2 * i * self.itemsize) for i in range(count)]

    def _store(self, vectors: Sequence[str], address: Value) -> None:
        for i, vector in enumerate(vectors):
            self.lanes.store(vector, address, 2 * i * self.itemsize)

    def _projected(self, upper: Value, lower: Value, face: int, sign: str) -> list[str]:
        return self._spun(self._load(lower, 3), self._load(upper, 3), face, sign, is_adjoint=False)

    def _spun(
        self, vectors: Sequence[str], sums: Sequence[str], face: int, sign: str, is_adjoint: bool
    ) -> list[str]:
        """The sums plus s B, or s B†, times the vectors. A forward hop has s = -sign."""
        axis, direction = FACES[face]
        corner = -direction * (CORNERS[axis].conj().T if is_adjoint else CORNERS[axis])
        real = np.kron(corner.real, np.eye(2)) + np.kron(corner.imag, [[0, -1], [1, 0]])
        lanes, sources = self.lanes, abs(real).argmax(1).tolist()
        signs = lanes.multiply(lanes.constant(lambda i: real[i, sources[i]]), sign)
        moved = (lanes.shuffle(each, sources.__getitem__) for each in vectors)
        return [lanes.multiply_add(each, signs, total) for each, total in zip(moved, sums)]

    def _times_link(self, half: Sequence[str], links: Value, face: int) -> list[str]:
        lanes, rows = self.lanes, []
        for row in range(3):
            sums = lanes.zeros()
            for column, vector in enumerate(half):
                offset = (9 * face + 3 * column + row) * self.itemsize
                lanes.accumulate(sums, vector, lanes.broadcast(links, offset))
            rows.append(lanes.join([*map(self.code.get, sums)]))
        return rows

    def _apply_clover(self, blocks: Value, spinor: Sequence[Variable]) -> None:
        """Meanwhile a vector is one index of both blocks."""
        code, lanes = self.code, self.lanes

        def regrouped(first: str, second: str) -> list[str]:
            starts = (0, 2)
            return [lanes.shuffle(first, lambda i: n + i + (i & 2), second) for n in starts]  # noqa: B023

        vectors = [code.get(each) for each in spinor]
        old = [each for pair in zip(vectors[:3], vectors[3:]) for each in regrouped(*pair)]
        entries = [lanes.split(each) for each in self._load(blocks, 18)]
        diagonal = [part for pair in entries[:3] for part in pair]
        new = [lanes.multiply(each, factor) for each, factor in zip(old, diagonal)]
        turned = [lanes.join(["zeroinitializer", each]) for each in old]  # times i
        minus = lanes.constant(lambda _: -1)
        for (i, j), (real, imaginary) in zip(LOWER, entries[3:]):
            for row, column, part in ((i, j, imaginary), (j, i, lanes.multiply(imaginary, minus))):
                new[row] = lanes.multiply_add(old[column], real, new[row])
                new[row] = lanes.multiply_add(turned[column], part, new[row])
        for colour in range(3):
            upper, lower = regrouped(*new[2 * colour : 2 * colour + 2])
            code.set(spinor[colour], upper)
            code.set(spinor[3 + colour], lower)
