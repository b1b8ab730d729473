"""All the gradients of a network, over the time of the network itself."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import cotengra
import numpy as np

import hybridsched as hs
from benchmarks import hamiltonians as h
from benchmarks.harness import Row, Skipped, Target, Timed, measure, need_gpu, random, synchronised
from benchmarks.networks import CIRCUIT

TARGET = Target(4, 2.5, is_ratio=True)
_LONG_LOOP_S = 15.0  # in which most of a program's steps get tuned

Network = tuple[Sequence[Sequence[Any]], Sequence[Any], Sequence[np.ndarray]]


def gradients_on_gpu() -> Iterator[Row]:
    """Operands are on the GPU, and in the last dense case on the host."""
    cupy = need_gpu()
    for name, (inputs, output, tensors) in _networks(large=True):
        yield _dense(name, inputs, output, [*map(cupy.asarray, tensors)])
    yield _dense("the same from the host", inputs, output, tensors)
    for structure, bond in (
        ("Heisenberg", 100),
        ("Hubbard", 400),
        ("Heisenberg", 1000),
        ("Hubbard", 1000),
        ("Heisenberg", 4000),
    ):
        yield _in_blocks(structure, bond, "gpu")


def gradients_in_long_loops() -> Iterator[Row]:
    """Generated kernels then fuse the plan's steps, whose intermediates the gradients need."""
    cupy = need_gpu()
    for name, (inputs, output, tensors) in _networks(large=True):
        yield _dense(name, inputs, output, [*map(cupy.asarray, tensors)], _LONG_LOOP_S)


def gradients_on_cpu() -> Iterator[Row]:
    for name, network in _networks(large=False):
        yield _dense(name, *network, 1.0, device="cpu")
    for structure, bond in (("Heisenberg", 100), ("Hubbard", 400)):
        yield _in_blocks(structure, bond, "cpu")


def gradients_in_pytorch() -> Iterator[Row]:
    """The result and `backward`, against PyTorch's own products along the same path."""
    cupy = need_gpu()
    if not find_spec("torch"):
        raise Skipped("PyTorch is not installed")
    import torch

    for name, (inputs, output, tensors) in _networks(large=True):
        leaves = [torch.asarray(each, device="cuda").requires_grad_() for each in tensors]
        plan = hs.plan(*_interleaved(inputs, output, leaves))
        shapes = [each.shape for each in tensors]
        theirs = cotengra.array_contract_expression(
            inputs, output, shapes=shapes, optimize=plan.path
        )
        with torch.no_grad():
            weights = theirs(*leaves)
        check = _adds_up(leaves, weights, lambda x, y: torch.vdot(x.ravel(), y.detach().ravel()))

        def timed(contract: Any, leaves=leaves, weights=weights, check=check) -> Timed:
            run = synchronised(
                cupy, lambda: torch.autograd.grad(contract(*leaves), leaves, weights)
            )
            return _warmed(run, check, 0.0)

        yield Row(name, timed(plan), "cotengra on PyTorch", timed(theirs), None)


def _networks(large: bool) -> Iterator[tuple[str, Network]]:
    circuit = hs.load_network(CIRCUIT)
    yield "circuit, 373 tensors", (circuit.subscripts.inputs, [], circuit.tensors)
    side = 10 if large else 8
    inputs, _, shapes, _ = cotengra.utils.lattice_equation([side, side], d_min=4, d_max=4)
    rng = np.random.default_rng()
    yield f"{side}×{side} lattice of bond 4", (inputs, [], [rng.random(x) / 8 for x in shapes])
    sites, bond = 40, 512 if large else 128
    inputs = [[(row, i), i, (row, (i + 1))] for i in range(sites) for row in "ab"]
    shapes = [
        (bond if i else 1, 2, bond if i + 1 < sites else 1) for i in range(sites) for _ in "ab"
    ]
    tensors = [random(*shape) / (math.sqrt(bond) * 2**0.25) for shape in shapes]
    yield f"overlap of two MPS, χ = {bond}", (inputs, [], tensors)
    qubits = 24 if large else 18
    yield f"24 gates on {qubits} qubits", _gates(qubits, 24)
    bond = 1000 if large else 200
    sizes = dict.fromkeys("abcd", bond) | dict.fromkeys("wxy", 5) | dict.fromkeys("stpq", 2)
    yield f"Hamiltonian product, χ = {bond}", _with_sizes(h.EQUATION, sizes)
    n = 96 if large else 48
    sizes = dict.fromkeys("pqrsijkl", n)
    yield f"four-index transformation, n = {n}", _with_sizes("pqrs,pi,qj,rk,sl->ijkl", sizes)


