"""As the backend of opt_einsum, cotengra and quimb, and with their paths and networks."""

import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close, random

import hybridsched as hs
from hybridsched.interop import backend
from hybridsched.runtime.binding import Binding

EQUATION = "ab,bcd,ce,def,fg->ga"
OPERANDS = [random(3, 4), random(4, 5, 6), random(5, 7), random(6, 7, 2), random(2, 8)]
EXPECTED = np.einsum(EQUATION, *OPERANDS)


@pytest.fixture
def qtn():
    return pytest.importorskip("quimb.tensor", reason="quimb is in the extra `interop`")


@pytest.fixture
def runs(device, monkeypatch):
    """The number of operands of each contraction that reaches a device. None is left to NumPy."""
    seen, run = [], Binding.__call__
    monkeypatch.setattr(Binding, "__call__", lambda x, y, *z: seen.append(len(y)) or run(x, y, *z))
    monkeypatch.setattr(backend, "_defaults", {"device": device, "memory_limit": "1GiB"})
    backend.wrap_callers()
    return seen


def network_of(seed):
    """With indices on many tensors, on one alone, and twice on one."""
    inputs, output, shapes, _ = cotengra.utils.rand_equation(
        2 + seed % 6, 3, n_out=seed % 3, n_hyper_in=seed % 2, n_hyper_out=seed // 3 % 2, seed=seed
    )
    inputs, shapes = [*map(list, inputs)], [*map(list, shapes)]
    for i, extra in ((0, "Y"), (1, "ZZ"))[: seed // 6 % 3]:
        inputs[i] += extra
        shapes[i] += [2] * len(extra)
    equation = ",".join(map("".join, inputs)) + "->" + "".join(output)
    return equation, [random(*shape) + i for i, shape in enumerate(shapes)]


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([opt_einsum.contract, cotengra.einsum]))
def test_their_networks_arrive_whole(runs, seed, contract):
    equation, operands = network_of(seed)
    expected, runs[:] = contract(equation, *operands), []
    found = contract(equation, *operands, backend="hybridsched")
    assert_close(found, np.einsum(equation, *operands, optimize="greedy"))
    assert runs == [len(operands)] and found.dtype == expected.dtype


def test_a_small_network_gets_a_plan_once_it_is_repeated(runs, monkeypatch):
    monkeypatch.setattr(backend, "_defaults", {"device": "auto", "memory_limit": None})
    for count in (1, 300):
        for _ in range(count):
            assert_close(cotengra.einsum(EQUATION, *OPERANDS, backend="hybridsched"), EXPECTED)
        assert bool(runs) == (count > 1)


def test_opt_einsum_with_out_constants_and_shared_intermediates(runs):
    out = np.empty_like(EXPECTED)
    assert opt_einsum.contract(EQUATION, *OPERANDS, out=out, backend="hybridsched") is out
    assert_close(out, EXPECTED)
    shapes = [*OPERANDS[:3], OPERANDS[3].shape, OPERANDS[4].shape]
    expression = opt_einsum.contract_expression(EQUATION, *shapes, constants=[0, 1, 2])
    assert_close(expression(*OPERANDS[3:], backend="hybridsched"), EXPECTED)
    with opt_einsum.shared_intermediates() as cache:
        assert_close(opt_einsum.contract(EQUATION, *OPERANDS, backend="hybridsched"), EXPECTED)
    assert cache and runs


@pytest.mark.parametrize("implementation", [None, "cotengra"])
def test_cotengra_with_slices_and_exponents(runs, implementation):
    tree = cotengra.einsum_tree(EQUATION, *[each.shape for each in OPERANDS])
    tree = tree.remove_ind(tree.output[0]).remove_ind(tree.inputs[1][1])
    options = {"backend": "hybridsched", "implementation": implementation}
    assert_close(tree.contract(OPERANDS, **options), EXPECTED)
    large = [each * 1e100 for each in OPERANDS]
    mantissa, exponent = tree.contract(large, strip_exponent=True, **options)
    assert_close(mantissa * 10 ** (exponent - 500), EXPECTED)


