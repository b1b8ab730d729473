"""Predicted against actual times, on seeded random contractions that calibration has not seen."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, measure, need_gpu, random

CASES_PER_PLACE = 14
SHORTEST_S, LONGEST_S = 2e-4, 0.1
LARGEST_ELEMENTS = 2**25
PLACES = ("CPU", "GPU from the host", "GPU resident")
DTYPES = ("float64", "complex64", "float32", "complex128")
EQUATIONS = (
    "ab,bc->ac",
    "nab,nbc->nac",
    "abcd,dbe->cea",
    "ab,b->a",
    "ab,bc,cd->ad",
    "aebf,dfce->abcd",
    "abc,bde,cef,fg->adg",
)


def predictions() -> Iterator[Row]:
    """A row's ratio is 1 plus the median of |predicted - actual| / actual."""
    need_gpu()
    rng, reals = np.random.default_rng(1), random(64, LARGEST_ELEMENTS // 16).ravel()
    supplies = {"float64": reals, "float32": reals.astype("float32")}
    supplies |= {"complex128": reals.view(complex), "complex64": supplies["float32"].view("F")}
    everywhere = []
    for place in PLACES:
        cases = []
        for number in range(CASES_PER_PLACE):
            equation, dtype = EQUATIONS[number % len(EQUATIONS)], DTYPES[number % len(DTYPES)]
            shapes = _shapes(rng, equation, dtype, place)
            starts = rng.integers(LARGEST_ELEMENTS // 64, size=len(shapes)) * 64
            operands = [
                supplies[dtype][at:][: math.prod(x)].reshape(x) for at, x in zip(starts, shapes)
            ]
            cases.append(_case(equation, operands, place))
        yield _row(place, cases, {"cases": cases})
        everywhere += cases
    yield _row("all", everywhere, {})


def _shapes(rng: Any, equation: str, dtype: str, place: str) -> list[tuple[int, ...]]:
    """Random proportions, grown until they reach a random time or the largest size."""
    terms = equation.replace("->", ",").split(",")
    proportions = {label: rng.uniform(1, 3) for label in sorted(set("".join(terms)))}
    wanted_s = math.exp(rng.uniform(math.log(SHORTEST_S), math.log(LONGEST_S)))
    scale, shapes = 2.0, []
    while True:
        grown = [tuple(round(scale * proportions[x]) for x in term) for term in terms]
        if max(map(math.prod, grown)) > LARGEST_ELEMENTS:
            return shapes
        shapes = grown[:-1]
        plan = hs.plan(equation, *shapes, dtype=dtype, device=_device(place))
        task = plan.report().tasks[0]
        seconds = task.compute_s if place == "GPU resident" else task.predicted_s
        if seconds >= wanted_s / 1.5:
            return shapes
        scale *= min(max((wanted_s / seconds) ** (1 / len(proportions)), 1.1), 1.5)


def _case(equation: str, operands: list[np.ndarray], place: str) -> dict[str, Any]:
    inputs, output = equation.split("->")
    corners = [
        each[tuple(slice(3 if label in output else None) for label in term)]
        for each, term in zip(operands, inputs.split(","))
    ]
    expected = np.einsum(equation, *corners, optimize=True)
    check = close_to(expected, lambda result: result[(slice(3),) * len(output)], 1e-3)
    given = [hs.put(x, device="gpu") for x in operands] if place == "GPU resident" else operands
    plan = hs.plan(equation, *given, device=_device(place))
    predicted_s = plan.predicted_s
    return {
        "equation": equation,
        "shapes": [each.shape for each in operands],
        "dtype": operands[0].dtype.name,
        "kernels": [step.kernels for step in plan.report().steps],
        "predicted_s": predicted_s,
        # Long enough for BLAS's threads to stop spinning after the reference.
        "actual_s": measure(lambda: plan(*given), check, 0.3, 3, 2).median_s,
    }


def _device(place: str) -> str:
    return "cpu" if place == "CPU" else "gpu"


def _row(place: str, cases: list[dict[str, Any]], notes: dict[str, Any]) -> Row:
    error = statistics.median(abs(x["predicted_s"] / x["actual_s"] - 1) for x in cases)
    actual_s = statistics.median(x["actual_s"] for x in cases)
    off, actual = (Timed(x, x, len(cases)) for x in (actual_s * (1 + error), actual_s))
    target = None if place in PLACES else Target(1.25, 1.1, is_ratio=True)
    case = f"median time plus median error, {place}"
    return Row(case, off, "median time", actual, target, {"median_error": error} | notes)
