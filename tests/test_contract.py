"""Known answers, awkward inputs and refusals."""

import functools
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cotengra
import numpy as np
import opt_einsum
import pytest
from references import assert_close, circuit, hamiltonian_product, random

import hybridsched as hs
from hybridsched.runtime.machine import this_machine

M = np.array([[1, 2], [3, 4]])


@pytest.fixture
def contract(device):
    return functools.partial(hs.contract, device=device)


@pytest.mark.parametrize("limit", [None, "4MiB"])
def test_circuit_amplitude(device, limit, monkeypatch):
    monkeypatch.setattr("hybridsched.planning.effort._REUSE_SEARCH_S", 1.6)  # enough to anneal
    arguments, amplitude = circuit()
    plan = hs.plan(*arguments, device=device, memory_limit=limit)
    for scale in (1, 2, 3):  # a replayed graph must see the new values
        assert_close(plan(scale * arguments[0], *arguments[2::2]), scale * amplitude)
    assert {task.device[:3] for task in plan.report().tasks} == {device}


def test_hamiltonian_product(contract):
    arguments, result = hamiltonian_product()
    assert_close(contract(*arguments), result)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        (("i,i,j->j", np.int8([100]), np.int8([100]), [1.0, 2.0]), {}, np.float64([1e4, 2e4])),
        (("ij,jk->ik", np.int8([[100]]), np.int8([[3]])), {"dtype": "int32"}, np.int32([[300]])),
        (("i,i->", np.int64([2**53 + 1]), np.int64([1])), {}, np.int64(2**53 + 1)),
        (("axk,bck->bac", np.ones((2, 3, 5)), np.ones((4, 6, 5))), {}, np.full((4, 2, 6), 15.0)),
        (("ik,kj->ij", np.ones((2, 0)), np.ones((0, 3))), {}, np.zeros((2, 3))),
        (("->", 7.0), {}, np.float64(7)),
        (("ii->", M), {}, np.int64(5)),
        (("ab,ba->", M, M), {}, np.int64(29)),
        ((" b a ", M), {}, M.T),
        (("αβ,βγ", M, M), {}, M @ M),
        ((M, [..., ("x", 1)], M[0], [("x", 1)], [...]), {}, M @ M[0]),
        (("i,i->", *[np.ones(5000, "float16")] * 2), {}, np.float16(5000)),
        (("i->", np.ones(300_000, "int64")), {}, np.int64(300_000)),
    ],
)
def test_awkward_inputs(contract, arguments, options, expected):
    result = contract(*arguments, **options)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert isinstance(result, np.ndarray) == bool(expected.ndim)


def test_out_without_axes(contract):
    out = np.empty(())
    assert contract("ab,ab->", np.ones((600, 5)), np.ones((600, 5)), out=out) is out
    assert out == 3000


@pytest.mark.parametrize("n", [3, 700])
def test_out_with_gaps_and_another_dtype(contract, n):
    a, whole = random(n, n).astype("float32"), np.full((n, 2 * n), -1.0)
    contract("ab,bc->ac", a, a, out=whole[:, ::2])
    assert_close(whole[:, ::2], a.astype(float) @ a.astype(float))
    assert (whole[:, 1::2] == -1).all()


def test_out_may_be_an_operand(contract):
    a = random(200, 200)
    expected = a @ a.T
    assert_close(contract("ab,cb->ac", a, a, out=a, memory_limit="64KiB"), expected)


@pytest.mark.parametrize("count", [70, 3000])
def test_long_chain_with_integer_labels(contract, count):
    arguments = [x for i in range(count) for x in (np.array([[1, 1], [0, 1]]), [i, i + 1])]
    np.testing.assert_array_equal(contract(*arguments), [[1, count], [0, 1]])


def test_label_shared_by_many_tensors(contract):
    rows = 1 + random(500, 3) / 100
    assert_close(contract(*[x for row in rows for x in (row, ["i"])], []), rows.prod(0).sum())


@pytest.mark.parametrize("n", [8, 500])
def test_eight_threads_each_get_their_own_result(contract, n):
    def work(seed):
        a, b, c = np.random.default_rng(seed).random((3, n, n))
        for _ in range(6):
            assert_close(contract("ab,cb,cd->da", a, b, c), (a @ b.T @ c).T)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_results_share_no_memory(device):
    a = random(600, 600)
    plan = hs.plan("ab->ab", a, device=device)
    rows = [plan(a * i)[5] for i in range(4)]  # a view alone must keep its block from reuse
    for i, row in enumerate(rows):
        np.testing.assert_array_equal(row, a[5] * i)
    assert not np.shares_memory(plan(a), a)


def test_field_of_a_record_array(contract):
    records = np.zeros((40, 40), [("flag", "u1"), ("value", "f8")])
    records["value"] = a = random(40, 40)
    assert_close(contract("ab,bc->ac", records["value"], records["value"]), a @ a)


