"""Renders the CUDA kernels. It needs no CuPy."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from hybridsched.apps.lattice.fermions import CORNERS
from hybridsched.apps.lattice.formulas import Formula, Statement
from hybridsched.apps.lattice.geometry import TILE
from hybridsched.apps.lattice.kernels import CLOVER_ON_ALL, CLOVER_ON_X, PLAIN

HOP_THREADS, FORMULA_THREADS = 128, 256
_REALS = {8: "float", 16: "double"}
# Blocks of hops that a multiprocessor must have room for, by the kind and the size of an element.
_BLOCKS = {(True, 8): 4, (True, 16): 2, (False, 8): 6, (False, 16): 4}


class HopKernel(NamedTuple):
    itemsize: int
    columns: tuple[int, ...]
    """That are stored of the links of each reach. Wilson fermions have one reach."""
    has_ghosts: bool = False
    mode: int = PLAIN


def render_hops(kernel: HopKernel) -> str:
    real, is_wilson = _REALS[kernel.itemsize], len(kernel.columns) == 1
    rows = CORNERS.reshape(8, 2)
    codes = 4 * abs(rows).argmax(1) + np.round(np.angle(rows.sum(1)) / (np.pi / 2)).astype(int) % 4
    macros = {
        "WILSON": int(is_wilson),
        "CORNERS": f"{sum(int(code) << 4 * i for i, code in enumerate(codes)):#x}u",
        "NEAR_COLUMNS": kernel.columns[0],
        "FAR_COLUMNS": kernel.columns[-1],
        "HAS_GHOSTS": int(kernel.has_ghosts),
        "MODE": kernel.mode,
        "CLOVER_ON_X": CLOVER_ON_X,
        "CLOVER_ON_ALL": CLOVER_ON_ALL,
        "TILE": TILE,
        "THREADS": HOP_THREADS,
        "BLOCKS": _BLOCKS[is_wilson, kernel.itemsize],
    }
    return f"using real = {real};\nusing pair = {real}2;\n{_text(macros, 'hops.cu')}"


def width(itemsizes: Sequence[int]) -> int:
    """The elements that a thread takes at once: 16 bytes of the widest field."""
    return 16 // max(itemsizes)


def render_formula(formula: Formula, itemsizes: Sequence[int]) -> str:
    sizes = dict(zip(formula.fields, itemsizes))
    groups = {name: f"Group<{_REALS[size]}2>" for name, size in sizes.items()}
    parameters = [f"{group}* __restrict__ all_{name}" for name, group in groups.items()]
    parameters += [f"double {x}_{part}" for x in formula.coefficients for part in ("re", "im")]
    loads = [f"{groups[x]} own_{x}{f' = all_{x}[i]' * (x in formula.read)};" for x in groups]
    body = [_statement(each, sizes) for each in formula.statements]
    for n, pair in enumerate(formula.products):
        u, v = (f"converted<double2>(own_{name}.at[k])" for name in pair)
        is_norm = pair[0] == pair[1]
        part = ".x" * is_norm
        body.append(f"sums[{n}]{part} = add_product(sums[{n}], conjugate({u}), {v}){part};")
    macros = {
        "THREADS": FORMULA_THREADS,
        "WIDTH": width(itemsizes),
        "SUMS": len(formula.products),
        "PARAMETERS": ", ".join(parameters),
        "LOADS": " ".join(loads),
        "BODY": " ".join(body),
        "STORES": " ".join(f"all_{name}[i] = own_{name};" for name in formula.written),
    }
    return _text(macros, "formula.cu")


def _statement(statement: Statement, sizes: Mapping[str, int]) -> str:
    pair = f"{_REALS[max(sizes[name] for name in statement.fields)]}2"
    total = f"{pair}{{}}"
    for sign, coefficient, name in statement.terms:
        value = f"turned(converted<{pair}>(own_{name}.at[k]), {1 - sign})"
        if coefficient:
            factor = f"converted<{pair}>(double2{{{coefficient}_re, {coefficient}_im}})"
            total = f"add_product({total}, {factor}, {value})"
        else:
            total = f"add_scaled({total}, 1, {value})"
    target = statement.target
    return f"own_{target}.at[k] = converted<{_REALS[sizes[target]]}2>({total});"


def _text(macros: Mapping[str, object], name: str) -> str:
    """In ASCII, since CuPy writes it to a file in the locale's encoding."""
    sources = (files(__package__).joinpath(x).read_text("ascii") for x in ("pairs.cu", name))
    return "".join([*(f"#define {key} {value}\n" for key, value in macros.items()), *sources])
