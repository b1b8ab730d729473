"""A sweep of DMRG whose environments exceed the GPU's budget, beside the same one without."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import Row, Timed, need_gpu
from benchmarks.mps_timing import LANCZOS_STEPS, timing, within
from hybridsched.apps import mps

MIB = 2**20
SITES, BOND, RAMP = 64, 1000, (16, 64, 256, 512)
MEMORY_LIMIT = 160 * MIB
HOST_LIMITS = {"host memory": 8192 * MIB, "disk": MEMORY_LIMIT}
CHANNELS = 5  # of the Heisenberg chain's operator


def spilling() -> Iterator[Row]:
    """All sweeps start from one state, and the timed ones find their plans made."""
    cupy, model = need_gpu(), mps.xxz(SITES)
    options = {"cutoff": None, "tolerance": 0, "lanczos_steps": LANCZOS_STEPS, "device": "gpu"}
    bonds, noise = [*RAMP, BOND], [1e-4] * len(RAMP) + [0]
    grown = mps.dmrg(model, mps.neel(model), bonds, sweeps=len(bonds), noise=noise, **options)[1]
    start = mps.State(grown.sites, [_on_host(each) for each in grown.tensors], grown.schmidt)
    del grown
    within("the bond", abs(max(start.bonds) - BOND), 0.05 * BOND)
    sweep = functools.partial(mps.dmrg, model, start, [BOND], sweeps=1, noise=0, **options)
    unlimited, expected, notes = _measured(cupy, sweep, timing(sweep)[0])
    first_s = timing(functools.partial(sweep, memory_limit=MEMORY_LIMIT, host_limit=2**40))[0]
    squares = sum(int(x.legs[0].sizes @ x.legs[0].sizes) for x in start.tensors)
    common = {
        "bond": max(start.bonds),
        "memory_limit": MEMORY_LIMIT,
        "environment_bytes": 8 * CHANNELS * squares,
        "state_bytes": sum(each.nbytes for each in start.tensors),
        "unlimited_gpu_peak_bytes": notes["gpu_peak_bytes"],
    }
    for tier, host_limit in HOST_LIMITS.items():
        limited = functools.partial(sweep, memory_limit=MEMORY_LIMIT, host_limit=host_limit)
        timed, energy, notes = _measured(cupy, limited, first_s)
        notes |= common | {"host_limit": host_limit, "energy_deviation": abs(energy - expected)}
        case = f"Heisenberg {SITES}, χ = {BOND}, spilling to {tier}"
        yield Row(case, timed, "no limit", unlimited, None, notes)
        within("the energy", abs(energy - expected), 1e-10 * abs(expected))
        within("the GPU's peak", max(notes["gpu_peak_bytes"] - MEMORY_LIMIT, 0), 0)
        if bool(notes["spilt_to_disk_bytes"]) != (tier == "disk"):
            raise AssertionError(f"{notes['spilt_to_disk_bytes']:,} bytes went to disk")


def _on_host(tensor: Any) -> Any:
    """Not resident, so that every run starts with an empty GPU."""
    return type(tensor).from_blocks(tensor.blocks(), tensor.legs, tensor.total)


def _measured(cupy: Any, sweep: Any, first_s: float) -> tuple[Timed, float, dict[str, Any]]:
    with _pool_peaks(cupy) as peaks:
        seconds, (energy, state) = timing(sweep)
    spilt = {f"spilt_to_{tier}_bytes": n for tier, n in state.run.spilt_bytes.items()}
    return Timed(first_s, seconds, 1), energy, peaks | spilt


@contextlib.contextmanager
def _pool_peaks(cupy: Any) -> Iterator[dict[str, int]]:
    """The most that CuPy's pool has handed out, and has held, beyond what it had at the start."""
    pool, peaks = cupy.get_default_memory_pool(), {"gpu_peak_bytes": 0, "pool_peak_bytes": 0}
    gc.collect(), pool.free_all_blocks()
    used, held = pool.used_bytes(), pool.total_bytes()

    def allocate(nbytes: int) -> Any:
        memory = pool.malloc(nbytes)
        peaks["gpu_peak_bytes"] = max(peaks["gpu_peak_bytes"], pool.used_bytes() - used)
        peaks["pool_peak_bytes"] = max(peaks["pool_peak_bytes"], pool.total_bytes() - held)
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        yield peaks
    finally:
        cupy.cuda.set_allocator(pool.malloc)
