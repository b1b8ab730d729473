"""Every family of generated kernels against einsum, for each kind of card."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_cases import FAMILIES, RATES, SHARED_BYTES, draw

from hybridsched.backends.gpu import generator
from hybridsched.model.problems import Problem, fused_axes
from hybridsched.model.tilings import Chip
from hybridsched.planning.kernels.shortlist import shortlist
from hybridsched.runtime.machine import this_machine

EXAMPLES = int(os.environ.get("HYBRIDSCHED_TEST_EXAMPLES", "100")) // 25 or 1


@pytest.mark.gpu
@pytest.mark.parametrize("tensor_cores", SHARED_BYTES)
@pytest.mark.parametrize("family", FAMILIES)
def test_against_einsum(family, tensor_cores):
    import cupy

    from hybridsched.backends.gpu import block_source, generated

    card = this_machine().gpu("gpu0").card
    if block_source.tensor_cores(card.capability) < tensor_cores:
        pytest.skip("this card lacks those tensor cores")
    seeds = range(tensor_cores, tensor_cores + EXAMPLES)
    cases = [draw(family, dtype, tensor_cores, seed) for dtype in "dDfF" for seed in seeds]
    sources = [generator.render(x.problem, x.tiling, tensor_cores) for x in cases]
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(generated.Compiler.of(card).compile, sources))
    for case, source, binary in zip(cases, sources, binaries):
        *_, output = case.arrays
        output.values[...] = np.nan
        wholes = [cupy.asarray(each.whole) for each in case.arrays]
        addresses = [x.data.ptr + each.start for x, each in zip(wholes, case.arrays)]
        cupy.cuda.runtime.deviceSynchronize()
        for times in (1, 2):  # written, and then added to
            with card.current():
                kernel = generated.GeneratedKernel(card, case.problem, source, binary)
                kernel(card.compute.stream.ptr, addresses, times > 1)
                card.compute.stream.synchronize()
            output.whole[...] = wholes[-1].get()
            error = np.linalg.norm(output.values - times * case.expected)
            tolerance = 1e-13 if case.problem.dtype.char in "dD" else 2e-5
            assert error <= tolerance * np.linalg.norm(case.expected), (case.text, case.tiling)
            assert np.isfinite(output.whole).sum() == output.values.size, (case.text, case.tiling)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize(
    ("tensor_cores", "families"),
    [(0, "direct:f split:D chain:F"), (80, "staged:F"), (90, "persistent:d summed:D batch:d")],
)
def test_kernels_compile(tensor_cores, families, tmp_path):
    for family, dtype in (each.split(":") for each in families.split()):
        case = draw(family, dtype, tensor_cores, seed=0)
        (tmp_path / "k.cu").write_text(
            generator.render(case.problem, case.tiling, tensor_cores).text
        )
        architecture = f"-arch=sm_{tensor_cores or 75}"
        subprocess.run(["nvcc", architecture, "-ptx", "k.cu"], cwd=tmp_path, check=True)
        subprocess.run(["nvcc", architecture, "-cubin", "k.ptx"], cwd=tmp_path, check=True)
        code = (tmp_path / "k.ptx").read_text()
        assert ("cp.async" in code) == bool(tensor_cores)
        assert ("mma.sync" in code) == (tensor_cores > 0 and family not in ("batch", "chain"))


@pytest.mark.parametrize("tensor_cores", SHARED_BYTES)
@pytest.mark.parametrize(
    ("equation", "extents", "dtype"),
    [
        ("aged,cbfg->fedcba", (23, 17, 16, 25, 13, 19, 24), "d"),
        ("dac,bcd->ba", (312, 295, 311, 314), "D"),
        ("zab,zbc->zac", (31, 32, 29, 10**5), "D"),
        ("ab,bc->ac", (70_000, 3, 70_000), "f"),
    ],
)
def test_shortlists_fit_the_card(equation, extents, dtype, tensor_cores):
    terms = equation.replace("->", ",").split(",")
    sizes = dict(zip(sorted(set("".join(terms))), extents))
    layouts = [
        {x: int(np.prod([sizes[y] for y in term[i + 1 :]])) for i, x in enumerate(term)}
        for term in terms
    ]
    problem = Problem(np.dtype(dtype), fused_axes(layouts, sizes))
    chip = Chip(100, SHARED_BYTES[tensor_cores], tensor_cores, 2**25)
    tilings = shortlist(problem, chip, RATES, 6)
    assert len(set(tilings)) == 6
    for tiling in tilings:
        source = generator.render(problem, tiling, tensor_cores)
        assert source.shared_bytes <= chip.shared_bytes
        assert ("INDEX long long" in source.text) == (extents[0] == 70_000)
        parts = getattr(tiling, "splits", 1)
        assert parts == 1 or parts * 16 * problem.volume(problem.axes_of(-1)) <= 2**25
