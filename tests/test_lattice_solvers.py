"""The lattice solvers, in this process and on workers that may die."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import lattice_reference as reference
import numpy as np
import pytest
from lattice_cases import FERMIONS, assert_close, case, matrix_of, noise, times

import hybridsched as hs
from hybridsched.apps import lattice

each_precision = pytest.mark.parametrize("precision", ["half", "mixed", "double"])
LOW = [
    ("cpu", "mixed"),
    *(pytest.param("gpu", x, marks=pytest.mark.gpu) for x in ("half", "mixed")),
]
each_low_precision = pytest.mark.parametrize(("where", "precision"), LOW)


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
        true = residual(matrix, solution.x, source)
        assert solution.residual == pytest.approx(true, 0.02, 5e-16)
        assert solution.residual <= tolerance
        assert (solution.method, solution.restarts) == (method, 0)


def test_mixed_precision_keeps_its_directions(problem):
    dirac, _, b = problem
    *lower, double = (dirac.solve(b, method="cg", precision=x) for x in ("half", "mixed", "double"))
    assert max(each.iterations for each in lower) <= 1.05 * double.iterations + 1


@each_precision
def test_a_solve_repeats_its_bits(problem, precision):
    dirac, _, b = problem
    first = dirac.solve(b, precision=precision).x
    dirac.solve(b, precision=precision, tolerance=0.1)
    np.testing.assert_array_equal(dirac.solve(b, precision=precision).x, first)


def test_half_precision_keeps_each_sites_size(problem):
    dirac, _, b = problem
    sizes = 10.0 ** np.linspace(-25, 25, dirac.shape[0])
    field = (b.T * sizes).T
    for found, expected in zip(dirac.hop(field, 0, precision="half"), field):
        assert_close(found.astype(complex), expected, 2e-4)
    assert not dirac.hop(0 * b, precision="half").any()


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
    one, many = (dirac.solve_shifted(b, x) for x in ([0.1], [3, 0.1, 1, 0.2]))
    assert many.iterations <= one.iterations + 2


def test_guesses_zeros_and_extreme_scales(problem):
    dirac, _, b = problem
    x = dirac.solve(b, tolerance=1e-12).x
    assert dirac.solve(b, guess=x).iterations == 0
    assert_close(dirac.solve(b, guess=1e3 * b).x, x, 1e-8)
    for scale in (1e-310, 1e-200, 1e200):
        assert_close((dirac.solve(scale * b).x.view(float) / scale).view(complex), x, 1e-8)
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


@each_low_precision
@pytest.mark.parametrize(("mass", "site"), [(1e-3, 0), (1e-6, 1)])
def test_light_staggered_quarks_get_past_the_schur_complements_rounding(
    mass, site, where, precision
):
    gauge, fermion = lattice.random("4x4x2x4", seed=1), lattice.Staggered(mass)
    with lattice.Dirac(gauge, fermion, device=where) as dirac:
        b = np.zeros(dirac.field_shape)
        b[site, 0, 0, 0, 0] = 1
        solution = dirac.solve(b, tolerance=1e-13, precision=precision)
    assert residual(matrix_of(gauge, fermion), solution.x, b) <= 1.1e-13


@each_low_precision
@pytest.mark.parametrize(("mass", "tolerance"), [(1, 1e-12), (30, 1e-12), (1, 1e-8)])
def test_far_time_slices_are_accurate_however_small(mass, tolerance, where, precision):
    members = 1 if precision == "half" else 2  # alone, a GPU runs ahead of its sums
    shape, options = (2, 2, 2, 96), {"grid": "1x1x2x3", "members": members, "device": where}
    with lattice.Dirac(lattice.unit(shape), lattice.Wilson(mass), **options) as dirac:
        found = dirac.pion((1, 0, 0, 5), tolerance=tolerance, precision=precision).correlator
    expected = reference.free_wilson_pion(shape, mass)
    assert expected.min() < 1e-28
    np.testing.assert_allclose(found, np.roll(expected, 5), 1e5 * tolerance)


def test_running_out_of_memory_is_our_error(monkeypatch):
    monkeypatch.setattr("hybridsched.apps.lattice.part.Part.new", lambda *_: np.empty(2**57))
    dirac = lattice.Dirac(lattice.unit("2x2x2x2"), FERMIONS["wilson"], device="cpu")
    with dirac, pytest.raises(hs.MemoryLimitError, match="ran out of memory"):
        dirac.pion()


@each_low_precision
def test_cg_takes_over_where_bicgstab_fails(where, precision):
    gauge, fermion = lattice.weak("4x4x4x4", strength=0.35, seed=1), lattice.Wilson(-2.5)
    with lattice.Dirac(gauge, fermion, device=where) as dirac:
        b = noise(dirac.field_shape)
        with pytest.raises(lattice.ConvergenceError, match="or use cg"):
            dirac.solve(b, method="bicgstab", max_iterations=1000, precision=precision)
        solution = dirac.solve(b, precision=precision)
    assert solution.method == "cg" and residual(matrix_of(gauge, fermion), solution.x, b) <= 1e-10


@each_low_precision
def test_a_singular_operator_does_not_converge(where, precision):
    free = lattice.unit("2x2x2x2"), lattice.Wilson(0)
    with lattice.Dirac(*free, antiperiodic="", device=where) as dirac:
        for source in (np.ones(dirac.field_shape), noise(dirac.field_shape)):
            with pytest.raises(lattice.ConvergenceError, match="did not converge"):
                dirac.solve(source, max_iterations=700, precision=precision)


def test_a_monitor_sees_progress_and_may_stop_a_solve(problem):
    (dirac, matrix, b), seen = problem, []
    solution = dirac.solve(b, monitor=seen.append)
    counts = [each.iterations for each in seen]
    assert len(counts) > 2 and counts == sorted(counts) and counts[-1] < solution.iterations
    assert dirac.checkpoint is None
    with pytest.raises(ZeroDivisionError):
        dirac.solve(b, monitor=lambda progress: 1 / (progress.iterations != counts[2]))
    assert residual(matrix, dirac.checkpoint, b) == pytest.approx(seen[2].residual, 1e-6)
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


@pytest.fixture(scope="module")
def mortal(kind, gpu_problem):
    """Each test that follows costs it a worker."""
    if kind == "gpu" and gpu_problem:
        pytest.skip(gpu_problem)
    with hs.Cluster(4, 0) if kind == "cpu" else hs.Cluster(0, [0] * 4) as cluster:
        yield cluster


def kill(cluster, name):
    pids, workers = cluster.client.run(os.getpid), cluster.client.scheduler_info()["workers"]
    os.kill(next(pids[at] for at, x in workers.items() if x["name"] == name), signal.SIGKILL)


def killing(cluster, dirac, is_time, seen):
    def monitor(progress):
        if is_time(progress) and not any(map(is_time, seen)):
            kill(cluster, dirac.devices[-1])
        seen.append(progress)

    return monitor


def test_a_solve_goes_on_from_its_checkpoint_when_a_worker_dies(mortal):
    (gauge, fermion, matrix), seen = case("staggered"), []
    with lattice.Dirac(gauge, fermion, grid="1x1x2x2", checkpoint_s=0, cluster=mortal) as dirac:
        b, monitor = (
            noise(dirac.field_shape),
            killing(mortal, dirac, lambda x: x.residual < 1e-5, seen),
        )
        undisturbed, solution = dirac.solve(b), dirac.solve(b, monitor=monitor)
    assert solution.restarts == 1 and residual(matrix, solution.x, b) <= 1e-10
    before, after = next(x for x in itertools.pairwise(seen) if x[1].restarts)
    assert after.residual == pytest.approx(before.residual, 1e-6)
    assert after.iterations == before.iterations
    assert solution.iterations < 1.2 * undisturbed.iterations


def test_shifts_keep_their_krylov_space_when_a_worker_dies(mortal):
    gauge, fermion, shifts = case("staggered")[0], lattice.Staggered(0.02), [0, 1e-4, 1e-3, 1]
    with lattice.Dirac(gauge, fermion, grid="1x1x1x2", checkpoint_s=0, cluster=mortal) as dirac:
        b, monitor = noise(dirac.field_shape), killing(mortal, dirac, lambda _: True, [])
        undisturbed = dirac.solve_shifted(b, shifts)
        solution = dirac.solve_shifted(b, shifts, monitor=monitor)
    assert solution.restarts == 1 and 400 < solution.iterations <= undisturbed.iterations + 4
    assert_close(solution.x, undisturbed.x, 1e-10)


def test_a_death_at_the_start_is_survived_and_that_of_all_leaves_the_checkpoint(
    mortal, monkeypatch
):
    (gauge, fermion, matrix), decompose, seen = case("wilson"), hs.decompose, []

    def with_a_death(*arguments, **keywords):
        chosen = decompose(*arguments, **keywords)
        os.kill(min(mortal.client.run(os.getpid).values()), signal.SIGKILL)
        return chosen

    monkeypatch.setattr(hs, "decompose", with_a_death)
    monkeypatch.setattr("hybridsched.runtime.groups.group._RESTARTING_S", 0.5)
    with lattice.Dirac(gauge, fermion, grid="2x1x1x1", checkpoint_s=0, cluster=mortal) as dirac:
        b = noise(dirac.field_shape)
        assert_close(dirac.apply(b), times(matrix, b))

        def kill_all(progress):
            seen.append(progress)
            for pid in mortal.client.run(os.getpid).values() if progress.iterations else ():
                os.kill(pid, signal.SIGKILL)

        with pytest.raises(hs.ClusterError, match=r"(lost|gone|ended).*could not restart"):
            dirac.solve(b, monitor=kill_all)
    assert residual(matrix, dirac.checkpoint, b) == pytest.approx(seen[-1].residual, 1e-6)