def test_extended_precision_runs_on_the_cpu():
    a = np.full((90, 90), 1 + np.finfo(np.longdouble).eps)
    result = hs.contract("ab,bc->ac", a, np.eye(90))
    np.testing.assert_array_equal(result, a, strict=True)


def test_put_copies_and_results_stay_resident(device):
    a = random(300, 300)
    expected, x = a @ a @ a, hs.put(a)
    a[...] = 0
    y = hs.contract("ab,bc->ac", hs.contract("ab,bc->ac", x, x, device=device), x, device=device)
    assert y.devices == ("host" if device == "cpu" else "gpu0",)
    np.asarray(y)[...] = 0
    assert_close(pickle.loads(pickle.dumps(y)), expected)


def test_scalar_residents_behave_as_numbers(contract):
    five, zero = (contract("a,a", hs.put(x), [1, 2]) for x in ([1, 2], [0, 0]))
    assert five == 5 and five != 4 and five and not zero
    assert (int(five), float(five), five.item()) == (5, 5.0, 5)


@pytest.mark.filterwarnings("error")
def test_overflow_is_silent(contract):
    large = np.full(2**20, 1e200)
    assert np.isinf(contract("a,a->a", large, large)).all()


def test_a_thread_may_outlive_the_main_thread():
    code = (
        "import threading, numpy, hybridsched as hs; a = numpy.ones(2**21)\n"
        "def late(): threading.main_thread().join(); print(hs.contract('a,a->a', a, a).sum())\n"
        "hs.contract('a,a->a', a, a); threading.Thread(target=late).start()"
    )
    assert python(code).stdout == f"{2.0**21}\n"


def test_a_repeated_call_notices_that_memory_is_gone(monkeypatch):
    v = np.ones(5000)
    assert hs.contract("a,b", v, v, device="cpu").sum() == 5000**2
    monkeypatch.setattr(type(this_machine()), "free_bytes", lambda *_: 10**6)
    with pytest.raises(hs.MemoryLimitError, match="200,000,000 bytes"):
        hs.contract("a,b", v, v, device="cpu")


def test_a_result_in_any_order_of_axes_is_dense():
    a, b = random(60, 61, 62), random(63, 61)
    result = hs.contract("abc,db->cda", a, b, device="cpu")
    assert_close(result, np.einsum("abc,db->cda", a, b))
    assert result.transpose(np.argsort(result.strides)).flags.f_contiguous


def lattice(side, bond):
    inputs, _, shapes, _ = cotengra.utils.lattice_equation([side, side], d_min=bond, d_max=bond)
    return [x for pair in zip(shapes, inputs) for x in pair]


def test_a_tight_budget_reshapes_the_path(steady_search):
    options = {"device": "cpu", "memory_limit": "1MiB"}
    fitted = hs.plan(*lattice(10, 4), optimize="search:2s", **options)
    free = hs.plan(*lattice(10, 4), optimize="search:1s", device="cpu")
    unfitted = hs.plan(*lattice(10, 4), optimize=free.path, **options)
    assert fitted.peak_bytes <= 2**20 and 10 * fitted.predicted_s < unfitted.predicted_s


def test_many_prime_extents_under_a_budget():
    assert hs.plan(*lattice(5, 17), optimize="greedy", memory_limit="400kB").peak_bytes <= 400_000


def test_plan_from_shapes():
    plan = hs.plan("ab,bc,cd->ad", (64, 32), (32, 8), (8, 100))
    assert plan.path == [(0, 1), (0, 1)]
    assert plan.multiply_adds == 64 * 32 * 8 + 64 * 8 * 100
    assert plan.peak_bytes >= 64 * 8 * 8
    assert plan.report().actual_s is None
    a, b, c = random(64, 32) * 1j, random(8, 32).T, random(8, 100).astype("float32")
    assert_close(plan(a, b, c), a @ b @ c)
    assert plan.report().tasks[0].actual_s > 0
    assert_close(pickle.loads(pickle.dumps(plan))(a, b, c), a @ b @ c)
    assert "ab,bc->ac" in str(plan) and "why not elsewhere" in str(plan)
    with pytest.raises(hs.InputError, match=r"operand 1 has shape \(8, 32\).*\(32, 8\)"):
        plan(a, b.T, c)


@pytest.mark.parametrize("optimize", ["auto", "greedy", "optimal", False, [(1, 4), (0, 1, 2, 3)]])
def test_paths_mean_what_they_do_in_opt_einsum(optimize):
    (equation, *operands), result = hamiltonian_product()
    plan = hs.plan(equation, *operands, optimize=optimize, device="cpu")
    steps = opt_einsum.contract_path(equation, *operands, optimize=plan.path)[1]
    loops = [set(step[2]) - set(",->") for step in steps.contraction_list]
    assert plan.multiply_adds == sum(np.prod([steps.size_dict[x] for x in each]) for each in loops)
    assert hs.plan(equation, *operands, optimize=plan.path).path == plan.path
    assert_close(hs.contract(equation, *operands, optimize=optimize), result)


