"""`compress` against NumPy's SVD of the dense matrix."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from block_strategies import random_values, tensors
from factor_checks import assert_isometric, assert_truncated, assert_well_formed, matrix, rounding
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsched as hs
from hybridsched.cost.profile import NOMINAL_CPU, linear_curve
from hybridsched.cost.records import profile_from_record
from hybridsched.model.blocks.rows import pitches
from hybridsched.scheduling import compressions

DATA = Path(__file__).parent / "data"
SIDES = ["left", "right"]


def check(t, left_axes=1, max_bond=None, cutoff=None, weights=None, isometry="right", **options):
    left, s, right, discarded = hs.compress(
        t, left_axes, max_bond, cutoff, isometry=isometry, weights=weights, **options
    )
    a, weighted, tolerance = matrix(t, left_axes), np.asarray(t), rounding(t)
    rest, vectors = matrix(left, left_axes), matrix(right)
    if weights is not None:
        weighted = weighted * weights if isometry == "left" else (weighted.T * weights).T
    weighted = matrix(weighted, left_axes)
    if isometry == "left":
        a, weighted, rest, vectors = a.T, weighted.T, vectors.T, rest.T
    norm, dense = np.linalg.norm(weighted), np.linalg.svd(weighted, compute_uv=False)
    assert (left.dtype, right.dtype, s.dtype) == (t.dtype, t.dtype, np.finfo(t.dtype).dtype)
    assert_isometric(vectors.T, tolerance)
    projections = weighted @ vectors.conj().T
    assert np.abs(np.sort(s)[::-1] - dense[: len(s)]).max(initial=0) <= tolerance * norm
    assert np.abs(np.linalg.norm(projections, axis=0) - s).max(initial=0) <= tolerance * norm
    assert np.linalg.norm(rest - a @ vectors.conj().T) <= tolerance * np.linalg.norm(a)
    error = np.linalg.norm(projections @ vectors - weighted)
    assert abs(error - discarded**0.5 * norm) <= tolerance * norm
    assert_truncated(dense**2, len(s), discarded, max_bond, cutoff, tolerance)
    return left, s, right


def graded(rng, n, m, dtype, decades=12):
    k = min(n, m)
    u, v = (np.linalg.qr(random_values(rng, (side, k), dtype))[0] for side in (n, m))
    return u * np.logspace(0, -decades, k) @ v.T


def diagonal(shapes, dtype=float):
    rng, numbers = np.random.default_rng(0), range(len(shapes))
    rows, columns = (hs.Leg(numbers, sizes) for sizes in zip(*shapes))
    blocks = {(i, i): graded(rng, *shape, dtype) for i, shape in enumerate(shapes)}
    return hs.BlockTensor.from_blocks(blocks, [rows, columns.dual()])


@settings(max_examples=60)
@given(tensors(least_rank=2), st.data())
def test_any_tensor(device, made, data):
    t = made[0]
    draw, isometry = data.draw, data.draw(st.sampled_from(SIDES))
    extent = t.shape[-1 if isometry == "left" else 0]
    weights = draw(st.sampled_from([None, np.linspace(-1, 2, extent)]))
    truncation = draw(st.sampled_from([None, 1, 3])), draw(st.sampled_from([None, 0, 1e-3, 0.3]))
    t = hs.put(t) if draw(st.booleans()) else t
    left_axes = draw(st.integers(1, t.ndim - 1))
    left, _, right = check(t, left_axes, *truncation, weights, isometry, device=device)
    assert left.legs[-1].dual() == right.legs[0] and right.total == t.total
    assert_well_formed(left), assert_well_formed(right)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("isometry", SIDES)
def test_sizes_on_both_sides_of_every_limit(device, dtype, isometry):
    shapes = [(1, 9), (7, 1), (33, 31), (65, 64), (70, 129), (140, 17), (20, 300), (9, 1100)]
    check(diagonal(shapes, dtype), isometry=isometry, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [float, complex])
def test_teams_of_thread_blocks_and_rows_that_no_gpu_holds(dtype):
    t = diagonal([(300, 310), (530, 520), *[(150, 140)] * 8], dtype)
    first = check(t, cutoff=1e-20, device="gpu")[1]
    assert np.array_equal(first, hs.compress(t, cutoff=1e-20, device="gpu")[1])
    check(diagonal([(12, 4000), (5, 9000), (40, 40)], dtype), device="gpu")


def test_small_values_keep_their_digits(device):
    rng, scales = np.random.default_rng(0), np.logspace(0, -20, 30)
    rows = np.linalg.qr(rng.standard_normal((40, 30)))[0].T
    found = hs.compress(rows, weights=scales, device=device)[1]
    assert found == pytest.approx(scales, rel=1e-10, abs=0)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_scale(device, scale):
    a = np.random.default_rng(0).standard_normal((5, 7))
    left, s, right, _ = hs.compress(a * scale, device=device)
    assert s / scale == pytest.approx(np.linalg.svd(a, compute_uv=False))
    assert left @ right / scale == pytest.approx(a)
    left, s, right, _ = hs.compress(a * scale, normalise=True, device=device)
    assert left @ right == pytest.approx(a / np.linalg.norm(a)) and s @ s == pytest.approx(1)


@pytest.mark.parametrize("kind", [0, 1])
def test_groups_are_truncated_and_normalised_apart(device, kind):
    charges = np.array([[3, 0], [3, 1], [5, 0], [5, 1]])[:, :: 1 - 2 * kind]
    leg = hs.Leg(charges, [3, 4, 2, 5])
    t = hs.BlockTensor.random([leg, leg.dual()], seed=0).scale_axis([1] * 7 + [1e-9] * 7, 0)
    left, s, right, discarded = hs.compress(t, 1, 4, normalise=True, groups=kind, device=device)
    product, owners = left.to_dense() @ right.to_dense(), right.legs[0].element_charges()[:, kind]
    for number, part in enumerate((slice(0, 7), slice(7, 14))):
        u, values, vh = np.linalg.svd(t.to_dense()[part, part])
        kept = values[:4] / np.linalg.norm(values[:4])
        assert np.sort(s[owners == 3 + 2 * number])[::-1] == pytest.approx(kept)
        assert product[part, part] == pytest.approx(u[:, :4] * kept @ vh[:4])
        assert discarded[number] == pytest.approx(values[4:] @ values[4:] / (values @ values))


def test_matrices_take_turns_under_a_memory_limit(device):
    t = diagonal([(30, 40)] * 12)
    check(t, 1, 100, device=device, memory_limit="48KiB")
    with pytest.raises(hs.MemoryLimitError, match=r"30 by 40 needs 9,\d+ bytes.* allows 4,096"):
        hs.compress(t, device=device, memory_limit="4KiB")


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "gpu"])
def test_both_devices_at_once(monkeypatch, home):
    monkeypatch.setattr(compressions, "for_gpu", lambda n, *_: n > 50)
    t = hs.put(diagonal([(90, 80), (10, 12), (70, 70), (30, 20)], complex), home)
    assert check(t, 1, 120, weights=np.linspace(1, 2, 200))[2].devices == ("gpu0",)


def test_the_other_method_takes_over_from_one_that_fails(monkeypatch):
    def fail(*_, **__):
        raise np.linalg.LinAlgError

    t = diagonal([(140, 130)])
    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "svd", fail)
        found = hs.compress(t, device="cpu")[1]
        with pytest.raises(hs.HybridschedError, match="no SVD converged on a matrix of 2 by 5000"):
            hs.compress(np.ones((2, 5000)), device="cpu")
    assert found == pytest.approx(np.logspace(0, -12, 130), abs=1e-14)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"t": np.array([[1, np.nan], [0, 1]])}, r"holds nan at \(0, 1\)"),
        ({"t": np.full((200, 200), np.inf)}, "holds inf"),
        ({"t": [[1.0]]}, "not list"),
        ({"isometry": "up"}, "'left' or 'right'"),
        ({"weights": [1, 2, 3]}, "2 real numbers"),
        ({"weights": [1, np.nan]}, "weights hold nan"),
        ({"groups": 0}, "kind of charge"),
        ({"max_bond": 0}, "max_bond"),
    ],
)
def test_bad_input(device, keywords, cause):
    with pytest.raises(hs.InputError, match=cause):
        hs.compress(**{"t": np.eye(2)} | keywords, device=device)


def test_each_matrix_goes_where_it_ends_soonest():
    gpu = profile_from_record(json.loads((DATA / "calibration_v1.json").read_text()))
    cpu = replace(NOMINAL_CPU, threads=16, gemm={"float64": linear_curve(2e-6, 2e11)})

    def on_gpu(sides, is_there, cpu=cpu, gpu=gpu):
        n = np.array(sides)
        return compressions.for_gpu(n, pitches(n, 2), 2, cpu, gpu, is_there).tolist()

    assert on_gpu([230] * 50 + [9] * 50, True) == [True] * 100
    assert on_gpu([12, 9, 4], False) == [False] * 3
    assert on_gpu([600, 500], False) == [True] * 2
    assert on_gpu([70] * 100, False, NOMINAL_CPU) == [True] * 100
    laptops = replace(gpu, gemm={"float64": linear_curve(2e-6, 3e11)})
    shared = on_gpu([200] * 100 + [60] * 100 + [9] * 100, True, gpu=laptops)
    assert 20 < sum(shared[:100]) < 80
