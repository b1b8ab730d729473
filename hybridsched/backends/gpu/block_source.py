"""The source of each block kernel for each kind of card. Needs no CuPy."""

import os
from dataclasses import dataclass
from importlib import resources

from hybridsched.errors import InputError
from hybridsched.model.blocks import program
from hybridsched.model.blocks.program import DEPTH_STEP, DOT, GPU_SIDES, LARGE
from hybridsched.model.dtypes import DType
from hybridsched.model.tilings import VARIANT_SETTING as SETTING
from hybridsched.model.units import KIB

TENSOR_CORES = {"sm_90": 90, "sm_80": 80, "portable": 0}
"""By the values of the setting."""

# Only data-centre cards multiply doubles on tensor cores quickly, and they have room for stages.
_BY_CAPABILITY = {(8, 0): 80, (9, 0): 90, (10, 0): 90}
_SHARED_BYTES = {90: 224 * KIB, 80: 160 * KIB, 0: 64 * KIB}
_RING_BYTES = 8 * KIB
_CONSTANTS = (
    "MAP_BITS START_BITS CONTEXT TERMS ROWS COLUMNS BATCHES DEPTH JOB_WORDS TERM_WORDS FLAG_BITS "
    "LEFT_DEPTH_FAST RIGHT_DEPTH_FAST BATCH_FAST WORKSPACE THIN DIRECT THIN_COLUMNS THIN_DEPTH "
    "DIRECT_ELEMENTS DEPTH_STEP DOT DOT_SIDE"
)


@dataclass(frozen=True)
class KernelSource:
    text: str
    threads: int
    shared_bytes: int


def tensor_cores(capability: tuple[int, int]) -> int:
    """The best that the card has, unless the setting asks for an older card's kernels."""
    best, chosen = _BY_CAPABILITY.get(capability, 0), os.environ.get(SETTING)
    if chosen and chosen not in TENSOR_CORES:
        raise InputError(f"{SETTING} must be one of {', '.join(TENSOR_CORES)}, not {chosen!r:.80}")
    return min(best, TENSOR_CORES[chosen]) if chosen else best


def render(kernel: int, dtype: DType, cores: int, overlaps: bool = False) -> KernelSource:
    is_complex = dtype.kind == "c"
    files, shared_bytes = ["block_machine.cu", "blocks.cu"], 0
    shape = {"THREADS": 128, "RESIDENT_BLOCKS": 4 if is_complex else 6, "STAGES": 1}
    if kernel == DOT:
        shape["RESIDENT_BLOCKS"] -= 1 + (not is_complex)  # its sums need the registers
    if kernel in GPU_SIDES:
        shape = _tile_shape(kernel, dtype, cores)
        files.append("block_tiles.cu")
        depth = shape["STAGES"] * shape["SHEETS"] * DEPTH_STEP
        shared_bytes = depth * 2 * shape["SIDE"] * dtype.itemsize + _RING_BYTES
    macros = {
        **{name: getattr(program, name) for name in _CONSTANTS.split()},
        "REAL": "double" if dtype.char in "dD" else "float",
        "COMPLEX": int(is_complex),
        "KERNEL": kernel,
        "OVERLAPS": int(overlaps),
        "GRAIN": program.GPU_GRAIN,
        "TENSOR_CORES": cores * (kernel in GPU_SIDES),
        **shape,
    }
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines += (resources.files(__package__).joinpath(x).read_text(encoding="utf-8") for x in files)
    return KernelSource("\n".join(lines), shape["THREADS"], shared_bytes)


def _tile_shape(kernel: int, dtype: DType, cores: int) -> dict[str, int]:
    """As many stages as shared memory holds, with the multiprocessor's registers all in use.

    Large tiles are quicker with one sheet, which leaves more of the first cache to the copies.
    """
    side = GPU_SIDES[kernel]
    resident = 128 // side // (2 if dtype.kind == "c" else 1)
    sheet_bytes = 2 * side * DEPTH_STEP * dtype.itemsize
    room = (_SHARED_BYTES[cores] // resident - _RING_BYTES) // sheet_bytes
    sheets = 2 if room >= 6 and cores and kernel != LARGE else 1
    stages = min(room // sheets, 4) if cores else 1
    return {
        "THREADS": 256,
        "SIDE": side,
        "SHEETS": sheets,
        "STAGES": stages,
        "RESIDENT_BLOCKS": resident,
    }
