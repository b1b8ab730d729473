"""The lattice solvers, in this process and on workers that may die."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lattice_cases import FERMIONS, assert_close, case, matrix_of, noise, times

import hybridsched as hs
from hybridsched.apps import lattice

each_precision = pytest.mark.parametrize("precision", ["mixed", "double"])


@pytest.fixture(scope="module", params=[*FERMIONS])
def problem(request, device, gpu_problem):
    if device == "gpu" and gpu_problem:
        pytest.skip(gpu_problem)
    gauge, fermion, matrix = case(request.param)
    with lattice.Dirac(gauge, fermion, device=device, checkpoint_s=0) as dirac:
        yield dirac, matrix, noise(dirac.field_shape)


def residual(matrix, x, b):
    return np.linalg.norm(times(matrix, x) - b) / np.linalg.norm(b)


@each_precision
@pytest.mark.parametrize("method", ["cg", "bicgstab"])
def test_the_reported_residual_is_the_true_one(problem, method, precision):
    dirac, matrix, b = problem
    point = np.zeros_like(b)
    point.flat[-1] = 1
    for source, tolerance in ((b, 1e-4), (b, 1e-13), (point, 1e-10)):
        solution = dirac.solve(source, method=method, precision=precision, tolerance=tolerance)
        assert solution.residual == pytest.approx(residual(matrix, solution.x, source), 0.02, 0)
        assert solution.residual <= tolerance
        assert (solution.method, solution.restarts) == (method, 0)


def test_mixed_precision_keeps_its_directions(problem):
    dirac, _, b = problem
    mixed, double = (dirac.solve(b, method="cg", precision=x) for x in ("mixed", "double"))
    assert mixed.iterations <= 1.05 * double.iterations + 1


@each_precision
def test_shifted_systems(problem, precision):
    dirac, matrix, b = problem
    normal, shifts = matrix.conj().T @ matrix, [0.5, 0, 1e6, 0.5, 0.01]
    is_odd = np.indices(dirac.shape).sum(0) % 2
    for source in (b, (b.T * is_odd.T).T):
        solution = dirac.solve_shifted(source, shifts, precision=precision)
        errors = [times(normal, x) + shift * x - source for shift, x in zip(shifts, solution.x)]
        worst = max(map(np.linalg.norm, errors)) / np.linalg.norm(source)
        assert len(solution.x) == 5 and worst <= 1e-10
        assert solution.residual == pytest.approx(worst, 1e-3, 0)


def test_shifts_share_one_krylov_space(problem):
    dirac, _, b = problem
    one, many = (dirac.solve_shifted(b, x, precision="double") for x in ([0.1], [3, 0.1, 1, 0.2]))
    assert many.iterations <= one.iterations + 2


def test_guesses_zeros_and_extreme_scales(problem):
    dirac, _, b = problem
    x = dirac.solve(b, tolerance=1e-12).x
    assert dirac.solve(b, guess=x).iterations == 0
    assert_close(dirac.solve(b, guess=1e3 * b).x, x, 1e-8)
    for scale in (1e-200, 1e200):
        assert_close(dirac.solve(scale * b).x / scale, x, 1e-8)
    for nothing in (dirac.solve(0 * b, guess=x), dirac.solve_shifted(0 * b, [1, 2])):
        assert not nothing.x.any() and nothing.residual == nothing.iterations == 0


def test_no_convergence_is_an_error_that_keeps_the_work(problem):
    dirac, matrix, b = problem
    with pytest.raises(lattice.ConvergenceError, match="after 3 iterations the residual") as caught:
        dirac.solve(b, max_iterations=3)
    partial = caught.value.solution
    assert partial.residual == pytest.approx(residual(matrix, partial.x, b))
    assert residual(matrix, dirac.solve(b, guess=partial.x).x, b) <= 1e-10
    with pytest.raises(lattice.ConvergenceError, match="cg did not converge: after 2 "):
        dirac.solve_shifted(b, [0, 1], max_iterations=2)
    with pytest.raises(lattice.ConvergenceError, match="raise the iterations"):
        dirac.pion(max_iterations=1)


def test_a_tolerance_below_rounding_is_given_up_early(problem):
    dirac, _, b = problem
    with pytest.raises(lattice.ConvergenceError, match="rounding allows no less") as caught:
        dirac.solve(b, tolerance=1e-16)
    assert caught.value.solution.iterations < 2000 and caught.value.solution.residual < 1e-13


def test_cg_takes_over_where_bicgstab_fails(device):
    gauge, fermion = lattice.weak("4x4x4x4", strength=0.35, seed=1), lattice.Wilson(-1.6)
    with lattice.Dirac(gauge, fermion, device=device) as dirac:
        b = noise(dirac.field_shape)
        with pytest.raises(lattice.ConvergenceError, match="or use cg"):
            dirac.solve(b, method="bicgstab", max_iterations=1000)
        solution = dirac.solve(b)
    assert solution.method == "cg" and residual(matrix_of(gauge, fermion), solution.x, b) <= 1e-10


def test_a_singular_operator_does_not_converge(device):
    free = lattice.unit("2x2x2x2"), lattice.Wilson(0)
    with lattice.Dirac(*free, antiperiodic="", device=device) as dirac:
        for source in (np.ones(dirac.field_shape), noise(dirac.field_shape)):
            with pytest.raises(lattice.ConvergenceError, match="did not converge"):
                dirac.solve(source, max_iterations=700)


def test_a_monitor_sees_progress_and_may_stop_a_solve(problem):
    (dirac, matrix, b), seen = problem, []
    solution = dirac.solve(b, monitor=seen.append)
    counts = [each.iterations for each in seen]
    assert len(counts) > 2 and counts == sorted(counts) and counts[-1] < solution.iterations
    with pytest.raises(ZeroDivisionError):
        dirac.solve(b, monitor=lambda _: 1 / 0)
    with pytest.raises(hs.InputError, match="a monitor cannot use"):
        dirac.solve(b, monitor=lambda _: dirac.apply(b))
    assert residual(matrix, dirac.solve(b).x, b) <= 1e-10


def test_threads_take_turns(problem):
    dirac, matrix, b = problem
    sources = [b, b.conj(), 2j * b]
    with ThreadPoolExecutor(3) as pool:
        for solution, source in zip(pool.map(dirac.solve, sources), sources):
            assert residual(matrix, solution.x, source) <= 1e-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, b: d.solve(b[..., 0]), r"the source must have the shape \(2, 2, 2, 2, 4, 3\)"),
        (lambda d, b: d.solve(b * np.inf), "the source has .*inf"),
        (lambda d, b: d.solve(b, guess=0), "the guess must have the shape"),
        (lambda d, b: d.solve(b, method="gmres"), "method must be 'auto' or 'cg' or 'bicgstab'"),
        (lambda d, b: d.solve(b, tolerance=0), "tolerance must be a number"),
        (lambda d, b: d.solve(b, max_iterations=1.5), "max_iterations must be an integer"),
        (lambda d, b: d.solve(b, monitor=3), "monitor must be callable"),
        (lambda d, b: d.solve_shifted(b, []), "shifts must list 1 to 256"),
        (lambda d, b: d.solve_shifted(b, itertools.count()), "shifts must list 1 to 256"),
        (lambda d, b: d.solve_shifted(b, [-1]), "a shift must be a number from 0"),
        (lambda d, b: d.pion((0, 0, 0, 2)), "outside the lattice"),
        (lambda d, b: (d.close(), d.apply(b)), "is closed"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    dirac = lattice.Dirac(lattice.unit("2x2x2x2"), FERMIONS["wilson"])
    with dirac, pytest.raises(hs.InputError, match=message):
        call(dirac, noise(dirac.field_shape))


@pytest.mark.parametrize("name", FERMIONS)
def test_every_decomposition_on_workers_gives_the_one_domain_solution(name, cluster, kind):
    gauge, fermion = lattice.weak("4x4x4x8", strength=0.5, seed=2), FERMIONS[name]
    with lattice.Dirac(gauge, fermion, device="cpu") as whole:
        b = noise(whole.field_shape)
        expected, pion = whole.solve(b).x, whole.pion((1, 2, 3, 6)).correlator
        shifted = whole.solve_shifted(b, [1, 2]).x
    cuts = [(grid, None) for grid in itertools.product((1, 2), repeat=4)]
    for grid, members in [*cuts, ((1, 1, 1, 8), 4), ((2, 2, 2, 2), 16)]:
        options = {"grid": grid, "members": members, "cluster": cluster, "device": kind}
        with lattice.Dirac(gauge, fermion, **options) as dirac:
            assert len(set(dirac.devices)) == min(np.prod(grid), 2)
            assert_close(dirac.solve(b).x, expected, 1e-8)
            if grid == (1, 1, 2, 2):
                assert_close(dirac.solve_shifted(b, [1, 2]).x, shifted, 1e-8)
                np.testing.assert_allclose(dirac.pion((1, 2, 3, 6)).correlator, pion, 1e-9)


def test_a_solve_goes_on_from_its_checkpoint_when_a_worker_dies(kind, gpu_problem):
    if kind == "gpu" and gpu_problem:
        pytest.skip(gpu_problem)
    (gauge, fermion, matrix), seen = case("staggered"), []

    def kill_one():
        pids = cluster.client.run(os.getpid)
        names = {x["name"]: at for at, x in cluster.client.scheduler_info()["workers"].items()}
        os.kill(pids[names[dirac.devices[-1]]], signal.SIGKILL)

    def monitor(progress):
        if progress.residual < 1e-5 and not any(each.residual < 1e-5 for each in seen):
            kill_one()
        seen.append(progress)

    options = {"grid": "1x1x2x2", "checkpoint_s": 0, "device": kind}
    with (
        hs.Cluster(3, 0) if kind == "cpu" else hs.Cluster(0, [0, 0, 0]) as cluster,
        lattice.Dirac(gauge, fermion, cluster=cluster, **options) as dirac,
    ):
        b = noise(dirac.field_shape)
        undisturbed, solution = dirac.solve(b), dirac.solve(b, monitor=monitor)
        assert solution.restarts == 1 and residual(matrix, solution.x, b) <= 1e-10
        before, after = next(x for x in itertools.pairwise(seen) if x[1].restarts)
        assert (after.residual, after.iterations) == (before.residual, before.iterations)
        assert solution.iterations < 1.2 * undisturbed.iterations

        kill_one()  # while it is idle, which leaves both members to one worker
        assert_close(dirac.apply(b), times(matrix, b))
        assert len(dirac.devices) == 2 and len(set(dirac.devices)) == 1
        cluster.close()
        with pytest.raises(hs.ClusterError, match="closed"):
            dirac.solve(b)
