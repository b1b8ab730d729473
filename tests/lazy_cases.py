"""Random graphs of contractions, sums, factors and conjugations, each beside NumPy's answer."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import hybridsched as hs
from hybridsched.planning.formulas import sizing
from hybridsched.scheduling import live, progress

EQUATIONS = [
    "ab,bc->ac",
    "ab,cb->ca",
    "ab->ba",
    "ab,ab->ab",
    "aa,bc->cb",
    "ab,bc,cd->da",
    "ab,c->ab",
]
FACTORS = {"i": [2, -3], "f": [2, -0.5, np.float32(1.5)], "c": [2, 0.5j, 1 - 1j]}
DTYPES = [
    ["float64"],
    ["complex128", "float64"],
    ["int8", "int64"],
    ["float32", "int16", "complex64"],
]


@dataclass
class Case:
    roots: list
    expected: list
    tolerance: float

    def check(self, results):
        for found, expected in zip(results, self.expected, strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            allowed = self.tolerance * (expected.dtype.kind != "i") * max(abs(expected).max(), 1)
            assert abs(found - expected).max() <= allowed


@st.composite
def graphs(draw, sides=(1, 3, 7, 20), most_steps=9):
    side, dtypes = draw(st.sampled_from(sides)), draw(st.sampled_from(DTYPES))
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def array(*shape):
        dtype = np.dtype(draw(st.sampled_from(dtypes)))
        values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        values = values if dtype.kind == "c" else values.real
        made = (values * 1.5 if dtype.kind == "i" else values / side**0.5).astype(dtype)
        return made.T if draw(st.booleans()) else made

    made = [(hs.lazy(each), each) for each in (array(side, side) for _ in range(3))]

    def pick():
        return made[-1 - draw(st.integers(0, len(made) - 1))]

    for _ in range(draw(st.integers(1, most_steps))):
        (u, a), (v, b) = pick(), pick()
        step = draw(st.sampled_from(["contract", "contract", "+", "+", "-", "*", "conj"]))
        if step == "contract":
            equation = draw(st.sampled_from(EQUATIONS))
            terms = equation.split("->")[0].split(",")
            pairs = [pick() if len(term) == 2 else (array(side),) * 2 for term in terms]
            dtype = np.result_type(*(each for _, each in pairs))
            expected = np.einsum(equation, *(each.astype(dtype) for _, each in pairs))
            made.append((hs.contract(equation, *(each for each, _ in pairs)), expected))
        elif step == "*":
            factor = draw(st.sampled_from(FACTORS[np.result_type(*dtypes).kind]))
            made.append((factor * u, factor * a))
        else:
            made.append({"+": (u + v, a + b), "-": (u - v, a - b)}.get(step, (u.conj(), a.conj())))
    roots = [made[-1], *(pick() for _ in range(draw(st.integers(0, 2))))]
    if draw(st.booleans()):
        u, a = pick()
        roots.append((hs.contract("ab,ab->", u, u.conj()), np.einsum("ab,ab->", a, a.conj())))
    return Case(
        [x for x, _ in roots], [x for _, x in roots], 2e-3 if "float32" in dtypes else 1e-10
    )


def treat_as_large(monkeypatch, grain_s=1e-9, chain_s=0.0):
    """Small arrays are kept, spilt, cut and added up as large ones are."""
    monkeypatch.setattr(progress, "SMALL_BYTES", 64)
    monkeypatch.setattr(live, "_LEAST_SHARED_BYTES", 4096)
    monkeypatch.setattr("hybridsched.runtime.lazy.planner._CHAIN_S", chain_s)
    monkeypatch.setattr("hybridsched.scheduling.feedback.Ledger.slowdown", lambda *_: {})
    monkeypatch.setattr(sizing.Sizing, "grain_s", grain_s)
    for name in ("_CUT_SHARE", "_CUT_SHARE_ON_CLUSTER"):
        monkeypatch.setattr(f"hybridsched.runtime.lazy.planner.{name}", 1e9)
    monkeypatch.setattr("hybridsched.runtime.lazy.planner._plans.get", lambda _: None)
