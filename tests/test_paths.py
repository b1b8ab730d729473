import math
import subprocess
import sys

import cotengra
import numpy as np
import pytest

import hybridsched as hs
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.model.network import Network, volume
from hybridsched.planning import paths
from hybridsched.planning.annealed_tree import AnnealedTree
from hybridsched.planning.annealing import Annealer, SlicingAnnealer
from hybridsched.planning.effort import Effort
from hybridsched.planning.tree import build_tree
from hybridsched.runtime import path_cache
from hybridsched.runtime.request import parse_options


def lattice(side, bond):
    inputs, _, _, sizes = cotengra.utils.lattice_equation([side, side], d_min=bond, d_max=bond)
    names = list(sizes)
    return Network(tuple(tuple(map(names.index, x)) for x in inputs), (), (bond,) * len(names))


def awkward(rng, operands, labels):
    """With hyper-indices, open and lone labels, unequal extents, a scalar and two components."""
    inputs = [[] for _ in range(operands)]
    for label in range(labels):
        component = range(1 + label % 2, operands, 2)
        for operand in rng.choice(component, rng.integers(1, 4), replace=False):
            inputs[operand].append(label)
    sizes = np.where(rng.random(labels) < 0.6, 2, rng.integers(1, 6, labels))
    return Network(tuple(map(tuple, inputs)), (3, 0), tuple(sizes.tolist()))


def cost(network, pairs, slices=(), element_cost=16):
    """With the largest intermediate of a slice."""
    tree, sizes = build_tree(network, pairs), list(network.sizes)
    for label in slices:
        sizes[label] = 1
    repeated, total = [bool(set(slices) & set(term)) for term in network.inputs], 0
    made = [volume(term, sizes) for term in tree.terms[tree.leaves :]]
    for step, (left, right) in enumerate(pairs):
        repeated.append(repeated[left] or repeated[right])
        once = volume(tree.involved(step), sizes) + element_cost * made[step]
        total += once * (volume(slices, network.sizes) if repeated[-1] else 1)
    return total, max(made[:-1])


def best_of(annealer, attempts):
    return [x for _ in range(attempts) if (x := annealer.attempt(math.inf, math.inf))][-1]


@pytest.mark.parametrize("sliced", [(), (5, 70, 130)])
def test_rotations_keep_the_labels_and_the_cost_right(sliced):
    rng = np.random.default_rng(0)
    network = awkward(rng, 90, 170)
    tree = AnnealedTree(network, first := paths.left_to_right(90), 16.0)
    tree.set_sliced(sliced)
    for coldness in (0.1, 2.0, 50.0):
        tree.rotate(coldness, 0.0, 30, rng)
        assert sorted(node for pair in tree.pairs() for node in pair) == list(range(178))
        assert tree.cost == pytest.approx(cost(network, tree.pairs(), tree.slices())[0])
    assert tree.cost < cost(network, first, tree.slices())[0]


def test_annealing_reaches_the_optimum_of_small_networks():
    for network in (lattice(4, 3), lattice(3, 9)):
        search = cotengra.OptimalOptimizer(minimize="combo-16")
        optimum = cost(network, search.ssa_path(*paths.cotengra_problem(network)))[0]
        tree = best_of(Annealer(network, paths.left_to_right(len(network.inputs))), 40)
        assert cost(network, tree.pairs())[0] <= optimum


def test_slices_fit_and_cost_less_than_cotengras():
    network = lattice(7, 4)
    pairs = best_of(Annealer(network, paths.greedy_path(network)), 6).pairs()
    tree = best_of(SlicingAnnealer(network, pairs, 4**5, 0.0), 12)
    total, largest = cost(network, tree.pairs(), tree.slices())
    theirs = cotengra.ContractionTree.from_path(*paths.cotengra_problem(network), ssa_path=pairs)
    theirs.slice_(target_size=4**5, seed=0)
    labels = [x for x in range(len(network.sizes)) if cotengra.get_symbol(x) in theirs.sliced_inds]
    assert largest <= 4**5 < cost(network, pairs)[1]
    assert total < cost(network, pairs, labels)[0]


@pytest.mark.parametrize("memory_limit", [None, "16KiB"])
def test_a_stated_search_gives_the_same_values(memory_limit):
    rng = np.random.default_rng(1)
    network = awkward(rng, 16, 30)
    arguments = []
    for term in network.inputs:
        arguments += [rng.random([network.sizes[x] for x in term]), list(term)]
    arguments.append(list(network.output))
    found = hs.contract(*arguments, optimize="search:0.6s", memory_limit=memory_limit, device="cpu")
    np.testing.assert_allclose(found, hs.contract(*arguments, optimize="greedy"))


def test_stated_times():
    for text, seconds in {"search:30s": 30, "search: 1.5 min": 90, "search:200ms": 0.2}.items():
        assert parse_options(None, text, "auto", None).search_s == seconds
    for text in ("search:", "search:-1s", "search:inf", "search:3 days"):
        with pytest.raises(hs.InputError, match="search:30s"):
            hs.plan("ab,bc", (2, 2), (2, 2), optimize=text)


def test_known_runs_lengthen_the_search(monkeypatch):
    budgets = []

    def improve(network, found, run_s, effort):
        budgets.append(effort.budget_s(1e-3))
        return found

    monkeypatch.setattr(paths, "improve", improve)
    options, devices = parse_options(None, "auto", "gpu", None), [Device("x", NOMINAL_CPU, 2**30)]
    for runs in (1, 1024, 10**9):
        path_cache.find_tree(lattice(4, 2), np.dtype(float), options, lambda: devices, False, runs)
    assert budgets == pytest.approx([5e-4, 0.512, 30])
    assert not Effort(stated_s=30).is_due(1.0, 30.0, 0.0)


def test_a_short_search_does_not_import_numba():
    code = (
        "import sys, numpy, hybridsched as hs;"
        "hs.contract(*(x for i in range(30) for x in (numpy.eye(3), [i, i + 1])), device='cpu');"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
