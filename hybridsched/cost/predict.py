"""Predicted times of kernels, programs and pipelines."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hybridsched.cost.profile import Curve, Link, Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.program import (
    THIN_COLUMNS_AT_ONCE,
    Deep,
    Direct,
    Gemm,
    Instruction,
    Kernel,
    Loop,
    Thin,
    as_deep,
    as_thin,
    iterations,
)

# The extents of m or n, and of k, at which a product runs at half its rate: about the
# register tile of a CPU's BLAS, and a quarter of cuBLAS's block tile.
_HALF_RATE_EXTENTS = {"cpu": (8, 4), "gpu": (24, 8)}
# What each product of a batch costs however small it is.
_PER_MATRIX_S = {"cpu": 6e-8, "gpu": 2e-9}
# A batch runs on our threads, which compete with BLAS's spinning ones, or pays for a barrier in
# every product. Either way it takes about this much longer than one product of the same work.
_CPU_BATCH_LOSS, _CPU_BATCH_FADES = 2, 4e6
# With two short sides, a CPU's BLAS packs the long factor and clears the result in passes of their
# own, which nothing hides.
_SLIM_SIDE = 32
# A matrix times a vector only reads, which is this much quicker than copying.
_READ_GAIN = 1.3
# In double precision a GPU lowers its clock within milliseconds, sooner than calibration shows,
# and cuBLAS has slower kernels for rows that do not start at 16 bytes.
_HOT_LOSS, _HOT_S, _UNALIGNED_LOSS = 1.2, 1e-3, 1.25
# What each run of an innermost loop costs NumPy's iterator, in multiply-adds.
_CPU_INNER_LOOP_COST = 16
# And a complex term of its sums of products, which unlike real ones use no vector instructions.
_CPU_COMPLEX_TERM_COST = 10
# NumPy's loops, on our threads, stream at about half the rate of BLAS on its own.
_EINSUM_TRAFFIC = 2
# The thin kernel's share of a plain copy's rate, and of cuBLAS's in single precision. In double
# it gets half of that, since it uses no tensor cores. Estimates, not calibrated.
_THIN_MEMORY_SHARE, _THIN_ARITHMETIC_SHARE = 0.85, 0.45
# A GPU moves memory in runs of this length, and pays extra for rows that interleave.
_LEAST_RUN_BYTES, _INTERLEAVED_LOSS = 64, 1.5
# Staging has a fixed cost that the calibrated sizes do not outgrow; this bounds what is gained.
_STAGED_SHARE_OF_PINNED = 0.85
# The share of the shorter of copies and compute that jitter keeps from being hidden.
_OVERLAP_LOSS = 0.05

PYTHON_S = 2e-4
"""Steps this short spend most of their time in the interpreter."""

DTYPE_NAMES = {"f": "float32", "d": "float64", "F": "complex64", "D": "complex128"}
"""By `dtype.char`, since `dtype.name` takes microseconds."""


def kernel_s(kernel: Kernel, dtype: DType, profile: Profile) -> float:
    if isinstance(kernel, Gemm):
        return _gemm_s(kernel, dtype, profile)
    if isinstance(kernel, Direct):
        if profile.kind == "gpu" and (deep := as_deep(kernel)):
            return _deep_s(deep, dtype, profile)
        thin = as_thin(kernel) if profile.kind == "gpu" else None
        return _thin_s(thin, dtype, profile) if thin else _direct_s(kernel, dtype, profile)
    return profile.permute(2 * iterations(kernel.kept) * dtype.itemsize)


def launch_shares_s(launch: Sequence[Instruction], dtype: DType, profile: Profile) -> list[float]:
    """Each instruction's share of a launch's time: together they pay one latency."""
    saved_s = profile.direct.latency_s * (1 - 1 / len(launch))
    return [max(kernel_s(each.kernel, dtype, profile) - saved_s, 0.0) for each in launch]


def multiply_add_rate(dtype: DType, profile: Profile) -> float:
    name = DTYPE_NAMES.get(dtype.char)
    return profile.gemm[name].rate if name else profile.direct.rate


@functools.lru_cache(maxsize=64)
def copy_curve(link: Link, outward: bool, pinned: bool) -> Curve:
    """Past the calibrated sizes, a staged copy goes on at the slope of the last two."""
    direct = link.download_pinned if outward else link.upload_pinned
    curve = link.download if outward else link.upload
    if pinned or len(curve.sizes) < 2:
        return direct if pinned else curve
    (small, large), (small_s, large_s) = curve.sizes[-2:], curve.seconds[-2:]
    slope = max((large_s - small_s) / (large - small), 1 / (_STAGED_SHARE_OF_PINNED * direct.rate))
    more_s = 63 * large * min(slope, 1 / curve.rate)
    return Curve((*curve.sizes, 64 * large), (*curve.seconds, large_s + more_s))


class Copies(NamedTuple):
    """How often a piece of one array is copied, and what each time takes."""

    times: float
    each_s: float
    each_bytes: int


def pipeline_s(
    inward: Sequence[Copies], compute_s: float, outward: Sequence[Copies], pieces: int, link: Link
) -> float:
    """The first piece arrives and computes, and the last tile leaves, with nothing to hide them."""
    ends_s = sum(each.each_s for each in (*inward, *outward)) + compute_s / pieces
    upload_s, download_s = (sum((x.times - 1) * x.each_s for x in way) for way in (inward, outward))
    busy_s = max(compute_s * (1 - 1 / pieces), download_s)
    # Inputs travel only one piece ahead, so a copy that is longer than a piece stalls the rest.
    stalls_s = sum((x.times - 1) * max(x.each_s - busy_s / pieces, 0.0) for x in inward)
    moved = sum((each.times - 1) * each.each_bytes for each in (*inward, *outward))
    middle_s = max(upload_s, busy_s + stalls_s)
    middle_s = max(middle_s, moved / link.duplex_bytes_per_s)
    return ends_s + middle_s + _OVERLAP_LOSS * min(compute_s, upload_s + download_s)


def _gemm_s(gemm: Gemm, dtype: DType, profile: Profile) -> float:
    m, n, k, count = gemm.m.extent, gemm.n.extent, gemm.k.extent, gemm.count
    wide, deep = _HALF_RATE_EXTENTS[profile.kind]
    curve = profile.gemm[DTYPE_NAMES[dtype.char]]
    # A GPU takes the longest batch loop in one launch, and the others launch by launch.
    launches = 1
    if profile.kind == "gpu" and gemm.batch:
        launches = count // max(loop.extent for loop in gemm.batch)
    work = m * n * k * count / launches
    # The curve already holds the losses of a cube of this much work; add those of the shape.
    side = work ** (1 / 3)
    loss = (1 + wide / m) * (1 + wide / n) * (1 + deep / k)
    loss /= (1 + wide / side) ** 2 * (1 + deep / side)
    elements = m * k * _span(gemm.batch, 1) + k * n * _span(gemm.batch, 2) + m * n * count
    memory_s = elements * dtype.itemsize / profile.memory_bytes_per_s
    if profile.kind == "cpu" and min(m, n) == count == 1:
        rate = _READ_GAIN * profile.streaming_bytes_per_s
        return curve.latency_s + elements * dtype.itemsize / rate
    if profile.kind == "gpu" and dtype.char in "dD":
        loss *= _sustained_loss(gemm, dtype, curve(work))
    # A thin product waits for memory, not for the tile that it leaves half empty.
    arithmetic_s = launches * curve(work if min(m, n) == 1 else work * loss)
    latency_s = launches * max(curve.latency_s, profile.launch_s if launches > 1 else 0.0)
    if profile.kind == "cpu" and count == 1 and min(m, n) > 1 and max(min(m, n), k) <= _SLIM_SIDE:
        return arithmetic_s + memory_s
    if profile.kind == "cpu" and count > 1 and profile.threads > 1:
        batch_loss = 1 + (_CPU_BATCH_LOSS - 1) / (1 + m * n * k / _CPU_BATCH_FADES)
        arithmetic_s, memory_s = batch_loss * arithmetic_s, batch_loss * memory_s
    return max(arithmetic_s, latency_s + memory_s) + (count - 1) * _PER_MATRIX_S[profile.kind]


def _sustained_loss(gemm: Gemm, dtype: DType, seconds: float) -> float:
    strides = (x for loop in (gemm.m, gemm.n, gemm.k) for x in loop[1:3] if loop.extent > 1)
    is_aligned = all(x <= 1 or x * dtype.itemsize % 16 == 0 for x in strides)
    return (1 if is_aligned else _UNALIGNED_LOSS) * (1 + (_HOT_LOSS - 1) / (1 + _HOT_S / seconds))


def _direct_s(direct: Direct, dtype: DType, profile: Profile) -> float:
    outputs, loops = iterations(direct.kept), direct.kept + direct.summed
    work = float(direct.multiply_adds)
    if profile.kind == "gpu":
        work += outputs * len(direct.kept) * 2  # each thread divides its way to its element
    elif loops:
        inner = min(loops, key=lambda loop: abs(loop.a) + abs(loop.b) + abs(loop.c))
        is_slow = dtype.kind == "c" and direct.has_b and direct.summed
        work *= (_CPU_COMPLEX_TERM_COST if is_slow else 1) + _CPU_INNER_LOOP_COST / inner.extent
        work *= 1 if direct.kept else profile.threads  # threads share out kept loops only
    elements = _span(loops, 1) + _span(loops, 2) + outputs
    memory_s = elements * dtype.itemsize / profile.memory_bytes_per_s
    if profile.kind == "cpu":
        memory_s *= _EINSUM_TRAFFIC
    return max(profile.direct(work), profile.direct.latency_s + memory_s)


def _thin_s(thin: Thin, dtype: DType, profile: Profile) -> float:
    rows, terms, columns = map(iterations, (thin.rows, thin.summed, thin.columns))
    moved = terms * _scatter(thin.rows, 1, terms, dtype) + columns * _scatter(
        thin.rows, 3, columns, dtype
    )
    memory_s = rows * moved * dtype.itemsize / (_THIN_MEMORY_SHARE * profile.memory_bytes_per_s)
    rate = _plain_rate(dtype, profile)
    padded = columns + -columns % min(columns, THIN_COLUMNS_AT_ONCE)
    return profile.direct.latency_s + math.hypot(memory_s, rows * terms * padded / rate)


def _deep_s(deep: Deep, dtype: DType, profile: Profile) -> float:
    """It shares the thin kernel's rates. Short runs within a sheet waste what is read."""
    terms, left, inner, moved = iterations(deep.summed), deep.depth(dtype), list[Loop](), 0.0
    for loop in reversed(deep.summed):
        inner.append(loop._replace(extent=min(loop.extent, left)))
        left = -(-left // loop.extent)
    for lines, array in ((deep.rows, 1), (deep.columns, 2)):
        run = 1
        for loop in sorted((*inner, *lines), key=lambda each: abs(each[array])):
            run *= loop.extent if abs(loop[array]) == run else 1
        moved += iterations(lines) * max(1.0, _LEAST_RUN_BYTES / (run * dtype.itemsize))
    memory_s = terms * moved * dtype.itemsize / (_THIN_MEMORY_SHARE * profile.memory_bytes_per_s)
    arithmetic_s = terms * 2 ** sum(deep.bits) / _plain_rate(dtype, profile)
    return profile.direct.latency_s + math.hypot(memory_s, arithmetic_s)


def _plain_rate(dtype: DType, profile: Profile) -> float:
    """Of a GPU's multiply-adds without tensor cores, on factors in shared memory."""
    rate = profile.gemm["complex64" if dtype.kind == "c" else "float32"].rate
    return rate * _THIN_ARITHMETIC_SHARE / (2 if dtype.char in "dDlLqQ" else 1)


def _scatter(rows: Sequence[Loop], array: int, width: int, dtype: DType) -> float:
    """How much more than their own bytes it costs to reach neighbouring rows of this width."""
    run = 1
    for loop in reversed(rows):
        if abs(loop[array]) > run * width:
            break
        run *= loop.extent
    loss = 1.0 if abs(rows[-1][array]) == 1 else _INTERLEAVED_LOSS
    return loss * max(1.0, _LEAST_RUN_BYTES / (run * dtype.itemsize))


def _span(loops: Sequence[Loop], array: int) -> int:
    return iterations([loop for loop in loops if loop[array]])
