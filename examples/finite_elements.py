"""Poisson's operator on a box of hexahedral elements, applied without ever forming a matrix.

python examples/finite_elements.py                          32 x 32 x 32 elements of degree 4
python examples/finite_elements.py 64 --degree 3 --device gpu

A basis function is a product of three polynomials of one variable, so an element's operator is
three small matrices, one for each direction. Each `contract` below is such a chain, and runs as
one kernel whose intermediates stay on chip.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

import hybridsched as hs

CHAIN = "eijk,ai,bj,ck->eabc"


class Box:
    """The unit cube in side³ equal elements. Fields have the axes (element, x, y, z)."""

    def __init__(self, side: int, degree: int, device: str = "auto") -> None:
        self.side, self.device = side, device
        inner = legendre.Legendre.basis(degree).deriv().roots().real
        self.nodes = np.concatenate([[-1.0], inner, [1.0]])  # Gauss-Lobatto's
        points, weights = legendre.leggauss(degree + 1)
        basis = np.linalg.inv(legendre.legvander(self.nodes, degree))
        values = legendre.legval(points, basis).T
        slopes = legendre.legval(points, legendre.legder(basis)).T * 2 * side
        # One element's matrices in one dimension.
        self.mass, self.stiffness = (x.T * weights / (2 * side) @ x for x in (values, slopes))

    def sample(self, function: Callable[..., np.ndarray]) -> np.ndarray:
        line = (np.arange(self.side)[:, None] + (self.nodes + 1) / 2) / self.side
        x, y, z = (line[index.ravel()] for index in np.indices((self.side,) * 3))
        return function(x[:, :, None, None], y[:, None, :, None], z[:, None, None, :])

    def apply_mass(self, field: np.ndarray) -> np.ndarray:
        return hs.contract(CHAIN, field, self.mass, self.mass, self.mass, device=self.device)

    def apply_stiffness(self, field: np.ndarray) -> np.ndarray:
        """Each element's integrals of the field's gradient times those of its basis functions."""
        k, m = self.stiffness, self.mass
        terms = (k, m, m), (m, k, m), (m, m, k)
        return sum(hs.contract(CHAIN, field, *each, device=self.device) for each in terms)


def lowest_eigenvalue(box: Box) -> float:
    """Rayleigh's quotient for the lowest mode that vanishes on the faces. It tends to 3π²."""
    mode = box.sample(lambda x, y, z: np.sin(np.pi * x) * np.sin(np.pi * y) * np.sin(np.pi * z))
    return float(np.vdot(mode, box.apply_stiffness(mode)) / np.vdot(mode, box.apply_mass(mode)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("side", type=int, nargs="?", default=32)
    parser.add_argument("--degree", type=int, default=4)
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    options = parser.parse_args()
    box = Box(options.side, options.degree, options.device)
    print(f"lowest eigenvalue {lowest_eigenvalue(box):.10f}")
    print(f"exact             {3 * np.pi**2:.10f}")
    field, seconds = hs.put(box.sample(lambda x, y, z: x * y * z), options.device), []
    for _ in range(20):
        start = time.perf_counter()
        box.apply_mass(field)
        seconds.append(time.perf_counter() - start)
    print(f"the mass operator takes {min(seconds) * 1e3:.2f} ms for {field.size:,} values")


if __name__ == "__main__":
    main()
