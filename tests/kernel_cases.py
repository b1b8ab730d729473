"""Random problems for each family of generated kernels, with their values by `numpy.einsum`."""

import itertools
import math
import random
import string
from dataclasses import dataclass

import numpy as np

from hybridsched.cost.tilings import Rates
from hybridsched.model.problems import Problem, fused_axes
from hybridsched.model.tilings import Chip
from hybridsched.planning.kernels import fused, tiled

EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 24, 31, 40, 67, 130)
SHARED_BYTES = {90: 227 * 1024, 80: 163 * 1024, 0: 64 * 1024}
RATES = Rates(3e13, 3e12)
FAMILIES = {
    "direct": ("pair", tiled, lambda x, _: not x.staged and x.splits == 1),
    "staged": ("pair", tiled, lambda x, _: x.staged and x.splits == 1),
    "persistent": ("pair", tiled, lambda x, tiles: x.blocks < tiles),
    "split": ("pair", tiled, lambda x, _: x.splits > 1),
    "summed": ("sum", tiled, lambda *_: True),
    "batch": ("pair", fused, lambda *_: True),
    "chain": ("chain", fused, lambda *_: True),
}


@dataclass
class View:
    """Values within a larger flat array, whose other elements are NaN."""

    whole: np.ndarray
    start: int
    values: np.ndarray


@dataclass
class Case:
    text: str
    problem: Problem
    tiling: object
    arrays: list[View]
    expected: np.ndarray


def draw(family, dtype, tensor_cores, seed):
    """Few multiprocessors make small problems take every path of the kernels."""
    kind, module, suits = FAMILIES[family]
    pick, rng = random.Random(f"{family}{dtype}{seed}"), np.random.default_rng(seed)
    while True:
        terms, summands = _terms(kind, pick)
        sizes = {x: pick.choice(EXTENTS) for x in sorted(set("".join(terms)))}
        groups = summands or (tuple(range(len(terms) - 1)),)
        work = max(math.prod(sizes[x] for x in {*"".join(terms[i] for i in g)}) for g in groups)
        if not (200 < work < 2e6 and 4 < math.prod(sizes[x] for x in terms[-1]) < 4e4):
            continue
        arrays = [_view([sizes[x] for x in term], np.dtype(dtype), pick, rng) for term in terms]
        problem = _problem(terms, sizes, arrays, summands)
        chip = Chip(pick.choice([1, 2, 5]), SHARED_BYTES[tensor_cores], tensor_cores, 2**25)
        output = problem.axes_of(-1)
        found = [
            each
            for _, each in module.candidates(problem, chip, RATES)
            if suits(each, math.prod(-(-problem.axes[x].extent // each.box[x]) for x in output))
        ]
        if found:
            break
    expected = sum(
        np.einsum(
            f"{','.join(terms[i] for i in group)}->{terms[-1]}",
            *(arrays[i].values.astype(complex) for i in group),
            optimize=True,
        )
        for group in groups
    )
    text = f"{','.join(terms[:-1])}->{terms[-1]} {sizes}"
    return Case(text, problem, pick.choice(found), arrays, expected)


def _terms(kind, pick):
    letters = iter(string.ascii_letters)

    def some(least, most):
        return list(itertools.islice(letters, pick.randint(least, most)))

    def mixed(labels):
        return "".join(pick.sample(labels, len(labels)))

    if kind == "pair":
        m, n, k, z = some(0, 3), some(1, 2), some(0, 2), some(0, 1)
        return [mixed(m + k + z), mixed(n + k + z), mixed(m + n + z)], ()
    if kind == "chain":
        z, old = some(1, 2), some(2, 3)
        new = some(len(old), len(old))
        factors = [mixed([x, y, *z[: pick.random() < 0.3]]) for x, y in zip(old, new)]
        return [mixed(z + old), *factors, mixed(z + new)], ()
    kept, terms, summands = some(2, 4), [], ()
    for _ in range(pick.randint(2, 3)):
        order, half, k, first = mixed(kept), pick.randint(1, len(kept) - 1), some(1, 2), len(terms)
        terms += [mixed([*order[:half], *k]), mixed([*order[half:], *k])]
        terms += [""] * pick.randint(0, 1)
        summands += (tuple(range(first, len(terms))),)
    return [*terms, mixed(kept)], summands


def _view(shape, dtype, pick, rng):
    """Mostly dense, but also with gaps between rows and with an axis reversed."""
    outer = [n + (pick.random() < 0.15) * pick.randint(1, 4) for n in shape]
    whole = np.full(math.prod(outer) + 64, np.nan, dtype)
    values = whole[32:-32].reshape(outer)[(*map(slice, shape), ...)]
    if len(shape) > 1 and pick.random() < 0.1:
        values = values[::-1]
    values[...] = rng.standard_normal(shape)
    if dtype.kind == "c":
        values.imag = rng.standard_normal(shape)
    return View(whole, values.ctypes.data - whole.ctypes.data, values)


def _problem(terms, sizes, arrays, summands):
    dtype, count = arrays[0].whole.dtype, len(terms) - 1
    layouts = [
        {x: stride // dtype.itemsize for x, stride in zip(term, each.values.strides)}
        for term, each in zip(terms, arrays)
    ]
    steps = ((0, 1), *((count + i, i + 2) for i in range(0 if summands else count - 2)))
    return Problem(dtype, fused_axes(layouts, sizes), steps, summands)
