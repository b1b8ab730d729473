"""How long factorisations take before any has been observed.

The tables are seconds for square complex128 matrices on an H100 and on one of its host's 16 busy
cores. They fit whole SVDs, checks included, of batches with sides from 16 to 512. How those times
divide between a call and its matrices, and between the eigensolver and the QR, is an estimate, as
are the larger sides and the other dtypes. Single precision costs as much as double, in which
it is factored.
"""

from collections.abc import Mapping

import numpy as np

from hybridsched.cost.profile import Curve, Profile
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.rows import gpu_lanes
from hybridsched.model.blocks.stacks import Factorisation, Floats, Method
from hybridsched.model.dtypes import DType


class _Table:
    """Seconds by the short side: straight between points on a log-log plot, to any size."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        last = max(seconds)
        points = {**seconds, last * 2**20: seconds[last] * 2.0**60}
        self._sides, self._seconds = np.log(list(points)), np.log(list(points.values()))

    def __call__(self, sides: Ints) -> Floats:
        return np.exp(np.interp(np.log(sides), self._sides, self._seconds))


_CORE_SVD = _Table({1: 4e-6, 4: 1e-5, 16: 1.2e-4, 32: 4e-4, 64: 2.3e-3, 128: 0.01, 512: 0.32})
_CORE_SHARE = {"svd": 1.0, "eigh": 0.5, "qr": 0.2}
_REAL_SHARE = 0.45
_CORE_MULTIPLY_ADDS_PER_S, _GPU_MULTIPLY_ADDS_PER_S = 1.3e10, 3.1e13

_EIGH = _Table({16: 3e-7, 32: 1e-6, 64: 3e-6, 128: 1.5e-5, 256: 1.3e-4, 512: 1.2e-3, 4096: 0.3})
_EIGH_CALL = _Table({32: 1.3e-3, 64: 1.7e-3, 128: 2.5e-3, 256: 6e-3, 512: 0.017, 2**20: 1.0})
_QR = _Table({16: 2e-7, 64: 2e-6, 128: 1.1e-5, 256: 1e-4, 512: 1.1e-3, 1024: 8e-3, 4096: 0.1})
_QR_CALL = _Table({32: 1.4e-3, 64: 1.5e-3, 128: 2e-3, 256: 3e-3, 2**20: 3e-3})
_SVD = {
    Method.BATCHED: _Table({16: 5e-6, 32: 8e-6}),
    Method.GRAM: _EIGH,
    Method.POLAR: _Table({32: 2.5e-3, 128: 5e-3, 512: 0.022, 1024: 0.055, 4096: 1.0}),
    Method.BIDIAGONAL: _Table({16: 8e-4, 32: 1.5e-3, 128: 0.011, 512: 0.062, 4096: 4.0}),
}

# One-sided Jacobi. It uses no tensor cores. A GPU's times fit matrices of 60 to 530 rows.
_CORE_SWEEPS, _PAIR_S, _DOUBLE_S = 8, 2.5e-8, 2.5e-10
_ROW_S, _ROW_POWER, _CARD_LANES, _TENSOR_GAIN = 1.8e-6, 1.35, 132 * 512, 1.5


def core_seconds(
    kind: Factorisation, dtype: DType, n: Ints, m: Ints, cpu: Profile | None
) -> Floats:
    """For each matrix, on one core. Without a profile, on the tables' own."""
    short, scale = np.minimum(n, m), _CORE_SHARE[kind] * (1 if dtype.kind == "c" else _REAL_SHARE)
    if cpu is not None:
        ratio = _CORE_MULTIPLY_ADDS_PER_S * cpu.threads / cpu.gemm["float64"].rate
        scale *= ratio**0.5  # factorisations depend on the peak rate less than products do
    return scale * _CORE_SVD(short) * (0.7 + 0.3 * np.maximum(n, m) / short)


def blas_speedup(n: Ints, m: Ints, threads: int) -> Floats:
    """Half of LAPACK's work is products with a vector, so that only large matrices gain."""
    return np.clip(np.sqrt(n * m) / 300, 1, threads**0.6)


def gpu_seconds(
    kind: Factorisation, dtype: DType, method: Method, n: Ints, m: Ints, gpu: Profile
) -> tuple[Floats, Floats]:
    """For stacks of these shapes: the time for the call, and that for each matrix in it."""
    short = np.minimum(n, m)
    call_s, each_s = _QR_CALL(short), _QR(short) * np.maximum(n, m) / short
    if kind == "eigh":
        call_s, each_s = _EIGH_CALL(short), _EIGH(short)
    elif kind == "svd":
        each_s = each_s + _SVD[method](short)
        if method in (Method.BATCHED, Method.GRAM):
            call_s = call_s + _EIGH_CALL(short)
    scale = (_GPU_MULTIPLY_ADDS_PER_S / gpu.gemm["float64"].rate) ** 0.5
    return call_s, each_s * scale * (1 if dtype.kind == "c" else _REAL_SHARE**0.5)


def copy_seconds(curve: Curve, nbytes: Floats) -> Floats:
    beyond = np.maximum(nbytes - curve.sizes[-1], 0) / curve.rate
    return (np.interp(nbytes, curve.sizes, curve.seconds) + beyond) * (nbytes > 0)


def rotation_core_seconds(n: Ints, pitch: Ints, parts: int, cpu: Profile) -> Floats:
    """For each matrix of n rows of `pitch` doubles, to make the rows orthogonal on one core."""
    speed = cpu.gemm["float64"].rate / cpu.threads / _CORE_MULTIPLY_ADDS_PER_S
    pairs = _CORE_SWEEPS / 2 * n * np.minimum(n, pitch // parts)
    return pairs * (_PAIR_S + pitch * (parts * _DOUBLE_S)) / speed**0.5


def rotation_gpu_seconds(n: Ints, pitch: Ints, gpu: Profile) -> tuple[Floats, Floats]:
    """For each matrix: the time of its steps one after another, and its share of the card's."""
    slowness = max(_GPU_MULTIPLY_ADDS_PER_S / gpu.gemm["float64"].rate / _TENSOR_GAIN, 1)
    serial_s = _ROW_S * n**_ROW_POWER
    return serial_s * slowness**0.5, serial_s * slowness * n * gpu_lanes(pitch) / (2 * _CARD_LANES)
