"""Random contractions for the property tests."""

import string
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", ">f8"),
]
FLOATS = ["float32", "float64", "complex64", "complex128"]


@dataclass
class Case:
    equation: str
    operands: list

    def __repr__(self):
        layouts = [(x.shape, x.strides, x.dtype.str) for x in self.operands]
        return f"Case({self.equation!r}, {layouts})"

    def expected(self):
        """numpy.einsum, in double precision for floats, and the scale of its rounding errors."""
        dtype = np.result_type(*self.operands)
        if dtype.kind not in "fc":
            return np.einsum(self.equation, *[x.astype(dtype) for x in self.operands]), 0
        wide = [x.astype(np.result_type(dtype, "float64")) for x in self.operands]
        optimize = len(wide) > 2 and "greedy"
        bound = np.einsum(self.equation, *map(np.abs, wide), optimize=optimize)
        value = np.einsum(self.equation, *wide, optimize=optimize)
        # Rounding errors cancel in a sum of random terms, but add up where a broadcast repeats one.
        repeats = max(x.size // max(np.unique(x).size, 1) for x in self.operands)
        summing = min(repeats, 2000) * np.finfo(np.result_type(dtype, "float32")).eps
        return value, (20 * np.finfo(dtype).eps + summing) * bound + np.finfo(dtype).tiny

    def check(self, result):
        value, tolerance = self.expected()
        assert result.dtype == np.result_type(*self.operands)
        assert result.shape == value.shape
        if value.dtype.kind in "fc":
            fits = np.abs(value) < np.finfo(result.dtype).max / 2
            assert np.all((np.abs(result - value) <= tolerance) | ~fits)
        else:
            np.testing.assert_array_equal(result, value)


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    real = rng.standard_normal(shape)
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real, dtype)


def strided(rng, shape, dtype):
    """Contiguous in some order of its axes, with gaps, reversed or broadcast along some."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    plain = rng.random() < 0.6
    steps = [1 if plain else rng.choice([1, 1, 1, 2, -1, 0]) for _ in shape]
    pads = [0 if plain else rng.integers(2) for _ in shape]
    stored = [n * abs(step) + pad if step else 1 for n, step, pad in zip(shape, steps, pads)]
    base = values(rng, [stored[i] for i in order], dtype).transpose(np.argsort(order))
    view = base[(*(slice(None, None, step or 1) for step in steps), ...)]
    view = view[(*(slice(n) for n in shape), ...)]
    return np.broadcast_to(view, shape) if 0 in steps else view


@st.composite
def small_cases(draw):
    """Everything that einsum allows, on tiny operands."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    letters = "abcDEf"[: draw(st.integers(1, 6))]
    sizes = {
        x: rng.choice([0, 1, 2, 3, 4, 5], p=[0.02, 0.14, 0.3, 0.3, 0.14, 0.1]) for x in letters
    }
    hidden = draw(st.lists(st.integers(1, 3), max_size=2))
    dtypes = draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2))
    terms, operands = [], []
    for _ in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from(letters), max_size=4))
        own = {x: 1 if rng.random() < 0.1 else sizes[x] for x in letters}
        shape = [own[x] for x in labels]
        if hidden and draw(st.booleans()):
            at = rng.integers(len(labels) + 1)
            tail = hidden[rng.integers(len(hidden) + 1) :]
            shape[at:at] = [1 if rng.random() < 0.2 else n for n in tail]
            labels.insert(at, "...")
        terms.append("".join(labels))
        operands.append(strided(rng, shape, rng.choice(dtypes)))
    equation = ",".join(terms)
    if draw(st.booleans()):
        output = [x for x in rng.permutation(list(letters)) if x in equation and rng.random() < 0.5]
        if "..." in equation:
            output.insert(rng.integers(len(output) + 1), "...")
        equation += "->" + "".join(output)
    return Case(equation, operands)


@st.composite
def blas_cases(draw):
    """Steps large enough for BLAS, tiled permutations, threads and split sums."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.sampled_from([1, 2, 2, 2, 3, 4]))
    dtypes = draw(
        st.lists(st.sampled_from([*FLOATS * 3, "int16", "int64"]), min_size=1, max_size=2)
    )
    sizes, terms, output = {}, [[] for _ in range(count)], []
    for letter in string.ascii_letters[:24]:
        size = int(rng.choice([2, 2, 3, 4, 5, 8, 13, 16, 33, 70]))
        arrays = [
            terms[i] for i in rng.permutation(count)[: rng.choice([1, 2, 3], p=[0.5, 0.45, 0.05])]
        ]
        if rng.random() < (0.9 if len(arrays) == 1 < count else 0.15 if count > 1 else 0.6):
            arrays.append(output)
        fits = all(size * np.prod([sizes[x] for x in each]) <= 120_000 for each in arrays)
        if fits and size * np.prod([*sizes.values()]) <= 3e6:
            sizes[letter] = size
            for each in arrays:
                each.insert(rng.integers(len(each) + 1), letter)
    operands = [strided(rng, [sizes[x] for x in term], rng.choice(dtypes)) for term in terms]
    return Case(",".join(map("".join, terms)) + "->" + "".join(output), operands)
