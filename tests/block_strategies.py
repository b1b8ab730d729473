"""Random block tensors and networks, built from dense arrays that serve as their reference."""

import math
import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import hybridsched as hs

DTYPES = ("float64", "complex128", "float32", "complex64")
HEFF = "awb,bstc,wxps,xyqt,cyd->apqd"
MODULI = ((0,), (2,), (3,), (0, 0), (0, 2), ())


@dataclass
class BlockCase:
    equation: str
    operands: list
    dense: list

    def expected(self):
        wide = [x.astype(np.result_type(x, float)) for x in self.dense]
        return np.einsum(self.equation, *wide, optimize="greedy")


def random_values(rng, shape, dtype):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values, dtype)


def random_leg(rng, modulus, sizes=(0, 1, 1, 2, 3), sectors=4):
    """Unsorted and repeated charges; sometimes with the elements of its sectors mixed."""
    counts = rng.choice(sizes, rng.integers(1, sectors + 1))
    if not modulus:
        return hs.Leg.plain(counts)
    charges = rng.integers(-1, 2, (len(counts), len(modulus)))
    direction = rng.choice([1, -1])
    if rng.random() < 0.3:
        mixed = rng.permutation(np.repeat(charges, counts, axis=0))
        return hs.Leg.from_charges(mixed, direction, modulus)
    return hs.Leg(charges, counts, direction, modulus)


def random_tensor(rng, legs, dtype="float64", total=None, kept=0.85):
    """A tensor with some blocks missing, and its dense array, which no code under test makes."""
    modulus = np.array(legs[0].modulus, int)

    def charge_of(sectors):
        charge = sum(leg.direction * leg.charges[i] for leg, i in zip(legs, sectors))
        return tuple(np.where(modulus > 0, charge % np.maximum(modulus, 1), charge).tolist())

    every = list(np.ndindex(*(len(leg.sizes) for leg in legs)))
    if total is None:
        total = charge_of(every[rng.integers(len(every))]) if every else (0,) * len(modulus)
    dense, blocks = np.zeros([leg.extent for leg in legs], dtype), {}
    places = [np.split(leg.positions, np.cumsum(leg.sizes)[:-1]) for leg in legs]
    for sectors in every:
        if charge_of(sectors) == tuple(total) and rng.random() < kept:
            place = np.ix_(*(axis[i] for axis, i in zip(places, sectors)))
            dense[place] = blocks[sectors] = random_values(rng, dense[place].shape, dtype)
    return hs.BlockTensor.from_blocks(blocks, legs, total, dtype), dense


@st.composite
def generators(draw):
    return np.random.default_rng(draw(st.integers(0, 2**32)))


@st.composite
def tensors(draw, least_rank=1, dtypes=DTYPES):
    rng, modulus = draw(generators()), draw(st.sampled_from(MODULI))
    legs = [random_leg(rng, modulus) for _ in range(draw(st.integers(least_rank, 4)))]
    return random_tensor(rng, legs, draw(st.sampled_from(dtypes)))


@st.composite
def networks(draw, sizes=(0, 1, 1, 2, 2, 3), most_operands=4, most_labels=7, dtypes=DTYPES):
    """Mostly bonds and open legs; also traces, diagonals, plain sums, shared and dense operands."""
    rng, modulus = draw(generators()), draw(st.sampled_from(MODULI))
    count = draw(st.integers(1, most_operands))
    terms, output = [[] for _ in range(count)], []
    for label in string.ascii_letters[: draw(st.integers(1, most_labels))]:
        uses, is_kept = [(2, False), (1, True), (1, False), (2, True), (3, False)][
            rng.choice(5, p=[0.42, 0.38, 0.06, 0.1, 0.04])
        ]
        leg = random_leg(rng, modulus, sizes, 3)
        owners = rng.choice(count, uses, replace=uses > count or rng.random() < 0.1)
        for use, owner in enumerate(owners):
            own = leg.dual() if use % 2 else leg
            if modulus and rng.random() < 0.1:  # the same elements, perhaps in other sectors
                own = hs.Leg.from_charges(own.element_charges(), own.direction, modulus)
            terms[owner].append((label, own))
        output += [label] * is_kept
    terms = [[term[i] for i in rng.permutation(len(term))] for term in terms if term]
    # Now and then most labels meet in one operand, whose dense reference would take gigabytes.
    for legs in ([leg for _, leg in term] for term in terms):
        assume(math.prod(x.extent for x in legs) <= 2**21)
        assume(math.prod(len(x.sizes) for x in legs) <= 2**12)
    dtype, operands, dense = draw(st.sampled_from(dtypes)), [], []
    for number, term in enumerate(terms):
        own = rng.choice(dtypes) if rng.random() < 0.1 else dtype
        tensor, values = random_tensor(rng, [leg for _, leg in term], own)
        operands.append(values if number and rng.random() < 0.1 else tensor)
        dense.append(values)
    inputs = ",".join("".join(label for label, _ in term) for term in terms)
    return BlockCase(f"{inputs}->{''.join(rng.permutation(output))}", operands, dense)


def assert_close(found, expected, dtype=None):
    """To rounding in the dtype, relative to the largest element."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    tolerance = 200 * np.finfo(dtype or found.dtype).eps * max(abs(expected).max(initial=0), 1)
    assert abs(found - expected).max(initial=0) <= tolerance


def stored_hamiltonian():
    file = np.load(Path(__file__).parent / "data" / "heisenberg_chain.npz")
    tensors = [
        hs.BlockTensor.from_dense(
            file[f"t{i}"],
            [file[f"charges_{i}_{axis}"] for axis in range(file[f"t{i}"].ndim)],
            file[f"directions_{i}"],
            file[f"total_{i}"],
        )
        for i in range(5)
    ]
    return tensors, file["result"]


def hamiltonian(sizes, dtype=float):
    bond = hs.Leg(2 * np.arange(len(sizes)), sizes)
    link, spin = hs.Leg([-2, 0, 2], [1, 3, 1]), hs.Leg([-1, 1], [1, 1])
    operator = [link, link.dual(), spin, spin.dual()]
    legs = [
        *([bond, link.dual(), bond.dual()], [bond, spin, spin, bond.dual()]),
        *(operator, operator, [bond, link, bond.dual()]),
    ]
    return [hs.BlockTensor.random(each, 0, dtype, seed) for seed, each in enumerate(legs)]


def dense_product(tensors):
    path = ["einsum_path", (0, 1), (0, 3), (0, 2), (0, 1)]
    return np.einsum(HEFF, *map(np.asarray, tensors), optimize=path)
