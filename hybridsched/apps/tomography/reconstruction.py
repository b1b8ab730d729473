"""The reconstructors and their errors, from one graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched import linalg
from hybridsched.apps.tomography import wavefront
from hybridsched.apps.tomography.covariance import covariances
from hybridsched.apps.tomography.system import System, target_sensor
from hybridsched.checks import check_callback, checked_cluster
from hybridsched.errors import InputError
from hybridsched.toolkit import result_of


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """Each tuple and array has an entry for each of the system's targets."""

    system: System
    reconstructors: tuple[np.ndarray, ...] | None = field(repr=False)
    """R, which takes the stars' slopes to the target's."""
    error_covariances: tuple[np.ndarray, ...] = field(repr=False)
    """Of the target's slopes less R's estimate, in arcseconds²."""

    @property
    def slope_error_arcsec(self) -> np.ndarray:
        """The root mean square of a slope's error."""
        return np.sqrt([max(each.diagonal().mean(), 0.0) for each in self.error_covariances])

    @functools.cached_property
    def wavefront_error_nm(self) -> np.ndarray:
        """The root mean square of the wavefront that fits those errors best, without piston."""
        sensor = target_sensor(self.system, (0.0, 0.0))
        return np.array([wavefront.error_nm(sensor, each) for each in self.error_covariances])


def reconstruct(
    system: System,
    *,
    reconstructors: bool = True,
    tile: int | None = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: Callable[[Any], object] | None = None,
) -> Reconstruction:
    """Solve R Cmm = Ctm for each target, and form its error covariance Ctt - R Cmt.

    Without `reconstructors` only the errors are made, which halves the solves. The other keywords
    are those of `linalg.cholesky`.
    """
    check_callback(report, "report")
    cluster = checked_cluster(cluster or None)
    errors, transposes = _graph(system, tile)
    wanted = [*errors, *transposes * reconstructors]
    try:
        values = _computed(wanted, cluster, report, device=device, memory_limit=memory_limit)
    except hs.SingularError as error:
        raise InputError(
            f"measurement {error.pivot - 1:,} follows from those before it, so there is no "
            "reconstructor; give the guide stars some noise"
        ) from error
    made = tuple(each.T for each in values[len(errors) :]) if reconstructors else None
    return Reconstruction(system, made, tuple(values[: len(errors)]))


def _graph(system: System, tile: int | None) -> tuple[list[Any], list[Any]]:
    """With Cmm = L Lᵀ and W = L⁻¹ Cmt, the error's covariance is Ctt - Wᵀ W and Rᵀ is L⁻ᵀ W."""
    measured, crossed, target = covariances(system)
    factor, prior = linalg.cholesky(hs.lazy(measured), tile=tile), hs.lazy(target)
    whitened = [linalg.solve_triangular(factor, hs.lazy(x), lower=True, tile=tile) for x in crossed]
    errors = [prior - hs.contract("mi,mj->ij", each, each) for each in whitened]
    return errors, [linalg.solve_triangular(factor, x, "T", True, tile=tile) for x in whitened]


def _computed(
    lazies: Sequence[Any], cluster: Any, report: Callable[[Any], object] | None, **options: Any
) -> Sequence[np.ndarray]:
    job: Any
    if cluster:
        job = cluster.submit(*lazies, **options)
        values = result_of(job)
    else:
        job = hs.plan(*lazies, **options)
        values = job()
    if report:
        report(job.report())
    return values if len(lazies) > 1 else [values]
