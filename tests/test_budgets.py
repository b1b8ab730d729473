"""Memory budgets: any that is accepted is kept, and gives the same result."""

import itertools
import json
import pickle
import re
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import DATA, assert_close, random

import hybridsched as hs
from hybridsched.backends import host_memory
from hybridsched.backends.tracing import recording
from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.cost.records import profile_from_record
from hybridsched.model.network import Network, dense_strides
from hybridsched.model.program import Direct, as_thin
from hybridsched.model.reader import Reader
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.tree import build_tree, pairs_from_path
from hybridsched.runtime.arrays import element_strides
from hybridsched.runtime.execution import load
from hybridsched.runtime.machine import this_machine

MIB = 2**20
H100 = profile_from_record(json.loads((DATA / "calibration_v1.json").read_text()))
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


@settings(max_examples=80)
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


def on_h100(work, limit, **placed):
    """The routine and its demand, with no device."""
    shapes = ([work.sizes[x] for x in term] for term in work.tree.array_terms)
    arrays = tuple(Operand(work.dtype, dense_strides(shape), **placed) for shape in shapes)
    device = Device("gpu0", H100, limit)
    return work.routine(device, arrays), work.demand(device, arrays)


@pytest.mark.parametrize("rows", [4096, 4099])
def test_pieces_share_the_steps_that_no_cut_changes(device, rows):
    operands = [random(32, 32), random(32, 32) + 1, random(32, rows), random(rows, 32)]
    options = {"optimize": [(0, 1), (0, 2), (0, 1)], "device": device}
    whole = hs.plan("ab,bc,cd,da->", *operands, **options)
    plan = hs.plan("ab,bc,cd,da->", *operands, memory_limit="256KiB", **options)
    for scale in (1, 2, 3):  # a later run must not find the results of the one before
        scaled = [operands[0] * scale, *operands[1:]]
        assert_close(plan(*scaled), np.einsum("ab,bc,cd,da->", *scaled, optimize=True))
    assert set(plan.slices) == {"d"} and plan.slices["d"] > 4
    assert plan.multiply_adds == whole.multiply_adds
    steps = plan.report().steps
    assert sum(step.multiply_adds for step in steps) == plan.multiply_adds
    assert ["times" in step.kernels for step in steps] == [False, True, True]


@pytest.mark.parametrize("limit", [1500, 2500, 4000, 8000])
def test_nested_slices_of_a_lattice(device, limit):
    bonds = [
        [(r, c, 0), (r, c, 1), ((r + 1) % 3, c, 0), (r, (c + 1) % 3, 1)]
        for r in range(3)
        for c in range(3)
    ]
    numbers = {bond: i for i, bond in enumerate(sorted({x for term in bonds for x in term}))}
    terms = [[numbers[x] for x in term] for term in bonds]
    rng = np.random.default_rng(limit)
    arguments = [
        x for term in terms for x in (rng.normal(size=[2 + (i % 3 == 0) for i in term]), term)
    ]
    path = [(0, 1), *((0, n) for n in range(7, 0, -1))]
    plan = hs.plan(*arguments, [], optimize=path, device=device, memory_limit=limit)
    assert plan.slices and plan.peak_bytes <= limit
    assert_close(plan(*arguments[::2]), np.einsum(*arguments, [], optimize=["einsum_path", *path]))


def test_a_trillion_slices_are_described():
    routine, demand = on_h100(contraction("k,k->", {"k": 10**16}, "float64"), MIB // 16)
    assert demand.pieces > 10**12 and demand.multiply_adds == 10**16
    first, second = (piece for piece, _, _ in itertools.islice(routine.walk(), 2))
    assert first[0].stop == second[0].start == routine.cuts[0].chunk


@pytest.mark.parametrize("equation", ["ab,bc->ac", "ab,bc,cd->ad", "ab,ab,b->"])
def test_the_refusal_names_the_least_budget(device, equation):
    operands = [random(*[5] * len(x)).astype("float32") for x in equation.split("->")[0].split(",")]

    def contract(limit):
        return hs.contract(equation, *operands, dtype=float, device=device, memory_limit=limit)

    with pytest.raises(hs.MemoryLimitError) as refusal:
        contract(1)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert_close(contract(least), np.einsum(equation, *operands, dtype=float))
    with pytest.raises(hs.MemoryLimitError, match=rf"at least {least}\b"):
        contract(least - 1)


def test_a_long_sum_in_slices(device):
    ones = np.ones((10**6, 8), "float32")
    result = hs.contract("ki,kj->ij", ones, ones, dtype=float, device=device, memory_limit="16MiB")
    np.testing.assert_array_equal(result, np.full((8, 8), 1e6))


def test_slicing_a_label_that_one_tensor_has(device):
    a, b = random(3001, 2).astype("float32"), random(2, 3)
    plan = hs.plan("ka,ab->b", a, b, device=device, memory_limit=4096)
    assert "k" in plan.slices
    assert_close(plan(a, b), np.einsum("ka,ab->b", a.astype(float), b))


def test_the_cpu_allocates_what_was_planned(monkeypatch):
    monkeypatch.setattr(this_machine().cpu, "_pool", host_memory.HostPool(0))
    a, b = random(3000, 40).astype("float32"), random(40, 500)
    out, limit = np.empty((3000, 40)), 4 * MIB
    options = {"optimize": [(0, 1), (0, 1)], "device": "cpu", "memory_limit": limit}
    plan = hs.plan("ab,bc,dc->ad", a, b, b, **options)
    plan(a, b, b, out=out)
    tracemalloc.start()
    try:
        plan(a, b, b, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan.slices and plan.peak_bytes <= peak <= min(1.15 * plan.peak_bytes, limit)
    assert_close(out, a @ b @ b.T)


def test_tiles_of_a_large_product_fill_the_budget():
    n, limit = 32768, 4096 * MIB
    work = contraction("ab,bc->ac", dict.fromkeys("abc", n), "float64")
    routine, demand = on_h100(work, limit)
    assert 0.9 * limit < demand.workspace_bytes <= limit
    assert demand.bytes_in <= 5 * 8 * n * n  # halves alone need 6 passes
    assert all(cut.chunk % 128 == 0 for cut in routine.cuts)


def test_gates_on_a_large_tensor_need_no_permutation():
    extents = dict.fromkeys("abcdefghijk", 2) | dict.fromkeys("xyz", 64)
    work = contraction("xaybzcd,acef,bdgh,egij->ijhfxyz", extents, "complex64")
    launches = on_h100(work, 2**36, homes=frozenset({"host", "gpu0"}))[0].program.launches
    assert [isinstance(x.kernel, Direct) and bool(as_thin(x.kernel)) for (x,) in launches] == [
        True
    ] * 3


@pytest.mark.parametrize("shape", [(300, 700), (3, 200, 700), (2000, 100)])
def test_windows_are_staged(shape):
    whole = random(*(n + 3 for n in shape))
    window = (*(slice(1, n + 1) for n in shape[:-2]), slice(shape[-2], 0, -1), slice(2, -1))
    dense, back, expected = np.empty(shape), np.zeros_like(whole), np.zeros_like(whole)
    host_memory.stream(dense, whole[window])
    host_memory.stream(back[window], dense)
    expected[window] = whole[window]
    np.testing.assert_array_equal(dense, whole[window])
    np.testing.assert_array_equal(back, expected)