@pytest.mark.parametrize("check_zero", [False, True])
def test_a_slice_of_zeros_does_not_swamp_tiny_ones(runs, check_zero):
    tree = cotengra.einsum_tree("ab,bc,ca->", *[(3, 3)] * 3)
    options = {"backend": "hybridsched", "strip_exponent": True, "check_zero": check_zero}
    arrays = [np.diag([0, 0, 2e-200])] * 3
    mantissa, exponent = tree.remove_ind(tree.inputs[0][0]).contract(arrays, **options)
    assert (mantissa, exponent) == (pytest.approx(8), -600)


def test_the_name_alone_suffices_in_a_new_process():
    script = f"""
import cotengra, numpy as np, opt_einsum
operands = [np.full(shape, 1e80) for shape in {[each.shape for each in OPERANDS]}]
ours = dict(backend="hybridsched")
mantissa, exponent = cotengra.einsum("{EQUATION}", *operands, strip_exponent=True, **ours)
print(round(mantissa[0, 0] * 10 ** (exponent - 400)))
print(opt_einsum.contract("ab,bc->ca", np.array([[1.0, 2.0]]), np.ones((2, 1)), **ours))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == [str(4 * 5 * 6 * 7 * 2), "[[3.]]"]


def test_their_paths_trees_and_optimizers_are_followed(cpus):
    shapes = [each.shape for each in OPERANDS]
    path = [(0, 4), (0, 3), (0, 2), (0, 1)]  # which no search would choose

    class Fixed(opt_einsum.paths.PathOptimizer):
        def __call__(self, inputs, output, sizes, memory_limit=None):
            assert sorted(sizes[x] for x in output) == [3, 8] and len(inputs) == 5
            return path

    tree = cotengra.einsum_tree(EQUATION, *shapes, optimize=path)
    info = opt_einsum.contract_path(EQUATION, *OPERANDS, optimize=path)[1]
    cost = hs.plan(EQUATION, *shapes, optimize=path).multiply_adds
    assert cost > 2 * hs.plan(EQUATION, *shapes).multiply_adds
    for optimize in (tree, info, Fixed()):
        assert hs.plan(EQUATION, *shapes, optimize=optimize).multiply_adds == cost
        assert_close(hs.contract(EQUATION, *OPERANDS, optimize=optimize), EXPECTED)
        job = cpus.submit(EQUATION, *OPERANDS, optimize=optimize)
        assert_close(job.result(), EXPECTED)
        assert job.report().multiply_adds == cost
    hyper = cotengra.HyperOptimizer(["greedy"], max_repeats=2, optlib="random", parallel=False)
    for optimize in (
        hyper,
        opt_einsum.RandomGreedy(max_repeats=2),
        opt_einsum.DynamicProgramming(),
        "auto-hq",
    ):
        assert_close(hs.contract(EQUATION, *OPERANDS, optimize=optimize), EXPECTED)
    with pytest.raises(hs.InputError, match="tree is for 5 operands, not 1"):
        hs.contract("ab->", OPERANDS[0], optimize=tree)


def test_the_slices_of_a_tree_are_those_that_get_cut():
    equation, shapes = "ab,cd,bc,da->", [(32, 32)] * 4
    for axis, label in enumerate("ab"):
        tree = cotengra.einsum_tree(equation, *shapes, optimize=[(0, 1), (0, 2), (0, 1)])
        tree.remove_ind_(tree.inputs[0][axis])
        assert [*hs.plan(equation, *shapes, optimize=tree, memory_limit="4MiB").slices] == [label]


def test_an_unchanged_quimb_script(qtn, runs):
    def script():
        peps = qtn.PEPS.rand(3, 3, 2, dtype=complex, seed=1)
        state = qtn.MPS_rand_state(6, 4, seed=2)
        pair = state[0] @ state[1]
        norm = (peps.H & peps).contract(all)
        return [norm, state.H @ state, pair.data, state.to_dense(), pair.contract().data]

    expected = script()
    assert not runs
    try:
        hs.adopt(**backend._defaults)
        found = script()
    finally:
        qtn.set_contract_backend(None)
        qtn.set_tensor_linop_backend(None)
    assert 18 in runs
    for one, other in zip(found, expected):
        assert type(one) is type(other)
        assert_close(one, other)


def test_arrays_of_other_kinds_keep_their_own_backend(runs):
    import dask.array

    chunked = [dask.array.from_array(each) for each in OPERANDS]
    for contract in (opt_einsum.contract, cotengra.einsum):
        found = contract(EQUATION, *chunked, backend="hybridsched")
        assert isinstance(found, dask.array.Array) and not runs
        assert_close(found.compute(scheduler="sync"), EXPECTED)
    square = dask.array.from_array(a := random(4, 4))
    for found in (hs.einsum("ab,bc", a, square), hs.tensordot(square, a, 1)):
        assert isinstance(found, dask.array.Array) and not runs
        assert_close(found.compute(scheduler="sync"), a @ a)


def test_arrays_whose_library_cannot_do_what_is_asked_are_ours():
    import dask.array
    import zarr

    stored = zarr.array(a := random(4, 4))
    assert_close(hs.einsum("ab,bc", a, stored), a @ a)
    assert_close(hs.tensordot(stored, a, 1), a @ a)
    chunked = dask.array.from_array(a)
    for found in (
        hs.einsum("ab,bc,cd", chunked, a, np.eye(4)),
        hs.einsum("αβ,βγ", chunked, a),
        hs.einsum(chunked, [0, 60], a, [60, 1]),
        hs.einsum("ab,bc", chunked, a, device="cpu"),
        hs.tensordot(chunked, a, 1, memory_limit="1MiB"),
        hs.tensordot(chunked, hs.lazy(a), 1).compute(),
    ):
        assert type(found) is np.ndarray
        assert_close(found, a @ a)


def test_a_quimb_script_on_symmetric_arrays(qtn):
    symmray = pytest.importorskip("symmray")
    norm = symmray.PEPS_abelian_rand("Z2", 3, 3, 2, seed=1).make_norm()
    expected = norm.contract_boundary(max_bond=4)
    with qtn.contract_backend("hybridsched"):
        assert norm.contract_boundary(max_bond=4) == pytest.approx(expected)


def test_a_projected_tree_is_refused():
    tree = cotengra.einsum_tree("ab,bc,cd->ad", *[(4, 4)] * 3)
    with pytest.raises(hs.InputError, match="projects"):
        projected = tree.remove_ind(tree.inputs[0][1], project=0)
        hs.contract("ab,bc,cd->ad", *[random(4, 4)] * 3, optimize=projected)


def test_a_quimb_network_whole(qtn, device, cpus):
    network = qtn.PEPS.rand(2, 3, 3, seed=0)
    network.exponent = 2.5
    expected = network.contract(all)
    found = hs.contract(network, device=device)
    assert isinstance(found, qtn.Tensor) and (found.inds, found.tags) == (
        expected.inds,
        expected.tags,
    )
    assert_close(found.data, expected.data)
    assert_close(hs.contract(network, expected.inds[::-1]).data, expected.data.T)
    assert_close(hs.plan(network)(network), expected.data)
    assert_close(cpus.submit(network).result(), expected.data)
    ring = qtn.TensorNetwork([qtn.Tensor(random(3, 3), x) for x in ("ab", "bc", "ca")])
    plan = hs.plan(ring)
    assert_close(plan(ring.reindex({"a": "z"})), ring.contract())
    ring.tensors[1].transpose_("c", "b")
    with pytest.raises(hs.InputError, match="'c' of tensor 1 is not joined as"):
        plan(ring)
    closed = network & network
    assert_close(hs.contract(closed), np.sum(expected.data**2))
    closed.exponent += 5000
    mantissa, exponent = hs.contract(closed, strip_exponent=True)
    assert_close(mantissa * 10.0 ** (exponent - 5000), np.sum(expected.data**2))
    for closed.exponent in (-5000, 5000):
        mantissa, exponent = hs.plan(closed)(closed, strip_exponent=True)
        assert_close(mantissa * 10.0 ** (exponent - closed.exponent + 5), np.sum(expected.data**2))
    with pytest.raises(hs.InputError, match="strip_exponent"):
        hs.contract(closed)
