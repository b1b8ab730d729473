"""The partition function of the two-dimensional Ising model, checked against its exact value.

python examples/ising.py 10                  contract a 10 x 10 torus
python examples/ising.py 10 --write FILE     write it as a network file instead
"""

import argparse
import math
from pathlib import Path

import numpy as np

import hybridsched as hs

CRITICAL_BETA = math.log(1 + math.sqrt(2)) / 2


def site_tensor(beta: float) -> np.ndarray:
    """One spin, summed over, with half of each of its four bonds."""
    half_bond = np.array([[1, 1], [1, -1]]) * np.sqrt([math.cosh(beta), math.sinh(beta)])
    return np.einsum("sa,sb,sc,sd->abcd", *[half_bond] * 4)


def torus(side: int) -> list[list[str]]:
    return [
        [f"h{x}_{y}", f"v{x}_{y}", f"h{(x + 1) % side}_{y}", f"v{x}_{(y + 1) % side}"]
        for x in range(side)
        for y in range(side)
    ]


def exact(side: int, beta: float) -> float:
    """Kaufman's solution for a finite torus (1949)."""
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(np.maximum(math.cosh(2 * beta) / math.tanh(2 * beta) - np.cos(angles), 1))
    gamma[0] = 2 * beta + math.log(math.tanh(beta))
    terms = [np.prod(2 * f(side * gamma[odd::2] / 2)) for odd in (0, 1) for f in (np.cosh, np.sinh)]
    return float((2 * math.sinh(2 * beta)) ** (side**2 / 2) * sum(terms) / 2)


def as_yaml(side: int, beta: float) -> str:
    lines = [
        f"# The Ising model on a {side} x {side} torus at its critical point; see ising.py.",
        "format_version: 1",
        f"exact_partition_function: {exact(side, beta):.12e}",
        "output: []",
        "inputs:",
        *(f"  - [{', '.join(labels)}]" for labels in torus(side)),
        "tensors:",
        f"  - &site {site_tensor(beta).tolist()}",
        *["  - *site"] * (side**2 - 1),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("side", type=int, nargs="?", default=10)
    parser.add_argument("--write", type=Path)
    options = parser.parse_args()
    if options.write:
        options.write.write_text(as_yaml(options.side, CRITICAL_BETA))
    else:
        site = site_tensor(CRITICAL_BETA)
        arguments = [each for labels in torus(options.side) for each in (site, labels)]
        print(f"contracted {hs.contract(*arguments, []):.12e}")
        print(f"exact      {exact(options.side, CRITICAL_BETA):.12e}")
