"""Profiles of devices that we cannot measure: from a few rates, or from a like device's."""

from dataclasses import dataclass, replace

from hybridsched.cost.profile import NOMINAL_CPU, Curve, Kind, Link, Profile, linear_curve
from hybridsched.model.units import MIB

# The shapes of the curves follow calibrations of an H100 and of its host's Xeon.
_SIDES = (4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
_GPU_HALF_RATE_SIDE, _CORE_HALF_RATE_SIDE = 100, 16
_GPU_KERNEL_S, _GPU_LAUNCH_S, _GPU_CALL_S, _COPY_S = 3.5e-6, 1.2e-5, 2.2e-5, 2e-5
_GPU_BYTES_PER_MULTIPLY_ADD, _CPU_BYTES_PER_MULTIPLY_ADD = 13, 4  # of the direct kernel
_ONE_THREAD_BYTES, _ONE_THREAD_BYTES_PER_S = 8 * MIB, 4e9  # a smaller copy is staged by one
_STAGED_SHARE, _DUPLEX_SHARE = 0.8, 1.2  # of the pinned rate
_STAGING_THREADS = 8


@dataclass(frozen=True)
class Rates:
    """What large work reaches. For a CPU, on all its cores."""

    float64_flops: float
    float32_flops: float
    memory_bytes_per_s: float


def cpu_profile(model: str, cores: int, rates: Rates) -> Profile:
    core, memory = NOMINAL_CPU, rates.memory_bytes_per_s
    direct = min(cores * core.direct.rate, memory / _CPU_BYTES_PER_MULTIPLY_ADD)
    return replace(
        core,
        model=model,
        threads=cores,
        gemm=_products(rates, "cpu", cores),
        direct=linear_curve(core.direct.latency_s, direct),
        permute=linear_curve(core.permute.latency_s, min(cores * core.permute.rate, memory / 2)),
        memory_bytes_per_s=memory,
    )


def gpu_profile(model: str, rates: Rates, pcie_bytes_per_s: float) -> Profile:
    memory, pinned = rates.memory_bytes_per_s, linear_curve(_COPY_S, pcie_bytes_per_s)
    first_s = _COPY_S + _ONE_THREAD_BYTES / min(_ONE_THREAD_BYTES_PER_S, pcie_bytes_per_s)
    last_s = first_s + 1e9 / (_STAGED_SHARE * pcie_bytes_per_s)
    staged = Curve((1.0, _ONE_THREAD_BYTES, _ONE_THREAD_BYTES + 1e9), (_COPY_S, first_s, last_s))
    return Profile(
        kind="gpu",
        model=model,
        threads=_STAGING_THREADS,
        call_s=_GPU_CALL_S,
        launch_s=_GPU_LAUNCH_S,
        gemm=_products(rates, "gpu", 1),
        direct=linear_curve(_GPU_KERNEL_S, memory / _GPU_BYTES_PER_MULTIPLY_ADD),
        permute=linear_curve(_GPU_KERNEL_S, memory),
        memory_bytes_per_s=memory,
        link=Link(staged, pinned, staged, pinned, _DUPLEX_SHARE * pcie_bytes_per_s),
    )


def on_threads(profile: Profile, threads: int) -> Profile:
    """A CPU with another number of cores. Every rate, also that of memory, is in proportion."""
    if threads == profile.threads:
        return profile
    share = threads / profile.threads

    def scaled(curve: Curve) -> Curve:
        least_s = curve.latency_s
        seconds = (least_s + max(each - least_s, 0.0) / share for each in curve.seconds)
        return Curve(curve.sizes, tuple(seconds))

    return replace(
        profile,
        threads=threads,
        gemm={name: scaled(curve) for name, curve in profile.gemm.items()},
        direct=scaled(profile.direct),
        permute=scaled(profile.permute),
        memory_bytes_per_s=share * profile.memory_bytes_per_s,
    )


def _products(rates: Rates, kind: Kind, cores: int) -> dict[str, Curve]:
    latency_s = _GPU_KERNEL_S if kind == "gpu" else NOMINAL_CPU.launch_s
    half = _GPU_HALF_RATE_SIDE if kind == "gpu" else _CORE_HALF_RATE_SIDE * min(cores, 16)

    def curve(flops: float, per_multiply_add: int) -> Curve:
        seconds = (latency_s + per_multiply_add * n * n * (n + half) / flops for n in _SIDES)
        return Curve(tuple(float(n**3) for n in _SIDES), tuple(seconds))

    single, double = rates.float32_flops, rates.float64_flops
    return {
        "float32": curve(single, 2),
        "float64": curve(double, 2),
        "complex64": curve(single, 8),
        "complex128": curve(double, 8),
    }
