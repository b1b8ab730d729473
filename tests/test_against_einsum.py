"""Random contractions against numpy.einsum, on each device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import blas_cases, small_cases, strided

import hybridsched as hs

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


@given(small_cases())
def test_all_of_einsum(device, case):
    case.check(hs.contract(case.equation, *case.operands, device=device))


@given(blas_cases())
def test_large_steps(device, case):
    case.check(hs.contract(case.equation, *case.operands, device=device))


@given(blas_cases() | small_cases(), st.integers(2, 24))
def test_any_budget_gives_the_same_result(device, case, divisor):
    free = hs.plan(case.equation, *case.operands, device=device)
    limit = max(free.peak_bytes // divisor, 2048)
    plan = hs.plan(case.equation, *case.operands, device=device, memory_limit=limit)
    assert plan.peak_bytes <= limit
    case.check(plan(*case.operands))


@given(blas_cases() | small_cases(), st.integers(0, 2**32), st.sampled_from([None, "64KiB"]))
def test_out_with_any_strides(device, case, seed, limit):
    rng, shape = np.random.default_rng(seed), np.shape(case.expected()[0])
    out = strided(rng, shape, np.result_type(*case.operands))
    out = out if out.flags.writeable else out.copy()
    assert (
        hs.contract(case.equation, *case.operands, out=out, device=device, memory_limit=limit)
        is out
    )
    case.check(out)


@given(blas_cases() | small_cases(), st.sampled_from([None, "64KiB"]), st.data())
def test_resident_operands(device, case, limit, data):
    places = data.draw(st.tuples(*[st.sampled_from([None, "auto", device]) for _ in case.operands]))
    operands = [hs.put(x, place) if place else x for x, place in zip(case.operands, places)]
    for _ in range(3):  # they move on the first run, and a graph is recorded on a later one
        result = hs.contract(case.equation, *operands, device=device, memory_limit=limit)
        assert isinstance(result, hs.Resident) == any(places)
        case.check(np.asarray(result))
