"""Networks whose answers other programs computed; see data/README.md."""

import json
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
CIRCUIT = DATA / "grid_4x5_depth12.npz"


def circuit():
    with np.load(CIRCUIT) as file:
        terms = json.loads(str(file["inputs"]))
        arguments = [x for i, term in enumerate(terms) for x in (file[f"t{i}"], term)]
        return arguments, file["amplitude"][()]


def hamiltonian_product():
    with np.load(DATA / "heisenberg_chain.npz") as file:
        return [str(file["equation"]), *(file[f"t{i}"] for i in range(5))], file["result"]


def assert_close(found, expected, tolerance=1e-10):
    assert np.shape(found) == np.shape(expected)
    assert np.linalg.norm(np.asarray(found) - expected) <= tolerance * np.linalg.norm(expected)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape)
