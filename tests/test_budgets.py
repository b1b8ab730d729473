"""Memory budgets: any that is accepted is kept, and gives the same result."""

import pickle
import time

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close, random

from hybridsched.backends.tracing import recording
from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.model.network import Network
from hybridsched.model.reader import Reader
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.tree import build_tree, pairs_from_path
from hybridsched.runtime.arrays import element_strides
from hybridsched.runtime.execution import load
from hybridsched.runtime.machine import this_machine

EQUATIONS = [
    "ab->ab", "ab->ba", "ab->", "->", "ab,->ab", ",->", "ab,bc->ac", "abc,cb->a", "ab,ab,->ba",
    "ab,bc,cd,de->ae", "ab,bc,cd,da->", "ab,bc,cde,ef,f->ad", "abc,abd,ce,df->fe",
]  # fmt: skip


class Windows(Reader):
    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, region):
        assert sum(isinstance(each, slice) for each in region) == len(self.shape)
        return Windows(np.asarray(self._array[region]))

    def folded(self, axes):
        raise NotImplementedError

    def read_into(self, out):
        assert out.shape == self.shape
        out[...] = self._array


def contraction(equation, extents, dtype, **options):
    """Each operand in turn joins the product of those before it."""
    inputs, output = equation.split("->")
    letters = sorted(set(inputs) - {","})
    *terms, kept = (tuple(map(letters.index, x)) for x in (*inputs.split(","), output))
    network = Network(tuple(terms), kept, tuple(extents[x] for x in letters))
    path = [(0, 1), *((0, n) for n in range(len(terms) - 2, 0, -1))][: len(terms) - 1]
    tree = build_tree(network, pairs_from_path(path, len(terms)))
    return Contraction(tree, network.sizes, np.dtype(dtype), **options)


def run(work, device, limit, operands, out, moved=()):
    """The arrays numbered in `moved` are first brought to the device."""
    machine, arrays = this_machine(), [*operands, out]
    name = "gpu0" if device == "gpu" else "cpu"
    moved = moved if device == "gpu" else ()
    described = []
    for i, each in enumerate([*operands, out]):
        if i in moved:
            arrays[i] = machine.gpu(name).empty(each.shape, each.dtype)
            machine.gpu(name).upload(each, arrays[i])
        strides = arrays[i].strides
        strides = None if strides is None else element_strides(each.shape, strides, each.dtype)
        described.append(Operand(each.dtype, strides, frozenset({name if i in moved else "host"})))
    where = Device(name, machine.profile(name), limit)
    load(work, where, tuple(described))(arrays, None)
    if len(operands) in moved:
        machine.gpu(name).download(arrays[-1], out)
    return work.demand(where, tuple(described))


@settings(max_examples=120)
@given(st.sampled_from(EQUATIONS), st.sampled_from(["complex128", "float64"]), st.data())
def test_any_budget_gives_the_same_result(device, equation, dtype, data):
    extents = {x: data.draw(st.sampled_from([7, 12, 2, 17, 1])) for x in "abcdef"}
    shapes = [[extents[x] for x in term] for term in equation.replace("->", ",").split(",")]
    rng = np.random.default_rng(0)
    values = [rng.normal(size=x) + 1j * rng.normal(size=x) for x in shapes]
    *values, before = (np.array(x if dtype == "complex128" else np.real(x)) for x in values)
    some = st.frozensets(st.integers(0, len(values) - 1))
    adds, conjugated, read = data.draw(st.booleans()), data.draw(some), data.draw(some)
    meant = [x.conj() if i in conjugated else x for i, x in enumerate(values)]
    expected = np.einsum(equation, *meant, optimize=True) + adds * before
    operands = [Windows(x) if i in read else x for i, x in enumerate(values)]
    moved = data.draw(some) | ({len(values)} if adds else set())
    work = pickle.loads(
        pickle.dumps(contraction(equation, extents, dtype, adds=adds, conjugated=conjugated))
    )
    limit = data.draw(st.sampled_from([3000, 1500, 6000, 20_000, 10**6]))
    assert run(work, device, limit, operands, before, moved).workspace_bytes <= limit
    assert_close(before, expected)


def test_spans_are_bounded_and_cover_the_copies(device):
    a, b, out = random(600, 64), random(64, 8), np.empty((600, 8), "float32")
    work = contraction("ab,bc->ac", {"a": 600, "b": 64, "c": 8}, "float64")
    start_s = time.perf_counter()
    with recording() as outer, recording() as spans:
        demand = run(work, device, 1200, [Windows(a), b], out)
    end_s = time.perf_counter()
    assert outer == spans
    assert len(spans) <= 400 < 2 * demand.pieces
    assert all(start_s <= x.start_s <= x.end_s <= end_s + 0.01 for x in spans)
    assert sum(x.nbytes for x in spans if x.lane == "copy in") >= a.nbytes
    assert sum(x.nbytes for x in spans if x.lane == "copy out") == 2 * out.nbytes
    assert any(x.lane == "compute" for x in spans)
    assert_close(out, a @ b, 1e-6)
