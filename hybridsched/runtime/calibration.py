"""Measures a device through the same kernels and copies that run real work."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.backends.cpu.engine import CpuEngine
from hybridsched.backends.host_memory import private_block
from hybridsched.cost.profile import Curve, Kind, Link, Profile
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.program import (
    Address,
    Direct,
    Gemm,
    Instruction,
    Kernel,
    Loop,
    Permute,
    Program,
)
from hybridsched.model.routine import Routine
from hybridsched.model.units import KIB, MIB

if TYPE_CHECKING:
    from hybridsched.backends.gpu.engine import GpuEngine

_SIDES = (4, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_COPY_BYTES = (4 * KIB, 128 * KIB, 512 * KIB, 2 * MIB, 8 * MIB, 16 * MIB, 32 * MIB, 128 * MIB)
_POINT_S = 0.006  # spent on repeats of one size
_LONG_ENOUGH_S = 0.012  # a curve ends at the first size that takes this long
_GPU_REPEATS = 8  # launches between two waits, so that the wait does not count
_BLAS_SPIN_S = 0.15  # after a product OpenBLAS's threads spin, and would slow ours threefold
_LEAST_FREE_BYTES = 32 * MIB
_DOUBLE = np.dtype("float64")


def calibrate_cpu(engine: CpuEngine, model: str) -> Profile:
    memory = [_filled(32 * MIB) for _ in range(3)]
    probe = _Probe(engine, memory, repeats=1)
    return _profile(probe, "cpu", model, engine.team.threads, None)


def calibrate_gpu(engine: "GpuEngine", model: str, staging_threads: int) -> Profile:
    free_bytes = engine.card.free_bytes()
    if free_bytes < _LEAST_FREE_BYTES:
        raise MemoryLimitError(
            f"calibration needs {_LEAST_FREE_BYTES:,} bytes but the GPU has {free_bytes:,} free"
        )
    host = _filled(min(128 * MIB, free_bytes // 4 // MIB * MIB))
    memory = [engine.empty(host.shape, host.dtype) for _ in range(3)]
    for array in memory:
        engine.upload(host, array)
    probe = _Probe(engine, memory, _GPU_REPEATS)
    time.sleep(_BLAS_SPIN_S)
    return _profile(probe, "gpu", model, staging_threads, _link(engine, host, memory))


class _Probe:
    """Times single kernels on three arrays of bytes."""

    def __init__(self, engine: Any, memory: list[Any], repeats: int) -> None:
        self._engine, self._memory, self._repeats = engine, memory, repeats
        self.nbytes: int = memory[0].nbytes

    def seconds(self, kernel: Kernel, dtype: DType = _DOUBLE, repeats: int = 0) -> float:
        repeats = repeats or self._repeats
        launch = (Instruction(kernel, Address(0), Address(1), Address(2), 0),)
        program = Program(dtype, (launch,) * repeats, 0)
        run = self._engine.prepare(Routine(dtype, ((), (), ()), (), {(): program}, {}, {}, 0))
        return _typical_s(functools.partial(run, self._memory, None)) / repeats

    def curve(
        self, kernel: Callable[[int], Kernel], power: int, scale: int, dtype: DType = _DOUBLE
    ) -> Curve:
        sides = [n for n in _SIDES if n * n * dtype.itemsize <= self.nbytes]
        return _curve(
            (scale * n**power, functools.partial(self.seconds, kernel(n), dtype)) for n in sides
        )


def _profile(probe: _Probe, kind: Kind, model: str, threads: int, link: Link | None) -> Profile:
    elements = probe.nbytes // _DOUBLE.itemsize
    stream_s = probe.seconds(Permute((Loop(elements, 1, 0, 1),)))
    permute = probe.curve(_transposition, 2, 2 * _DOUBLE.itemsize)
    direct = probe.curve(_thin_product, 2, 4)
    gemm = {dtype.name: probe.curve(_square_product, 3, 1, dtype) for dtype in BLAS_DTYPES}
    one_s, two_s = (probe.seconds(_square_product(4), repeats=n) * n for n in (1, 2))
    launch_s = max(two_s - one_s, gemm["float64"].latency_s)
    return Profile(
        kind=kind,
        model=model,
        threads=threads,
        call_s=max(one_s - gemm["float64"].latency_s, 0.0) + 3e-6,
        launch_s=launch_s,
        gemm=gemm,
        direct=direct,
        permute=permute,
        memory_bytes_per_s=2 * probe.nbytes / stream_s,
        link=link,
    )


def _square_product(n: int) -> Gemm:
    return Gemm(Loop(n, n, 0, n), Loop(n, 0, 1, 1), Loop(n, 1, n, 0), ())


def _thin_product(n: int) -> Direct:
    return Direct((Loop(n, 4, 0, n), Loop(n, 0, 1, 1)), (Loop(4, 1, n, 0),), has_b=True)


def _transposition(n: int) -> Permute:
    return Permute((Loop(n, 1, 0, n), Loop(n, n, 0, 1)))


def _link(engine: "GpuEngine", host: Any, memory: list[Any]) -> Link:
    def curves() -> list[Curve]:
        sizes = [n for n in _COPY_BYTES if n <= host.nbytes]
        uploads = (functools.partial(engine.upload, host[:n], memory[0][:n]) for n in sizes)
        downloads = (functools.partial(engine.download, memory[0][:n], host[:n]) for n in sizes)
        return [
            Curve(tuple(map(float, sizes)), tuple(_typical_s(copy) for copy in copies))
            for copies in (uploads, downloads)
        ]

    half = host.nbytes // 2

    def both_ways() -> None:
        with engine.card.current():
            engine.transfers.upload(host[:half], memory[0].data.ptr, host.dtype)
            engine.transfers.download(host[half:], memory[1].data.ptr, host.dtype)
            engine.transfers.drain()

    upload, download = curves()
    unpin = engine.pin(host.ctypes.data, host.nbytes)
    try:
        upload_pinned, download_pinned = curves()
        duplex = host.nbytes / _typical_s(both_ways)
    finally:
        if unpin:
            unpin()
    return Link(upload, upload_pinned, download, download_pinned, duplex)


def _filled(nbytes: int) -> Any:
    """Values that are ordinary numbers in every float dtype: zeros run faster than real data."""
    memory = private_block(nbytes).memory
    pattern = np.random.default_rng(0).uniform(0.5, 1.0, MIB // 4).astype(np.float32)
    memory.view(np.float32).reshape(-1, pattern.size)[:] = pattern
    return memory


def _curve(points: Iterable[tuple[int, Callable[[], float]]]) -> Curve:
    sizes, seconds = [], []
    for size, measure in points:
        sizes.append(float(size))
        seconds.append(measure())
        if seconds[-1] > _LONG_ENOUGH_S and len(sizes) > 10:
            break
    # More work never takes less time, so a point above a later one was disturbed.
    for i in reversed(range(len(seconds) - 1)):
        seconds[i] = min(seconds[i], seconds[i + 1])
    return Curve(tuple(sizes), tuple(seconds))


def _typical_s(run: Callable[[], object]) -> float:
    """The lower quartile, which leaves out first runs and other programs' interruptions."""
    samples: list[float] = []
    while len(samples) < (2 if sum(samples) > 0.1 else 4) or (
        sum(samples[2:]) < _POINT_S and len(samples) < 24
    ):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return sorted(samples)[len(samples) // 4]
