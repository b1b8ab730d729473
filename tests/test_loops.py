"""`lanczos`, and the choice of a device for a solver's steps."""

import numpy as np
import pytest

import hybridsched as hs
from hybridsched.scheduling.races import Race

LEG = hs.Leg([0, 1, 2], [5, 9, 3])


def operator_and_matrix(dtype, device, shift=0.0):
    """x -> hx + xh on the tensors of charge zero, and its lowest eigenvalue."""
    a = hs.BlockTensor.random([LEG, LEG.dual()], dtype=dtype, seed=0)
    h = (
        a
        + a.conj().transpose()
        + shift * hs.BlockTensor.from_dense(np.eye(17, dtype=dtype), a.legs)
    )

    def operator(x):
        return sum_of(hs.contract("ab,bc->ac", *pair, device=device) for pair in ((h, x), (x, h)))

    return operator, 2 * np.linalg.eigvalsh(h.to_dense().astype(complex))[0]


def sum_of(terms):
    first, second = terms
    return first + second


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("shift", [0.0, -300.0])
def test_lanczos_finds_the_lowest_pair(device, dtype, shift):
    operator, lowest = operator_and_matrix(dtype, device, shift)
    start = hs.BlockTensor.random([LEG, LEG.dual()], dtype=np.finfo(dtype).dtype, seed=1)
    value, vector, residual = hs.lanczos(operator, start, steps=100, tolerance=1e-9)
    rounding = 100 * np.finfo(dtype).eps * abs(lowest)
    assert value == pytest.approx(lowest, abs=rounding)
    assert vector.norm() == pytest.approx(1, abs=rounding)
    assert (operator(vector) - value * vector).norm() == pytest.approx(residual, abs=rounding)
    assert residual <= max(1e-9, rounding)


def test_lanczos_makes_so_many_products_and_fills_missing_blocks(device):
    operator, _ = operator_and_matrix(float, device)
    start = hs.BlockTensor.from_blocks({(1, 1): np.ones((9, 9))}, [LEG, LEG.dual()])
    seen = []
    value = hs.lanczos(lambda x: seen.append(x) or operator(x), start, steps=6)[0]
    assert [len(each.blocks()) for each in seen] == [3] * 6
    basis = np.array([each.to_dense().ravel() for each in seen])
    images = np.array([operator(each).to_dense().ravel() for each in seen])
    assert basis @ basis.T == pytest.approx(np.eye(6), abs=1e-13)
    assert value == pytest.approx(np.linalg.eigvalsh(basis @ images.T)[0])


def test_lanczos_stops_when_the_space_is_used_up(device):
    h, start = np.diag([3.0, -1.0, 2.0]), hs.BlockTensor.from_blocks({(0,): np.ones(3)})
    value, vector, _ = hs.lanczos(lambda x: hs.contract("ab,b->a", h, x, device=device), start, 50)
    assert (value, *vector.to_dense()) == pytest.approx((-1, 0, 1, 0), abs=1e-14)


@pytest.mark.parametrize(
    ("operator", "factor", "steps", "cause"),
    [
        (lambda x: x, 0, 5, "not zero"),
        (lambda x: x, np.nan, 5, "must be finite"),
        (lambda x: x * np.nan, 1, 5, "NaN"),
        (lambda x: x.conj(), 1, 5, "keep the legs"),
        (lambda x: x, 1, 0, "steps"),
    ],
)
def test_lanczos_refuses(device, operator, factor, steps, cause):
    start = hs.put(hs.BlockTensor.random([LEG, LEG.dual()], seed=0), device)
    with pytest.raises(hs.InputError, match=cause):
        hs.lanczos(operator, start * factor, steps)


@pytest.mark.parametrize(
    ("cpu_rate", "gpu_fixed_s", "gpu_rate"),
    [(7e9, 1.6e-4, 3e11), (7e8, 1e-4, 3e11), (3e10, 3e-4, 1e11), (1e10, 2e-4, 3e9)],
)
@pytest.mark.parametrize("plateau", [1e4, 2e5, 1e6, 5e6, 1e8, 1e10])
def test_a_race_ends_near_the_better_side(cpu_rate, gpu_fixed_s, gpu_rate, plateau):
    race, rng = Race(16), np.random.default_rng(0)
    spent_s, best_s = [], []
    for work in (*np.geomspace(1e3, plateau, 30), *plateau * rng.uniform(0.9, 1.1, 300)):
        times = {"cpu": 1e-4 + work / cpu_rate, "gpu": gpu_fixed_s + work / gpu_rate}
        side, noise = race.choose(work), rng.choice([1, 1.05, 1.2, 20], p=[0.4, 0.4, 0.18, 0.02])
        race.observe(side, work, 20 * times[side] * noise, 20)
        spent_s.append(times[side]), best_s.append(min(times.values()))
    assert sum(spent_s) < 1.25 * sum(best_s) and sum(spent_s[-150:]) < 1.05 * sum(best_s[-150:])


def test_a_loop_keeps_to_a_forced_side_and_divides_its_time(device):
    loop, t = hs.Loop("test", device), hs.put(hs.BlockTensor.random([LEG, LEG.dual()]))
    with loop.step(1e3) as side:
        hs.compress(t, device=side)
        assert side == device
    assert loop.seconds["vectors"] == 0
    assert all(loop.seconds[kind] > 0 for kind in ("contraction", "factorisation", "python"))
    with pytest.raises(hs.InputError, match="multiply_adds"), loop.step(np.nan):
        pass


@pytest.mark.gpu
def test_tensors_leave_a_gpu_only_for_want_of_room():
    plain = hs.BlockTensor.random([LEG, LEG.dual()], seed=0)
    loop, t = hs.Loop("room"), 2 * hs.put(plain, "gpu")
    with loop.step(1e12) as side:
        assert side == "gpu"
        loop.make_room(1000, [t])
        assert t.devices == ("gpu0",)
        loop.make_room(2**60, [None, t])
    assert t.devices == ("host",) and np.array_equal(t.to_dense(), 2 * plain.to_dense())


@pytest.mark.gpu
def test_a_forced_side_runs_there_wherever_its_operands_lie():
    plain = hs.BlockTensor.random([leg := hs.Leg([0, 1], [11, 13]), leg.dual()], seed=0)
    for side in ("gpu", "cpu"):
        for t in (hs.put(plain), hs.put(plain, "gpu"), 1 * hs.put(plain, "gpu")):
            found = hs.contract("ab,bc->ac", t, t, device=side)
            assert found.devices == ("gpu0" if side == "gpu" else "host",)
            assert found.to_dense() == pytest.approx(plain.to_dense() @ plain.to_dense())
