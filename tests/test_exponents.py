"""`strip_exponent`, against exact arithmetic and against logarithms."""

import math
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from block_strategies import networks
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from references import assert_close, random
from strategies import small_cases

import hybridsched as hs


def ring(matrices):
    count = len(matrices)
    return [x for i, each in enumerate(matrices) for x in (each, [i, (i + 1) % count])]


def exactly(scaled):
    return Fraction(float(scaled.mantissa)) * Fraction(10) ** scaled.exponent


def test_a_partition_function_of_ten_to_the_5000(device):
    bond = np.array([[99_999.0, 1.0], [1.0, 99_999.0]])  # its eigenvalues are 10^5 and 10^5 - 2
    found = hs.contract(*ring([bond] * 1000), strip_exponent=True, device=device, optimize="none")
    assert found.exponent == 5000
    assert float(exactly(found) / (10**5000 + 99_998**1000)) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-4)])
@pytest.mark.parametrize("optimize", ["none", "greedy"])
def test_underflow_that_no_operand_shows(dtype, tolerance, optimize):
    """Each operand's largest element is 1, but meets only its neighbour's small one."""
    small = 2.0**-30
    matrices = [np.diag([1, small]).astype(dtype), np.diag([small, 1]).astype(dtype)] * 60
    found = hs.contract(*ring(matrices), strip_exponent=True, optimize=optimize)
    assert found.mantissa.dtype == dtype
    assert float(exactly(found) * 2 ** (30 * 60)) == pytest.approx(2, rel=tolerance)


@given(small_cases(), st.integers(-300, 300))
def test_all_that_einsum_allows(device, case, power):
    operands = [x.astype(np.result_type(x, float)) for x in case.operands]
    expected = np.einsum(case.equation, *operands)
    scaled = [each * 10.0**power for each in operands]
    mantissa, exponent = hs.contract(case.equation, *scaled, strip_exponent=True, device=device)
    if np.any(mantissa):
        assert 1 - 1e-15 <= abs(mantissa).max() <= 10
        mantissa = mantissa * 10.0 ** (exponent - power * len(operands))
    bound = np.einsum(case.equation, *map(abs, operands))
    assert np.shape(mantissa) == np.shape(expected)
    assert np.all(abs(mantissa - expected) <= 1e-13 * bound)


@pytest.mark.parametrize("value", [5e-324, 1e-310, 1.7e308, -3.0, 2**62, np.float16(60000), True])
def test_the_ends_of_each_range(value):
    found = hs.contract("a,a,a->", *[np.array([value, value])] * 3, strip_exponent=True)
    assert float(exactly(found) / (2 * Fraction(float(value)) ** 3)) == pytest.approx(1, rel=1e-6)


def test_zeros_and_what_is_not_finite_have_exponent_0():
    for value in (0.0, math.inf, math.nan):
        found = hs.contract(
            *ring([np.full((2, 2), x) for x in (1e300, value, 2.0)]), strip_exponent=True
        )
        np.testing.assert_equal(tuple(found), (value, 0))
    signs = np.array([1.0, -1.0]) * 2.0**900
    assert hs.contract("a,a,a->", signs, signs, signs, strip_exponent=True) == (0, 0)


@pytest.mark.parametrize("output", ["", "a", "fa"])
def test_slices_of_unlike_sizes_add_up_within_a_budget(device, output):
    equation, limit = f"ab,cd,ef,bc,de->{output}", 2**19
    operands = [random(9, 9) * 10.0 ** np.arange(9), *(random(9, 9) + i for i in range(4))]
    operands[0][3] = 0
    expected = np.einsum(equation, *operands, optimize=True)
    plan = hs.plan(equation, *operands, optimize="none", memory_limit=limit, device=device)
    scaled = [each * 1e200 for each in operands]
    plan(*scaled, strip_exponent=True)
    tracemalloc.start()
    mantissa, exponent = plan(*scaled, strip_exponent=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(mantissa * 10.0 ** (exponent - 1000), expected)
    assert peak <= limit


def test_a_scalar_adds_up_slices_that_grow():
    operands = [np.diag(100.0 ** np.arange(8)), *[np.ones((8, 8))] * 3]
    found = hs.contract("ab,bc,cd,da", *operands, memory_limit=600, strip_exponent=True)
    assert found == (pytest.approx(6.4 * 1.01010101010101), 15)


def test_the_mantissa_is_of_the_kind_that_the_result_would_be(device):
    a = random(5, 5) * 1e200
    kinds = [(hs.put(a, device), hs.Resident)]
    if device == "gpu":
        import cupy

        kinds.append((cupy.asarray(a), cupy.ndarray))
    for operand, kind in kinds:
        mantissa, exponent = hs.contract("ab,bc,cd->ad", operand, a, a, strip_exponent=True)
        assert isinstance(mantissa, kind)
        mantissa = mantissa.get() if hasattr(mantissa, "get") else np.asarray(mantissa)
        assert_close(mantissa * 10.0 ** (exponent - 600), np.linalg.matrix_power(a / 1e200, 3))


@settings(max_examples=25)
@given(networks(dtypes=("float64",)))
def test_block_networks(device, one_thread, case):
    assume(isinstance(case.operands[0], hs.BlockTensor))
    plain = hs.contract(case.equation, *case.operands)
    scaled = [each * 1e-250 for each in case.operands]
    mantissa, exponent = hs.contract(case.equation, *scaled, strip_exponent=True, device=device)
    assert type(mantissa) is type(plain)
    if plain.ndim:
        assert (mantissa.legs, mantissa.total) == (plain.legs, plain.total)
    factor = 10.0 ** (exponent + 250 * len(scaled)) if np.any(np.asarray(mantissa)) else 0
    np.testing.assert_allclose(np.asarray(mantissa) * factor, case.expected(), atol=1e-11)


def test_out_and_lazy_arrays_are_refused():
    for operand, out in ((np.ones(2), np.ones(2)), (hs.lazy(np.ones(2)), None)):
        with pytest.raises(hs.InputError, match="neither out nor lazy"):
            hs.contract("a->a", operand, out=out, strip_exponent=True)


def test_the_least_budget_is_told():
    arguments = "ab,bc,cd->ad", *[random(2, 2)] * 3
    with pytest.raises(hs.MemoryLimitError, match="needs twice that") as refusal:
        hs.contract(*arguments, strip_exponent=True, memory_limit=4, optimize="none")
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    found = hs.contract(*arguments, strip_exponent=True, memory_limit=2 * least, optimize="none")
    assert_close(found.mantissa * 10.0**found.exponent, np.einsum(*arguments))
