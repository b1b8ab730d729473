"""The steady state of several species that diffuse, drift and react in a cube.

    -D ∇²u + v·∇u + K(x) u = f,   u = 0 on the walls

Finite differences give a BSR matrix with a block for each pair of neighbouring points. Reactions
and cross-diffusion fill the blocks, and the inverse of each diagonal block is the preconditioner.
It is solved twice: by SciPy's BiCGStab, which calls our product, and by one that runs wholly
inside a group of workers, which trade one plane of points for each product.
"""

import argparse
import contextlib
import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab

import hybridsched as hs
from hybridsched import linalg

TOLERANCE, MOST_STEPS = 1e-9, 2000


def discretise(side, species):
    """The matrix, its diagonal blocks, and a source of the first species."""
    rng, h, points = np.random.default_rng(0), 1 / (side + 1), side**3
    second = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side)) / h**2
    upwind = sparse.diags_array([-1.0, 1.0], offsets=[-1, 0], shape=(side, side)) / h
    laplacian = sparse.kronsum(sparse.kronsum(second, second), second)
    drift = sparse.kron(upwind, sparse.eye_array(side**2))
    diffusion = np.diag(np.logspace(0, -2, species)) + 0.002
    rates = rng.uniform(0, 50, (points, species, species))  # from each species to each other
    reactions = rates.sum(1)[:, None] * np.eye(species) - rates
    diagonal = reactions + 6 / h**2 * diffusion + np.eye(species) / h
    a = sparse.kron(laplacian, diffusion, "bsr") + block_diagonal(reactions)
    a += sparse.kron(drift, np.eye(species)).tobsr((species, species))
    source = np.zeros((points, species))
    source[:, 0] = rng.random(points)
    return a, diagonal, source.ravel()


def block_diagonal(blocks):
    count = len(blocks)
    return sparse.bsr_array((blocks, np.arange(count), np.arange(count + 1)))


def bicgstab_inside(part, b, inverses):
    """Runs on every member, with its own rows of both arrays. They are CuPy's on a GPU."""
    species = inverses.shape[1]
    inverses = inverses.reshape(-1, species, species)

    def precondition(v):
        return (inverses * v.reshape(-1, 1, species)).sum(2).ravel()

    x, r, p = 0 * b, b, b
    rho = part.dot(b, b)
    goal = TOLERANCE**2 * rho
    for step in range(1, MOST_STEPS):
        y = precondition(p)
        v = part.matvec(y)
        alpha = rho / part.dot(b, v)
        s = r - alpha * v
        z = precondition(s)
        t = part.matvec(z)
        overlap, length = part.member.sum(part.member.xp.stack([t @ s, t @ t]))
        omega = overlap / length
        x, r = x + alpha * y + omega * z, s - omega * t
        before, (rho, norm) = rho, part.member.sum(part.member.xp.stack([b @ r, r @ r]))
        if norm <= goal:
            return x, step
        p = r + (rho / before) * (alpha / omega) * (p - omega * v)
    raise RuntimeError(f"no convergence in {MOST_STEPS} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=32, help="points along each edge")
    parser.add_argument("--species", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2, help="on the CPU; 0 for two threads")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    a, diagonal, b = discretise(options.side, options.species)
    inverses = np.linalg.inv(diagonal)
    print(f"{a.shape[0]:,} unknowns, {len(a.data):,} blocks")

    def tell(how, x, steps, start_s):
        seconds, residual = time.perf_counter() - start_s, b - a @ x
        share = np.linalg.norm(residual) / np.linalg.norm(b)
        print(f"{how}: {steps} steps in {seconds:.2f} s, residual {share:.1e}")

    matrix = linalg.operator(a, device=options.device)
    jacobi = linalg.operator(block_diagonal(inverses), device=options.device)
    steps, start_s = [], time.perf_counter()
    x, _ = bicgstab(matrix, b, rtol=TOLERANCE, M=jacobi, callback=lambda _: steps.append(None))
    tell("SciPy's solver", x, len(steps), start_s)

    with contextlib.ExitStack() as stack:
        where = {"members": 2}
        if options.workers:
            where = {"cluster": stack.enter_context(hs.Cluster(cpu_workers=options.workers))}
        spread = stack.enter_context(linalg.operator(a, device=options.device, **where))
        start_s = time.perf_counter()
        x, count = spread.run(bicgstab_inside, b, inverses.reshape(len(b), -1))
        tell(f"inside {', '.join(spread.devices)}", x, count, start_s)


if __name__ == "__main__":
    main()
