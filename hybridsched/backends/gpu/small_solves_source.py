"""The source and the shape of each kernel for small factorisations and solves. Needs no CuPy."""

from importlib import resources
from typing import NamedTuple

from hybridsched.backends import small_solves
from hybridsched.model.dtypes import DType
from hybridsched.model.units import KIB

_FIELDS = "ORDER", "COLUMNS", "A", "B", "FACTOR", "PIVOTS", "SOLUTION", "STATUS"
_FLAGS = "LOWER", "TRANSPOSED", "CONJUGATED", "UNIT", "CHOLESKY", "LU", "FACTORISES"
_ROW_BYTES = 384  # of the rows that a lane keeps in registers


class Source(NamedTuple):
    name: str
    dtype: DType
    cores: int
    """As `block_source.tensor_cores` gives them."""
    shape: tuple[tuple[str, int], ...]

    def render(self) -> str:
        macros = {
            **{f"FIELD_{name}": getattr(small_solves, name) for name in _FIELDS},
            **{f"FLAG_{name}": getattr(small_solves, name) for name in _FLAGS},
            "FIELDS": small_solves.FIELDS,
            "REAL": "double" if self.dtype.char in "dD" else "float",
            "IS_COMPLEX": int(self.dtype.kind == "c"),
            "TENSOR_CORES": self.cores,
            "STAGES": 2 if self.cores else 1,
            "OVERLAPS": 0,
            **dict(self.shape),
        }
        lines = [f"#define {name} {value}" for name, value in macros.items()]
        for name in ("block_machine.cu", "small_solves.cu", f"small_solves_{self.name}.cu"):
            lines.append(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))
        return "\n".join(lines)


class Kernel(NamedTuple):
    source: Source
    threads: int
    shared_bytes: int
    tasks: int = 1
    """For each block. A task is a matrix, with up to `columns` of its right-hand sides."""
    columns: int = 0


def tiny(dtype: DType, cores: int, n: int, is_cholesky: bool, is_lower: bool) -> Kernel:
    lanes = _tiny_lanes(dtype, n) if is_cholesky else _power_from(n)
    room = (n * (n + 1) // 2 if is_cholesky else n * (n | 1)) | 1
    warp_bytes = 32 // lanes * room * dtype.itemsize
    warps = 4 if warp_bytes <= 9 * KIB else 2
    shape = {"N": n, "LANES": lanes, "ROOM": room, "WARPS": warps}
    shape |= {"IS_CHOLESKY": int(is_cholesky), "IS_LOWER": int(is_lower)}
    source = Source("tiny", dtype, cores, tuple(shape.items()))
    return Kernel(source, 32 * warps, warps * warp_bytes, warps * 32 // lanes)


def cholesky(dtype: DType, cores: int, longest: int, is_many: bool) -> Kernel:
    """Warps wait for each other at every panel, so many matrices are quicker with fewer each."""
    width, most = 16 if dtype.kind == "c" else 32, 4
    shape = {"WIDTH": width, "WARPS": most, "BLOCKS": 2, "UNROLLED": 4}
    warps = min(-(-longest // (128 if is_many else 32)), most)
    shared_bytes = (width * width + warps * 32 * (width + 1)) * dtype.itemsize
    return Kernel(Source("cholesky", dtype, cores, tuple(shape.items())), 32 * warps, shared_bytes)


def lu(dtype: DType, cores: int, longest: int) -> Kernel:
    """Cards without tensor cores for doubles may have only 64 KiB for the panel and the rest."""
    width = min((128 if cores else 64) // dtype.itemsize, 16)
    shape = ("WIDTH", width), ("LARGEST", small_solves.LARGEST)
    threads = -(-longest // 32) * 32
    return Kernel(Source("lu", dtype, cores, shape), threads, longest * width * dtype.itemsize)


def substitute(dtype: DType, cores: int, longest: int, widest: int, is_stack: bool) -> Kernel:
    lanes = min(_power_from(longest), 32) if is_stack else 32
    columns = 1 if widest <= 1 else 4
    team_bytes = longest * columns * dtype.itemsize
    teams = min(128 // lanes, 32 * KIB // team_bytes)
    source = Source("substitute", dtype, cores, (("LANES", lanes), ("COLUMNS", columns)))
    return Kernel(source, teams * lanes, teams * team_bytes, teams, columns)


def _tiny_lanes(dtype: DType, n: int) -> int:
    """Fewer lanes share fewer values, until their rows crowd other warps out."""
    for lanes in (1, 2, 4, 8, 16):
        values = sum(min(end, n) for end in range(lanes, n + lanes, lanes))
        if values * dtype.itemsize <= _ROW_BYTES:
            return lanes
    return 32


def _power_from(n: int) -> int:
    return 1 << (n - 1).bit_length()
