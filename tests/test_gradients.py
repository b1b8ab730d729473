"""`plan.vjp`, against differences of numpy.einsum's results."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from block_strategies import HEFF, hamiltonian, networks, random_tensor, random_values
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from references import assert_close, circuit, random
from strategies import blas_cases, small_cases

import hybridsched as hs
from hybridsched.runtime.gradients import blocks

RING = "ab,bc,cd,de,ea->"


def wide(array):
    array = np.asarray(array)
    return array.astype(np.result_type(array, float))


def loss(equation, operands, cotangent):
    return np.vdot(cotangent, np.einsum(equation, *operands, optimize="greedy")).real


def check_slopes(equation, operands, cotangent, gradients, masks=None, eps=None):
    """Along a random direction for each operand. The loss is linear, so any step is exact."""
    rng, values, weights = np.random.default_rng(0), [*map(wide, operands)], wide(cotangent)
    for i, gradient in enumerate(gradients):
        gradient = np.asarray(gradient.get() if hasattr(gradient, "get") else gradient)
        assert gradient.shape == values[i].shape
        step = random_values(rng, values[i].shape, values[i].dtype) * (masks[i] if masks else 1)
        ends = [[*values[:i], values[i] + sign * step, *values[i + 1 :]] for sign in (1, -1)]
        slope = (loss(equation, ends[0], weights) - loss(equation, ends[1], weights)) / 2
        bounds = [*map(abs, values[:i]), abs(values[i]) + abs(step), *map(abs, values[i + 1 :])]
        tolerance = (
            50 * (eps or np.finfo(gradient.dtype).eps) * loss(equation, bounds, abs(weights))
        )
        assert abs(np.vdot(wide(gradient), step).real - slope) <= tolerance


def check_case(case, device, **options):
    dtype = np.result_type(*case.operands)
    assume(dtype.kind in "fc" and all(x.dtype != np.float16 for x in case.operands))
    plan = hs.plan(case.equation, *case.operands, device=device, **options)
    cotangent = random_values(np.random.default_rng(1), plan(*case.operands).shape, dtype)
    before = [each.copy() for each in (*case.operands, cotangent)]
    for _ in range(3 if device == "gpu" else 1):  # the third replays a CUDA graph
        gradients = plan.vjp(cotangent, *case.operands)
    for each, copy in zip((*case.operands, cotangent), before):
        np.testing.assert_array_equal(each, copy)
    for gradient, operand in zip(gradients, case.operands, strict=True):
        assert operand.dtype.kind not in "fc" or gradient.dtype == operand.dtype.newbyteorder("=")
    check_slopes(case.equation, case.operands, cotangent, gradients)


@given(small_cases())
def test_all_that_einsum_allows(device, case):
    check_case(case, device)


@settings(max_examples=40)
@given(blas_cases())
def test_steps_large_enough_for_blas(device, case):
    check_case(case, device)


@settings(max_examples=25)
@given(blas_cases(), st.sampled_from(["100kB", "400kB", "2MB"]))
def test_any_budget_gives_the_same_gradients(device, case, limit):
    check_case(case, device, memory_limit=limit)


@pytest.mark.parametrize("dtypes", ["Ddd", "dff", "ddd", "DDD"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("a,ab,bcd->", [(2,), (2, 10), (10, 61, 60)]),
        ("ab,cde,f->f", [(2, 2), (31, 30, 30), (3,)]),
        ("abc,de,eff->", [(31, 30, 30), (900, 9), (9, 40, 40)]),
    ],
)
def test_a_cut_label_of_one_operand_alone_counts_once(device, equation, shapes, dtypes):
    rng = np.random.default_rng(0)
    operands = [random_values(rng, *each) for each in zip(shapes, map(np.dtype, dtypes))]
    for limit in ("64KiB", "256KiB"):
        plan = hs.plan(equation, *operands, device=device, memory_limit=limit)
        cotangent = plan(*operands)
        check_slopes(equation, operands, cotangent, plan.vjp(cotangent, *operands))


@pytest.mark.parametrize("dtype", [float, complex])
def test_each_element_against_a_finite_difference(dtype):
    rng = np.random.default_rng(0)
    equation, shapes = "ab,bcc,cd,e->da", [(2, 3), (3, 2, 2), (2, 2), (3,)]
    operands = [random_values(rng, shape, dtype) for shape in shapes]
    plan = hs.plan(equation, *operands)

    def squared_norm(values):
        return np.linalg.norm(np.einsum(equation, *values)) ** 2

    for i, gradient in enumerate(plan.vjp(2 * plan(*operands), *operands)):
        for index in np.ndindex(gradient.shape):
            for unit in (1, 1j)[: 1 + (dtype is complex)]:
                ends = [[each.copy() for each in operands] for _ in range(2)]
                ends[0][i][index] += 1e-6 * unit
                ends[1][i][index] -= 1e-6 * unit
                slope = (squared_norm(ends[0]) - squared_norm(ends[1])) / 2e-6
                assert (gradient[index] / unit).real == pytest.approx(slope, rel=1e-5, abs=1e-5)


def test_every_gradient_of_a_circuit_gives_back_its_amplitude(device):
    arguments, amplitude = circuit()
    tensors, plan = arguments[::2], hs.plan(*arguments, [], device=device, optimize="greedy")
    for _ in range(3 if device == "gpu" else 1):  # a GPU captures a graph, and then replays it
        gradients = plan.vjp(1, *tensors)
        assert_close([*map(np.vdot, gradients, tensors)], np.full(len(tensors), amplitude))
    assert plan.report(gradients=True).multiply_adds <= 3 * plan.multiply_adds


def gates(count, dtype):
    """On a state of 8^5 elements. No label lasts, so cutting one would save nothing."""
    rng, labels = np.random.default_rng(0), list(range(5))
    arguments = [random_values(rng, [8] * 5, dtype), [*labels]]
    for number in range(count):
        arguments += [random_values(rng, (8, 8), dtype) / 3, [labels[number % 5], 5 + number]]
        labels[number % 5] = 5 + number
    return [*arguments, labels]


def layers(count, dtype):
    """On a batch, whose label lasts throughout."""
    rng = np.random.default_rng(0)
    arguments = [random_values(rng, (4095, 8), dtype), ["batch", 0]]
    for number in range(count):
        arguments += [random_values(rng, (8, 8), dtype) / 3, [number, number + 1]]
    return [*arguments, ["batch", count]]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("network", "count", "room", "most_work"),
    [(gates, 40, None, 3), (gates, 40, 22, 4), (layers, 40, 3, 3), (gates, 3, 0.5, 8)],
)
def test_a_budget_is_kept_by_recomputing(
    device, one_thread, dtype, network, count, room, most_work
):
    """`room` counts intermediates."""
    arguments = network(count, dtype)
    tensors, limit = arguments[:-1:2], room and int(room * arguments[0].nbytes)
    plan = hs.plan(*arguments, device=device, memory_limit=limit, optimize="none")
    result = plan(*tensors)
    for _ in range(3):
        plan.vjp(result, *tensors)
    tracemalloc.start()
    gradients = plan.vjp(result, *tensors)
    peak = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in gradients)
    tracemalloc.stop()
    assert_close([*map(np.vdot, gradients, tensors)], [np.vdot(result, result)] * (count + 1))
    report = plan.report(gradients=True)
    assert {task.device[:3] for task in report.tasks} == {device}
    assert report.multiply_adds <= most_work * 1.01 * plan.multiply_adds
    if limit:
        assert report.peak_bytes <= limit
        assert peak <= limit + result.nbytes + 2**17  # its conjugate, and NumPy's own buffers
    else:
        assert report.peak_bytes > 30 * result.nbytes


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("axbyc,xyuv,cw->aubvw", dict(zip("abcxyuvw", (37, 301, 11, 2, 3, 5, 2, 11)))),
        ("xayb,xyuv,bw->uavw", dict(zip("abxyuvw", (1001, 16, 8, 8, 8, 7, 16)))),
    ],
)
def test_small_factors_of_a_large_tensor(device, dtype, equation, sizes):
    """Their gradients are long sums, which a GPU has a kernel for and the cores share out."""
    rng, terms = np.random.default_rng(0), equation.replace("->", ",").split(",")
    *operands, cotangent = (random_values(rng, [sizes[x] for x in term], dtype) for term in terms)
    plan = hs.plan(equation, *operands, device=device, optimize="none")
    for _ in range(3):
        gradients = plan.vjp(cotangent, *operands)
    for i, gradient in enumerate(gradients):
        others = [wide(x).conj() for j, x in enumerate(operands) if j != i]
        inputs = ",".join([*(x for j, x in enumerate(terms[:-1]) if j != i), terms[-1]])
        expected = np.einsum(f"{inputs}->{terms[i]}", *others, wide(cotangent), optimize=True)
        assert_close(gradient, expected, 200 * np.finfo(dtype).eps)
    if device == "gpu" and sizes["x"] == 2:
        assert any("deep" in step.kernels for step in plan.report(gradients=True).steps)


def test_wrt_chooses_and_orders_the_gradients():
    operands = [random(4, 4) + i for i in range(5)]
    plan = hs.plan(RING, *operands)
    every = plan.vjp(1.5, *operands)
    for wrt in ([3], [4, 0], (1, 2, 0), []):
        for found, i in zip(plan.vjp(1.5, *operands, wrt=wrt), wrt, strict=True):
            assert_close(found, every[i])


def test_gradients_are_of_the_kind_that_the_result_is(device):
    operands = [random(40, 40) + 1j * i for i in range(5)]
    for limit in (None, "64kB"):
        plan = hs.plan(RING, *operands, device=device, memory_limit=limit)
        gradients = plan.vjp(1j, hs.put(operands[0]), *operands[1:])
        assert all(isinstance(each, hs.Resident) for each in gradients)
        check_slopes(RING, operands, 1j, gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, "64kB"])
@pytest.mark.parametrize("equation", [RING, "ab,bb,bc,dd,ce->ae"])
def test_cupy_operands_give_cupy_gradients(equation, limit):
    import cupy

    operands = [random(40, 40), *(random(40, 40) + 1j * i for i in range(4))]
    plan = hs.plan(equation, *operands, memory_limit=limit)
    cotangent = 1j + plan(*operands)
    for moved in (range(5), [2]):
        given = [cupy.asarray(x) if i in moved else x for i, x in enumerate(operands)]
        gradients = plan.vjp(cotangent, *given)
        assert all(isinstance(each, cupy.ndarray) for each in gradients)
        check_slopes(equation, operands, cotangent, gradients)


def test_lazy_operands_give_one_graph_for_a_cluster(cpus):
    equation, operands = (
        "ab,bc,cdd,e->a",
        [random(9, 8), 1j + random(8, 7), random(7, 3, 3), random(2)],
    )
    cotangent = 2j + random(9)
    gradients = hs.plan(equation, *operands).vjp(cotangent, hs.lazy(operands[0]), *operands[1:])
    assert all(isinstance(each, hs.Lazy) for each in gradients)
    for found in (hs.compute(*gradients, cluster=False), cpus.submit(*gradients).result()):
        check_slopes(equation, operands, cotangent, found)
        assert not found[0].imag.any()


@settings(max_examples=40)
@given(networks(dtypes=("float64", "complex128")), st.booleans())
def test_block_networks(device, one_thread, case, is_resident):
    assume(isinstance(case.operands[0], hs.BlockTensor))
    operands = [*map(hs.put, case.operands)] if is_resident else case.operands
    plan = hs.plan(case.equation, *operands, device=device)
    result, rng = plan(*operands), np.random.default_rng(0)
    cotangent = random_values(rng, result.shape, result.dtype)
    if result.ndim and not is_resident:
        cotangent = random_tensor(rng, result.legs, result.dtype, result.total)[0]
    gradients = plan.vjp(cotangent, *operands)
    masks = []
    for gradient, operand, dense in zip(gradients, operands, case.dense, strict=True):
        assert (type(gradient), gradient.dtype) == (type(operand), operand.dtype)
        if isinstance(operand, hs.BlockTensor):
            assert (gradient.legs, gradient.total) == (operand.legs, operand.total)
            assert gradient.blocks().keys() == operand.blocks().keys()
        masks.append(dense != 0 if isinstance(operand, hs.BlockTensor) else 1)
    check_slopes(case.equation, case.dense, cotangent, gradients, masks)


@pytest.mark.parametrize(("limit", "is_resident"), [(None, False), (None, True), ("2MiB", False)])
def test_a_hamiltonian_product_in_blocks(device, monkeypatch, limit, is_resident):
    monkeypatch.setitem(blocks._WAVE_S, device, 0.0)  # or so short a product would have one wave
    tensors = hamiltonian([30, 60, 50, 20], complex if device == "gpu" else float)
    tensors = [*map(hs.put, tensors)] if is_resident else tensors
    plan = hs.plan(HEFF, *tensors, device=device, memory_limit=limit)
    result = plan(*tensors)
    for _ in range(3):
        gradients = plan.vjp(result, *tensors)
    for gradient, tensor in zip(gradients, tensors):
        assert gradient.inner(tensor) == pytest.approx(result.norm() ** 2, rel=1e-10)
    assert plan.report(gradients=True).peak_bytes <= (2**21 if limit else 2**26)


def test_threads_share_a_new_plan_in_blocks():
    leg = hs.Leg([-1, 0, 1], [2, 3, 2])
    tensors = [hs.BlockTensor.random([leg, leg.dual()]) for _ in range(9)]
    plan = hs.plan("ab,bc,cd,de,ef,fg,gh,hi,ia", *tensors)
    value = plan(*tensors)
    with ThreadPoolExecutor(4) as pool:
        for gradients in pool.map(lambda _: plan.vjp(1.0, *tensors), range(4)):
            assert [x.inner(y) for x, y in zip(gradients, tensors)] == pytest.approx([value] * 9)


@pytest.mark.parametrize(
    ("arguments", "wrt", "message"),
    [
        ((np.ones(3),), None, "cotangent and then the plan's 2 operands, not 0"),
        ((np.ones(2), np.ones((3, 4)), np.ones(4)), None, r"cotangent has shape \(2,\)"),
        ((1j * np.ones(3), np.ones((3, 4)), np.ones(4)), None, "cotangent is complex128"),
        ((["a", "b", "c"], np.ones((3, 4)), np.ones(4)), None, "cotangent has dtype"),
        ((np.ones(3), np.ones((3, 5)), np.ones(5)), None, "planned as"),
        ((np.ones(3), np.ones((3, 4)), np.ones(4)), [2], "positions below 2"),
        ((np.ones(3), np.ones((3, 4)), np.ones(4)), [0, 0], "distinct"),
        ((np.ones(3), np.ones((3, 4)), np.ones(4)), 1, "must list"),
        ((np.ones(3), np.ones((3, 4)), np.ones(4)), [[0]], "must list"),
    ],
)
def test_bad_input_names_its_cause(arguments, wrt, message):
    with pytest.raises(hs.InputError, match=message):
        hs.plan("ab,b->a", (3, 4), (4,)).vjp(*arguments, wrt=wrt)
