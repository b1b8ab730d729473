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
    [(2e9, 3e-3, 5e10), (2e8, 2e-3, 3e11), (2e10, 9e-3, 1e11), (3e9, 3e-3, 2e9)],
)
def test_a_race_ends_near_the_better_side_of_every_step(cpu_rate, gpu_fixed_s, gpu_rate):
    race, rng, side = Race(16), np.random.default_rng(0), "cpu"
    ramp = np.geomspace(1e3, 1e9, 25)
    spent_s = best_s = 0.0
    for work in np.tile([*ramp, *[1e9] * 10, *ramp[::-1]], 40):
        times = {"cpu": 1.5e-3 + work / cpu_rate, "gpu": gpu_fixed_s + work / gpu_rate}
        side = race.choose(work, side, True)
        race.observe(
            side, work, times[side] * rng.choice([1, 1.05, 1.2, 20], p=[0.4, 0.4, 0.18, 0.02])
        )
        spent_s, best_s = spent_s + times[side], best_s + min(times.values())
    assert spent_s < 1.05 * best_s


def test_a_loop_counts_its_steps_and_their_time(device):
    loop, t = hs.Loop("test", device), hs.put(hs.BlockTensor.random([LEG, LEG.dual()]))
    for _ in range(3):
        with loop.step(1e3) as side:
            hs.compress(t, device=side)
    assert side == device and loop.steps == {"cpu": 0, "gpu": 0} | {device: 3}
    assert [kind for kind, seconds in loop.seconds.items() if not seconds > 0] in (
        ["vectors"],
        ["vectors", "planning"],
    )
    with pytest.raises(hs.InputError, match="multiply_adds"), loop.step(np.nan):
        pass
