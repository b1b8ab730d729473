"""Dirac operators as plain sparse matrices, from their definitions, and free propagators."""

import itertools

import numpy as np
from scipy import sparse

PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
X, Y, Z = PAULI
GAMMAS = [-np.kron(Y, X), np.kron(Y, Y), -np.kron(Y, Z), np.kron(X, np.eye(2))]
GAMMA5 = GAMMAS[0] @ GAMMAS[1] @ GAMMAS[2] @ GAMMAS[3]


def plaquette(gauge):
    traces = []
    for mu, nu in itertools.combinations(range(4), 2):
        u, v = gauge[..., mu, :, :], gauge[..., nu, :, :]
        one, other = u @ np.roll(v, -1, mu), v @ np.roll(u, -1, nu)
        traces.append(np.einsum("...ab,...ab", one, other.conj()).real.mean() / 3)
    return float(np.mean(traces))


def transporters(gauge, antiperiodic="t"):
    """For each axis and sign, the matrix that takes a colour field one step."""
    shape = gauge.shape[:4]
    sites = list(itertools.product(*map(range, shape)))
    numbers, steps = {site: i for i, site in enumerate(sites)}, {}
    for mu in range(4):
        columns, blocks = [], []
        for site in sites:
            ahead = list(site)
            ahead[mu] = (site[mu] + 1) % shape[mu]
            flips = ahead[mu] == 0 and "xyzt"[mu] in antiperiodic
            columns.append(numbers[tuple(ahead)])
            blocks.append(-gauge[site][mu] if flips else gauge[site][mu])
        step = sparse.bsr_array((np.array(blocks), columns, np.arange(len(sites) + 1))).tocsr()
        steps[mu, 1], steps[mu, -1] = step, step.conj().T.tocsr()
    return steps


def along(steps, *moves):
    product = steps[moves[0]]
    for move in moves[1:]:
        product = product @ steps[move]
    return product


def wilson(gauge, mass, clover=0.0, antiperiodic="t"):
    steps, one = transporters(gauge, antiperiodic), np.eye(4)
    count = steps[0, 1].shape[0]
    matrix = (4 + mass) * sparse.eye_array(4 * count)
    for (mu, sign), step in steps.items():
        matrix = matrix - sparse.kron(one - sign * GAMMAS[mu], step) / 2

    def leaves(mu, nu):
        return sum(
            along(steps, a, b, (a[0], -a[1]), (b[0], -b[1]))
            for a, b in itertools.pairwise([(mu, 1), (nu, 1), (mu, -1), (nu, -1), (mu, 1)])
        )

    for mu, nu in itertools.permutations(range(4), 2) if clover else ():
        sigma = 0.5j * (GAMMAS[mu] @ GAMMAS[nu] - GAMMAS[nu] @ GAMMAS[mu])
        matrix = matrix + 0.25j * clover * sparse.kron(sigma, (leaves(mu, nu) - leaves(nu, mu)) / 8)
    order = np.arange(4 * count).reshape(4, -1, 3).swapaxes(0, 1).ravel()  # site, spin, colour
    return matrix.tocsr()[order][:, order]


def asqtad(gauge, mass, u0=1.0, antiperiodic="t"):
    """Every one of the 87 paths of a direction is listed, and weighted by its length."""
    steps = transporters(gauge, antiperiodic)
    coordinates = np.indices(gauge.shape[:4]).reshape(4, -1)
    matrix = mass * sparse.eye_array(steps[0, 1].shape[0])
    for mu in range(4):
        sideways = [move for move in steps if move[0] != mu]
        detours = [([move, move], -1 / 16) for move in sideways]
        for length, weight in enumerate([5 / 8, 1 / 16, 1 / 64, 1 / 384]):
            ways = itertools.product(sideways, repeat=length)
            detours += [(way, weight) for way in ways if len({nu for nu, _ in way}) == length]
        forward = -along(steps, *[(mu, 1)] * 3) / 24 / u0**2
        for way, weight in detours:
            back = [(nu, -sign) for nu, sign in reversed(way)]
            forward = forward + weight / u0 ** (2 * len(way)) * along(steps, *way, (mu, 1), *back)
        eta = sparse.diags_array(np.repeat((-1.0) ** coordinates[:mu].sum(0), 3))
        matrix = matrix + eta @ (forward - forward.conj().T) / 2
    return matrix.tocsr()


def momenta(shape, antiperiodic="t"):
    lines = [(2 * np.arange(n) + (x in antiperiodic)) * np.pi / n for x, n in zip("xyzt", shape)]
    return np.array(np.meshgrid(*lines, indexing="ij"))


def in_space(values, antiperiodic="t"):
    """The mean over momenta of exp(i p x) times the values, whose first four axes are p's."""
    shape = values.shape[:4]
    twist = np.tensordot(momenta(shape, antiperiodic)[:, 0, 0, 0, 0], np.indices(shape), 1)
    return (np.fft.ifftn(values, axes=range(4)).T * np.exp(1j * twist).T).T


def free_wilson(shape, mass, antiperiodic="t"):
    """The propagator from the origin, by site and two spins."""
    p = momenta(shape, antiperiodic)
    scalar = (mass + (1 - np.cos(p)).sum(0))[..., None, None]
    slash = np.einsum("m...,mab->...ab", np.sin(p), GAMMAS)
    denominator = scalar**2 + (np.sin(p) ** 2).sum(0)[..., None, None]
    return in_space((scalar * np.eye(4) - 1j * slash) / denominator, antiperiodic)


def free_wilson_pion(shape, mass):
    """By elimination along time for each spatial momentum, which keeps small values' digits."""
    length, total = shape[3], 0
    ahead = np.roll(np.eye(length), 1, 1)
    ahead[-1, 0] = -1
    in_time = sum(np.kron(x, np.eye(4) - s * GAMMAS[3]) for x, s in ((ahead, 1), (ahead.T, -1)))
    for p in momenta(shape)[:3, ..., 0].reshape(3, -1).T:
        block = (4 + mass - np.cos(p).sum()) * np.eye(4) + 1j * np.tensordot(
            np.sin(p), GAMMAS[:3], 1
        )
        columns = np.linalg.solve(
            np.kron(np.eye(length), block) - in_time / 2, np.eye(4 * length, 4)
        )
        total = total + (abs(columns) ** 2).reshape(length, -1).sum(1)
    return 3 * total / np.prod(shape[:3])


def free_asqtad(shape, mass, antiperiodic="t"):
    """The propagator from the origin, by site. Every phase η is 1 there."""
    p = momenta(shape, antiperiodic)
    s = 9 / 8 * np.sin(p) - np.sin(3 * p) / 24
    return in_space((mass - 1j * s.sum(0)) / (mass**2 + (s**2).sum(0)), antiperiodic)