def _with_sizes(equation: str, sizes: dict[str, int]) -> Network:
    inputs, output = equation.split("->")
    terms = [[*term] for term in inputs.split(",")]
    return terms, [*output], [random(*[sizes[x] for x in term]) for term in terms]


def _gates(qubits: int, count: int) -> Network:
    """On pairs that are drawn anew in each run. All the work is memory traffic."""
    rng, labels = np.random.default_rng(), list(range(qubits))
    inputs, tensors = [[*labels]], [random(*[2] * qubits).astype(complex)]
    for number in range(count):
        pair, new = rng.choice(qubits, 2, replace=False), [qubits + 2 * number + i for i in (0, 1)]
        inputs.append([*new, *[labels[i] for i in pair]])
        tensors.append(np.linalg.qr(random(4, 4) + 1j * random(4, 4))[0].reshape(2, 2, 2, 2))
        labels[pair[0]], labels[pair[1]] = new
    return inputs, labels, tensors


def _interleaved(inputs: Sequence[Any], output: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    return [*(each for pair in zip(tensors, inputs) for each in pair), output]


def _dense(
    name: str,
    inputs: Any,
    output: Any,
    tensors: Sequence[Any],
    warming_s: float = 0.0,
    **options: Any,
) -> Row:
    plan = hs.plan(*_interleaved(inputs, output, tensors), **options)
    return _compared(name, plan, tensors, np.vdot, warming_s)


def _in_blocks(structure: str, bond: int, device: str) -> Row:
    tensors = [hs.put(each, device) for each in h.operands(structure, bond, float)]
    plan = hs.plan(h.EQUATION, *tensors, device=device)
    return _compared(
        f"in blocks: {structure}, χ = {bond}", plan, tensors, hs.BlockTensor.inner, 0.0
    )


def _compared(name: str, plan: Any, tensors: Sequence[Any], inner: Any, warming_s: float) -> Row:
    weights = plan(*tensors)
    forward = _warmed(
        functools.partial(plan, *tensors), _adds_up([weights], weights, inner), warming_s
    )
    run = functools.partial(plan.vjp, weights, *tensors)
    ours = _warmed(run, _adds_up(tensors, weights, inner), warming_s)
    report = plan.report(gradients=True)
    notes = {"device": report.tasks[0].device, "work": report.multiply_adds / plan.multiply_adds}
    return Row(name, ours, "the plan itself", forward, TARGET, notes)


def _adds_up(tensors: Sequence[Any], weights: Any, inner: Any) -> Callable[[Any], None]:
    """The result is linear in each operand, so its product with its gradient is the whole loss."""
    expected = complex(inner(weights, weights))

    def check(found: Any) -> None:
        for gradient, tensor in zip(
            found if isinstance(found, tuple) else [found], tensors, strict=True
        ):
            if not (error := abs(complex(inner(gradient, tensor)) / expected - 1)) < 1e-8:
                raise AssertionError(f"wrong gradient: relative error {error:.3g}")

    return check


def _warmed(run: Callable[[], Any], check: Callable[[Any], None], warming_s: float) -> Timed:
    first = measure(run, check, 0.0, 1, 0)
    end = time.perf_counter() + warming_s
    while time.perf_counter() < end:
        run()
    later = measure(run, check, 0.05, 9, 5)
    return Timed(first.first_s, later.median_s, later.runs)
