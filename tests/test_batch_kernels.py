"""The CPU's compiled kernels for batches, against einsum, for every width of vector."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hybridsched.backends import native
from hybridsched.backends.cpu import batches
from hybridsched.backends.cpu.batch_source import BatchKernel, render
from hybridsched.backends.threads import Team
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.entries import AVX2, AVX512, NEON
from hybridsched.model.entry_stages import plan_sweeps
from hybridsched.model.problems import Problem, fused_axes

pytestmark = pytest.mark.skipif(not native.host_vectors(), reason="generated code is forbidden")

TEAM = Team(3, "test")
EQUATIONS = (
    "eij,ejk->eik",
    "efij,fjk->efik",
    "eij,jk->eik",
    "eij,ej->ei",
    "ei,ei->e",
    "e,e->e",
    "ei,ej->eij",
    "eijk,ejkl->eil",
    "eijk,ai,bj,ck->eabc",
    "ij,jk,ekl->eil",
    "eij,ai,eaj,bj->eab",
)


def guarded(nbytes, at_end):
    """Bytes next to a page that may be neither read nor written."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (nbytes // page + 3) * page), np.uint8)
    for start in (0, len(memory) - page):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[-page - nbytes : -page] if at_end else memory[page : page + nbytes]


def laid_out(rng, shape, dtype, style):
    """An array of small integers, and the memory under it, which is NaN in any gaps."""
    order = list(range(len(shape)))
    if style == "batch innermost":
        order = order[1:] + order[:1]
    elif style != "plain":
        rng.shuffle(order)
    steps = [rng.choice([1, 1, 2, -1]) if style == "strided" else 1 for _ in shape]
    outer = [(shape[axis] - 1) * abs(step) + 1 for axis, step in zip(order, steps)]
    memory = guarded(math.prod(outer) * dtype.itemsize, rng.random() < 0.7).view(dtype)
    memory[:] = np.nan
    array = memory.reshape(outer)[tuple(slice(None, None, x) for x in steps)]
    array = array.transpose(np.argsort(order))
    array[...] = rng.integers(-2, 3, shape) + (
        1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else 0
    )
    return array, memory


def problem_of(equation, arrays):
    """Contracted from left to right."""
    terms = equation.replace("->", ",").split(",")
    sizes = {ord(x): n for term, array in zip(terms, arrays) for x, n in zip(term, array.shape)}
    layouts = [
        {ord(x): stride // array.itemsize for x, stride in zip(term, array.strides)}
        for term, array in zip(terms, arrays)
    ]
    count = len(terms) - 1
    steps = ((0, 1), *[(count + i, i + 2) for i in range(count - 2)])
    return Problem(arrays[0].dtype, fused_axes(layouts, sizes), steps)


def run(equation, arrays, adds=False, vectors=AVX512):
    batch = batches.CompiledBatch(problem_of(equation, arrays), adds, vectors, TEAM)
    batch([each.ctypes.data for each in arrays], on_blas_threads=False)
    return batch


@settings(max_examples=settings().max_examples * 3 // 4)
@given(st.integers(0, 2**32))
def test_any_batch_agrees_with_einsum_and_keeps_within_its_arrays(seed):
    rng = np.random.default_rng(seed)
    equation, dtype = rng.choice(EQUATIONS), BLAS_DTYPES[rng.integers(4)]
    terms = equation.replace("->", ",").split(",")
    extents = (1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32)[: 13 if len(set(equation)) < 9 else 6]
    sizes = {x: int(rng.choice(extents)) for x in sorted(set(equation))}
    sizes["e"] = int(rng.choice([2, 37, 64, 211]))
    styles = ["plain", "batch innermost", "shuffled", "strided"]
    styles = styles if rng.random() < 0.4 else [rng.choice(styles[:2])]
    made = [laid_out(rng, [sizes[x] for x in term], dtype, rng.choice(styles)) for term in terms]
    *operands, out = arrays = [array for array, _ in made]
    assume(problem_of(equation, arrays).batch)
    adds, gaps = rng.random() < 0.3, np.isnan(made[-1][1])
    expected = np.einsum(equation, *operands, optimize=True) + (out if adds else 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "STREAMED_BYTES", rng.choice([0, 0, 2**40]))
        patch.setattr(batches, "_CYCLES_PER_THREAD", rng.choice([1, 2**40]))
        assert run(equation, arrays, adds, (AVX512, AVX2, NEON)[rng.integers(3)]).launches
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.isnan(made[-1][1]), gaps)


@pytest.mark.parametrize("vectors", [AVX512, AVX2, NEON])
@pytest.mark.parametrize("step", [1, 2, 4, 8])
@pytest.mark.parametrize("equation", ["efw,ew->efw", "efw,ef->ew"])
def test_overlapping_windows(equation, step, vectors):
    rng = np.random.default_rng(step)
    windows = np.lib.stride_tricks.sliding_window_view(rng.random((37, 19 + 5 * step)), 19, axis=1)
    operands = windows[:, ::step], rng.random((37, 19 if equation[5] == "w" else 6))
    expected = np.einsum(equation, *operands)
    out = np.empty(expected.shape)
    assert run(equation, [*operands, out], vectors=vectors).launches
    np.testing.assert_allclose(out, expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("equation", "shapes", "style"),
    [
        ("eij,ejk->eik", [(41, 3, 5), (41, 5, 7), (41, 3, 7)], "plain"),
        ("eij,ejk->eik", [(41, 3, 2), (41, 2, 3), (41, 3, 3)], "batch innermost"),
        ("eij,ai,bj->eab", [(41, 3, 3), (5, 3), (5, 3), (41, 5, 5)], "plain"),
    ],
)
def test_nan_and_infinity_stay_in_their_entries(equation, shapes, style):
    rng = np.random.default_rng(0)
    *operands, out = arrays = [laid_out(rng, x, np.dtype(float), style)[0] for x in shapes]
    for each in operands:
        each[...] = abs(each) + 1
    operands[0][4, -1, -1], operands[0][7, 0, 0], operands[0][40, 1, 1] = np.nan, np.inf, -np.inf
    run(equation, arrays)
    np.testing.assert_array_equal(out, np.einsum(equation, *operands))


@pytest.mark.parametrize(
    ("triple", "processor", "vectors", "wanted"),
    [
        ("x86_64-linux-gnu", "haswell", AVX2, ("vfmadd", "vmovnt", "prefetcht1")),
        ("aarch64-linux-gnu", "neoverse-n1", NEON, ("fmla", "stnp", "prfm")),
    ],
)
def test_kernels_compile_for_other_processors(triple, processor, vectors, wanted):
    from llvmlite import binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(processor)
    except RuntimeError as error:
        pytest.skip(str(error))
    problem = problem_of("eij,ejk->eik", [np.empty((9, 3, 3), np.float32)] * 3)
    text = render(BatchKernel(plan_sweeps(problem, vectors)[0].entry, vectors, False, True))
    assembly = machine.emit_assembly(llvm.parse_assembly(text))
    assert [each for each in wanted if each not in assembly] == []
