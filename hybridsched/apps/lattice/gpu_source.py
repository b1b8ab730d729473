"""Renders the CUDA kernels. It needs no CuPy."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from hybridsched.apps.lattice.fermions import CORNERS
from hybridsched.apps.lattice.formulas import Formula, Statement
from hybridsched.apps.lattice.geometry import TILE
from hybridsched.apps.lattice.kernels import CLOVER_ON_ALL, CLOVER_ON_X, PLAIN

HOP_THREADS, FORMULA_THREADS, TOTAL_THREADS = 128, 256, 512
PACKED_VALUES = 4  # of a cell
# By the size of an element.
_REALS = {4: "float", 8: "float", 16: "double"}
_CELLS = {4: "Packed", 8: "float2", 16: "double2"}
_LINK_CELLS = {8: "float4", 16: "double2"}
# Blocks of hops that a multiprocessor must have room for, by the kind and the size of an element.
_BLOCKS = {(True, 4): 4, (True, 8): 4, (True, 16): 2, (False, 8): 4, (False, 16): 3}


class HopKernel(NamedTuple):
    itemsize: int
    has_half_links: bool
    columns: tuple[int, ...]
    """That are stored of the links of each reach. Wilson fermions have one reach."""
    has_ghosts: bool = False
    mode: int = PLAIN
    sums: int = 0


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
        "SUMS": kernel.sums,
        "THREADS": HOP_THREADS,
        "BLOCKS": _BLOCKS[is_wilson, kernel.itemsize],
    }
    link_cell = "Fixed" if kernel.has_half_links else _LINK_CELLS[kernel.itemsize]
    types = {
        "real": real,
        "pair": f"{real}2",
        "Cell": _CELLS[kernel.itemsize],
        "LinkCell": link_cell,
    }
    return _text(macros, types, "hops.cu")


def width(itemsizes: Sequence[int]) -> int:
    """The elements that a thread takes at once: a packed cell, or 16 bytes of the widest field."""
    return PACKED_VALUES if min(itemsizes) == 4 else 16 // max(itemsizes)


def render_formula(formula: Formula, itemsizes: Sequence[int]) -> str:
    sizes, numbers = dict(zip(formula.fields, itemsizes)), formula.coefficients
    cells = {x: "float4" if width(itemsizes) == 2 else _CELLS[size] for x, size in sizes.items()}
    parameters = [f"{cell}* __restrict__ all_{name}" for name, cell in cells.items()]
    parameters += [f"double2 constant_{x}, unsigned long long factors_{x}" for x in numbers]
    loads = [f"{_REALS[size]}2 own_{name}[WIDTH];" for name, size in sizes.items()]
    loads += [f"load(own_{name}, all_{name}, i);" for name in formula.read]
    body = [_statement(each, sizes, numbers) for each in formula.statements]
    for n, (u, v) in enumerate(formula.products):
        call = f"add_norm(sums[{n}]" if u == v else f"add_dot(sums[{n}], own_{u}[k]"
        body.append(f"{call}, own_{v}[k]);")
    macros = {
        "THREADS": FORMULA_THREADS,
        "WIDTH": width(itemsizes),
        "SUMS": len(formula.products),
        "COEFFICIENTS": len(numbers),
        "PARAMETERS": ", ".join(parameters),
        "PREPARE": " ".join(
            f"if (threadIdx.x == 32 * {n}) coefficients[{n}] = "
            f"coefficient(constant_{name}, factors_{name}, board);"
            for n, name in enumerate(numbers)
        ),
        "LOADS": " ".join(loads),
        "BODY": " ".join(body),
        "STORES": " ".join(f"store(all_{name}, i, own_{name});" for name in formula.written),
    }
    return _text(macros, {}, "formula.cu")


def render_total(sums: int) -> str:
    return _text({"THREADS": TOTAL_THREADS, "SUMS": sums}, {}, "total.cu")


def _statement(statement: Statement, sizes: Mapping[str, int], numbers: Sequence[str]) -> str:
    pair = f"{_REALS[max(sizes[name] for name in statement.fields)]}2"
    total = f"{pair}{{}}"
    for sign, coefficient, name in statement.terms:
        value = f"turned(converted<{pair}>(own_{name}[k]), {1 - sign})"
        if coefficient:
            factor = f"converted<{pair}>(coefficients[{numbers.index(coefficient)}])"
            total = f"add_product({total}, {factor}, {value})"
        else:
            total = f"add_scaled({total}, 1, {value})"
    target = statement.target
    return f"own_{target}[k] = converted<{_REALS[sizes[target]]}2>({total});"


def _text(macros: Mapping[str, object], types: Mapping[str, str], name: str) -> str:
    """In ASCII, since CuPy writes it to a file in the locale's encoding."""
    names = "pairs.cu", "cells.cu", "sums.cu", name
    *shared, own = (files(__package__).joinpath(each).read_text("ascii") for each in names)
    defined = (f"#define {key} {value}\n" for key, value in {"TILE": TILE, **macros}.items())
    return "".join([*defined, *shared, *(f"using {x} = {y};\n" for x, y in types.items()), own])