def test_labels_stay_text_in_tables():
    assert "\x1b" not in str(hs.plan((2, 2), ["\x1b[2J", "[red]"], (2,), ["[red]"]))


@pytest.mark.parametrize("compiles", [False, True])
def test_memory_limit_holds_on_the_cpu(compiles, monkeypatch):
    """Kernels are compiled in the first call or never, so the compiler's objects do not count."""
    monkeypatch.setattr("hybridsched.backends.cpu.compiling.Savings.repay", lambda *_: compiles)
    a, b, limit = random(1500, 40), random(40, 1500), 2**19
    plan = hs.plan(
        "ab,bc,ac->a", a, b, (1500, 1500), optimize=False, device="cpu", memory_limit=limit
    )
    c = random(1500, 1500)
    plan(a, b, c)
    tracemalloc.start()
    result = plan(a, b, c)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(result, (a @ b * c).sum(1))
    assert plan.peak_bytes <= limit and plan.peak_bytes <= peak < limit + 2**18


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            ("ab,bc", np.ones((2, 3)), np.ones((4, 5))),
            {},
            "'b' has size 3 in operand 0 but size 4 in operand 1",
        ),
        (("ii", np.ones((1, 3))), {}, "'i' has sizes 1 and 3 in operand 0"),
        (("ab,bc", M), {}, "terms for 2 operands but 1"),
        (("abc", M), {}, r"shape \(2, 2\).*3 labels"),
        (("ab->aa", M), {}, "'a' occurs 2 times"),
        (("ab->c", M), {}, "'c' is in the output but in no operand"),
        (("a...->a", M), {}, "the output needs it"),
        (("a-b", M), {}, "'-' where a letter"),
        (("a..b", M), {}, "not part of a single"),
        ((M, [0, "x"]), {}, "cannot be sorted"),
        ((M, [[0], [1]]), {}, "hashable"),
        (("a", ["x"]), {}, "operand 0.*not numeric"),
        (("ab", [[1], [1, 2]]), {}, "operand 0 is not an array"),
        (("ab",), {}, "give an equation"),
        (("ab", M * 1j), {"dtype": float}, "cannot hold"),
        (("ab", M), {"dtype": "fancy"}, "not a dtype"),
        (("ab", M * 0.5), {"out": M.copy()}, "out's dtype"),
        (("ab", M), {"out": np.ones(2)}, r"out has shape \(2,\)"),
        (("ab", M), {"out": [0]}, "NumPy or CuPy"),
        (("ab", M), {"out": np.broadcast_to(0, (2, 2))}, "read-only"),
        (("ab", M), {"device": "tpu"}, "'tpu'"),
        (("ab", M), {"memory_limit": "lots"}, "'lots'"),
        (("ab", M), {"memory_limit": -1}, "positive"),
        (("ab", M), {"optimize": "best"}, "'best'"),
        (("ab,bc", M, M), {"optimize": [(0, 2)]}, "positions below 2"),
        (("ab,bc,cd", M, M, M), {"optimize": [(0, 1)]}, "leaves 2"),
        (("ab,bc,cd", M, M, M), {"memory_limit": 1}, r"needs \d+ bytes"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, message):
    with pytest.raises(hs.HybridschedError, match=message) as raised:
        hs.contract(*arguments, **options)
    assert isinstance(raised.value, ValueError)


def test_huge_result_is_refused_before_any_allocation(contract):
    with pytest.raises(hs.MemoryLimitError, match="8,000,000,000,000,000 bytes"):
        contract("a,b,c->abc", *[np.ones(10**5)] * 3)


def test_endless_work_is_refused():
    wide = np.broadcast_to(1.0, (10**9, 10**9))
    with pytest.raises(hs.InputError, match="years"):
        hs.contract("ab,bc,ca->", wide, wide, wide, device="cpu")


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_gpu_says_why_it_is_unusable():
    code = "import hybridsched as hs; hs.contract('a', [1.0], device='gpu')"
    errors = python(code, CUDA_VISIBLE_DEVICES="").stderr
    assert "DeviceError: no GPU is usable: CUDA_VISIBLE_DEVICES='' hides every GPU" in errors


def test_small_work_loads_nothing_heavy():
    code = "import sys, hybridsched as hs; hs.contract('a,a', [1.0], [2.0]); print(*sys.modules)"
    loaded = set(python(code).stdout.split())
    assert "hybridsched" in loaded
    assert not loaded & {"cupy", "dask", "distributed", "cotengra", "llvmlite"}


def test_a_file_name_as_an_operand_is_pointed_to_lazy(tmp_path):
    for name in ("a.npy", tmp_path / "a.npy"):
        with pytest.raises(hs.InputError, match=r"operand 1 .*hs\.lazy"):
            hs.contract("ab,bc", np.ones((2, 2)), name)
