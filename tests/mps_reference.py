"""Hamiltonians as sparse matrices, written without any code of the product.

`sites` is a list of kinds: "spin1/2", "spin1", "spin3/2", ..., "fermion", "electron", or "boson3"
for at most three. A term is (coefficient, op, i) or (coefficient, op_i, i, op_j, j), with names,
products of names or matrices. Site 0 varies slowest, as in `State.to_dense`.
"""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np
from scipy import sparse


@functools.cache
def operators(kind):
    """By name. "F" is the fermionic parity."""
    if kind.startswith("spin"):
        s = float(Fraction(kind[4:]))
        m = np.arange(s, -s - 1, -1)
        plus = np.sqrt(s * (s + 1) - np.outer(m, m).clip(max=s * (s + 1))) * np.eye(len(m), k=1)
        found = {"F": np.eye(len(m)), **_spin(plus)}
    elif kind.startswith("boson"):
        n = np.arange(int(kind[5:]) + 1)
        b = np.eye(len(n), k=1) * np.sqrt(n)
        found = {"F": np.eye(len(n)), "B": b, "Bd": b.T, "N": b.T @ b}
    else:
        c, z = np.array([[0.0, 1.0], [0.0, 0.0]]), np.diag([1.0, -1.0])
        found = {"F": z, "C": c, "Cd": c.T, "N": c.T @ c}
        if kind == "electron":  # two modes, of which up comes first and varies fastest
            u, d = np.kron(np.eye(2), c), np.kron(c, z)
            nu, nd = u.T @ u, d.T @ d
            found = {"F": np.kron(z, z), "Cu": u, "Cdu": u.T, "Cd": d, "Cdd": d.T, **_spin(u.T @ d)}
            found |= {"Nu": nu, "Nd": nd, "N": nu + nd, "NuNd": nu @ nd}
    return {"Id": np.eye(len(found["F"])), **found}


def _spin(plus):
    x, y = (plus + plus.T) / 2, 0.5j * (plus.T - plus)
    return {"Sp": plus, "Sm": plus.T, "Sx": x, "Sy": y, "Sz": (plus @ plus.T - plus.T @ plus) / 2}


def embedded(sites, op, i):
    """The operator on the whole chain. Its odd part gets a string on all sites before i."""
    known = operators(sites[i])
    matrix = functools.reduce(np.matmul, map(known.get, op.split())) if isinstance(op, str) else op
    odd = (matrix - known["F"] @ matrix @ known["F"]) / 2
    string = functools.reduce(np.kron, [operators(x)["F"].diagonal() for x in sites[:i]], [1.0])
    after = sparse.identity(math.prod(len(operators(x)["F"]) for x in sites[i + 1 :]))
    head = sparse.kron(sparse.identity(len(string)), matrix - odd, "csr")
    return sparse.kron(head + sparse.kron(sparse.diags(string), odd, "csr"), after, "csr")


def hamiltonian(sites, terms):
    total = 0 * embedded(sites, "Id", 0)
    for coefficient, *factors in terms:
        matrices = [embedded(sites, op, i) for op, i in zip(factors[::2], factors[1::2])]
        total = total + coefficient * functools.reduce(lambda x, y: x @ y, matrices)
    return total


def hubbard_matrix(n, bonds, u, up, down):
    """Hopping -1 on each bond (i, j), among the states of `up` and `down` electrons on n sites."""
    (hops_up, filled_up), (hops_down, filled_down) = (_hopping(n, bonds, x) for x in (up, down))
    doubles = (filled_up @ filled_down.T).ravel()
    return (sparse.kronsum(hops_down, hops_up) + sparse.diags(u * doubles)).tocsr()


def _hopping(n, bonds, count):
    states = {frozenset(x): k for k, x in enumerate(itertools.combinations(range(n), count))}
    matrix = sparse.lil_matrix((len(states), len(states)))
    for state, column in states.items():
        for i, j in map(sorted, bonds):
            if (i in state) != (j in state):
                matrix[states[state ^ {i, j}], column] -= (-1) ** sum(i < k < j for k in state)
    return matrix.tocsr(), np.array([[float(k in state) for k in range(n)] for state in states])
