"""How the CPU's engine takes shortcuts: when it compiles, in pieces, and in the example."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from block_strategies import random_values
from test_batch_kernels import TEAM, problem_of
from test_gradients import check_slopes

import hybridsched as hs
from hybridsched.backends import native
from hybridsched.backends.cpu import batches
from hybridsched.backends.cpu.compiling import Savings
from hybridsched.backends.cpu.engine import CpuEngine
from hybridsched.backends.host_memory import HostPool
from hybridsched.cost import batches as cost
from hybridsched.cost.operation import ON_HOST, Operand
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.model.program import Address, Shortcut
from hybridsched.runtime.arrays import element_strides

pytestmark = pytest.mark.skipif(not native.host_vectors(), reason="generated code is forbidden")


@pytest.fixture
def runs(monkeypatch):
    """Has an item for each run of a compiled batch, which is predicted to take no time."""
    seen, run = [], batches.CompiledBatch.__call__
    monkeypatch.setattr(batches.CompiledBatch, "__call__", lambda *x: seen.append(run(*x)))
    batches._savings_for.cache_clear()
    monkeypatch.setattr(cost, "compiled_s", lambda problem, _: 1e-9 if problem.batch else math.inf)
    return seen


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("equation", "sizes", "budget", "dtype"),
    [
        ("eij,ejk->eik", (4001, 3, 4, 5), 2**30, "float64"),
        ("eij,ejk->eik", (4001, 3, 4, 5), 2**18, "float32"),
        ("eijk,ai,bj,ck->eabc", (401, 4, 4, 4, 5, 5, 5), 2**30, "float64"),
        ("eijk,ai,bj,ck->eabc", (401, 4, 4, 4, 4, 4, 4), 2**18, "float32"),
        ("eij,jk,kl,feil->f", (2001, 4, 4, 4, 4, 30), 2**18, "float32"),
    ],
)
def test_routines_with_shortcuts_agree_with_einsum(
    runs, equation, sizes, budget, dtype, adds, monkeypatch
):
    rng, terms = np.random.default_rng(0), equation.replace("->", ",").split(",")
    extents = dict(zip(dict.fromkeys("".join(terms)), sizes))
    *operands, out = [rng.integers(-2, 3, [extents[x] for x in term]) * 1.0 for term in terms]
    operands[0] = operands[0].astype(dtype)
    expected = np.einsum(equation, *operands, optimize=True) + adds * out
    work = replace(
        hs.plan(equation, *operands, optimize="none", device="cpu")._call._work, adds=adds
    )
    arrays = [*operands, out]
    layouts = [
        Operand(x.dtype, element_strides(x.shape, x.strides, x.dtype), ON_HOST) for x in arrays
    ]
    routine = work.routine(Device("cpu", NOMINAL_CPU, budget), tuple(layouts))
    assert bool(routine.cuts) == (budget < 2**30)
    engine = CpuEngine(2, HostPool(0))
    monkeypatch.setattr(Savings, "repay", lambda *_: True)
    engine.prepare(routine)(arrays, None)
    assert runs
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("compiled_s", "later"), [(0.001, "cccccc"), (0.009, "ccclll")])
def test_compiling_waits_until_it_pays_and_the_clock_has_the_last_word(
    monkeypatch, compiled_s, later
):
    arrays, ticks = [np.ones((50, 2, 2)) for _ in range(3)], []
    seconds = {"l": batches.PRODUCT_S / 3, "c": compiled_s}
    monkeypatch.setattr(batches, "perf_counter", lambda: sum(map(seconds.get, ticks)))
    monkeypatch.setattr(batches.CompiledBatch, "__call__", lambda *_: ticks.append("c"))
    batches._savings_for.cache_clear()
    problem, addresses = problem_of("eij,ejk->eik", arrays), tuple(map(Address, range(3)))
    shortcut = Shortcut(0, 1, problem, addresses, seconds["l"], 0.2 * seconds["l"])
    step = batches.ShortcutStep(shortcut, [lambda _: ticks.append("l")], False, TEAM, set())
    for _ in range(9):
        step(arrays)
    assert "".join(ticks) == "lll" + later


def test_the_finite_elements_integrate_polynomials_exactly(device):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "finite_elements.py"))
    box = example["Box"](6, 4, device)
    field = box.sample(lambda x, y, z: x * y**2 * z**4)
    assert np.vdot(field, box.apply_mass(field)) == pytest.approx(1 / 135, rel=1e-12)
    energy = 1 / 45 + 4 / 81 + 16 / 105
    assert np.vdot(field, box.apply_stiffness(field)) == pytest.approx(energy, rel=1e-11)
    assert example["lowest_eigenvalue"](box) == pytest.approx(3 * np.pi**2, rel=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_gate_on_scattered_qubits_has_a_compiled_gradient(runs, monkeypatch, dtype):
    """Its long sum is cut into short ones, for a kernel that follows any strides."""
    monkeypatch.setattr(Savings, "repay", lambda *_: True)
    equation, rng = "abcdefghijklmno,bgnxyz->axcdefyhijklmzo", np.random.default_rng(0)
    *operands, cotangent = (random_values(rng, [2] * n, dtype) for n in (15, 6, 15))
    operands[0] = np.flip(operands[0], 3)
    plan = hs.plan(equation, *operands, device="cpu")
    check_slopes(equation, operands, cotangent, plan.vjp(cotangent, *operands))
    assert all("compiled" in step.kernels for step in plan.report(gradients=True).steps)
    assert len(runs) == 2
