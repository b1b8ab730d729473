"""The `tomography` command."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from hybridsched.cli import figures, output
from hybridsched.cli.options import (
    Json,
)
from hybridsched.cli.place import Place, placed
from hybridsched.cli.results import check_file
from hybridsched.errors import InputError
from hybridsched.formats.writing import write_npz
from hybridsched.runtime.report import Report, table

if TYPE_CHECKING:
    from hybridsched.apps.tomography import Reconstruction, System

RESULT_VERSION = 1
_GRID, _FIELD_ARCSEC = 7, 60.0

File = Annotated[Path | None, typer.Argument(help="A system, as .yaml or .json.")]


@placed
def tomography(
    file: File = None,
    diameter: Annotated[float | None, typer.Option(help="Of the pupil, in metres.")] = None,
    obstruction: Annotated[float | None, typer.Option(help="Its dark share.")] = None,
    lenslets: Annotated[int | None, typer.Option(help="Across a guide star's sensor.")] = None,
    target_lenslets: Annotated[int | None, typer.Option(help="Across a target's.")] = None,
    r0: Annotated[
        float | None, typer.Option(help="Fried's parameter at 500 nm, in metres.")
    ] = None,
    outer_scale: Annotated[float | None, typer.Option(help="In metres.")] = None,
    stars: Annotated[int | None, typer.Option(help="So many guide stars on a ring.")] = None,
    radius: Annotated[float | None, typer.Option(help="Of the ring, in arcseconds.")] = None,
    laser_height: Annotated[float | None, typer.Option(help="Of all stars, in metres.")] = None,
    noise: Annotated[float | None, typer.Option(help="Of all slopes, in arcseconds.")] = None,
    grid: Annotated[int | None, typer.Option(help="Targets along a side of a square.")] = None,
    field: Annotated[float | None, typer.Option(help="The square's side, in arcseconds.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the matrices, as .npz.")] = None,
    reconstructors: Annotated[bool, typer.Option(help="Whether --out holds them.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw the error: .png, .pdf or .svg.")] = None,
    *,
    place: Place,
    json: Json = False,
) -> None:
    """Compute an adaptive-optics reconstructor and its residual error over the field."""
    from hybridsched.apps.tomography import System, load, reconstruct

    check_file(out, "--out", (".npz",))
    figures.check(plot)
    system = load(file) if file else System()
    changes = {
        **{"diameter": diameter, "obstruction": obstruction, "r0": r0, "outer_scale": outer_scale},
        **{"lenslets": lenslets, "target_lenslets": target_lenslets},
        "stars": _stars(system, stars, radius, _given({"height": laser_height, "noise": noise})),
        "targets": None if file and grid is field is None else _square(grid, field),
    }
    system, reports = dataclasses.replace(system, **_given(changes)), list[Report]()
    with contextlib.ExitStack() as stack:
        wanted = bool(out and reconstructors)
        result = reconstruct(
            system, reconstructors=wanted, report=reports.append, **place.keywords(stack)
        )
    _show(result, reports[0], json)
    for path, write in ((out, _save), (plot, _draw)):
        if path:
            write(result, path)
            output.note(f"saved to {path}")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _stars(system: "System", count: int | None, radius: float | None, changes: Any) -> list[Any]:
    from hybridsched.apps.tomography import system as limits

    stars = system.stars
    if count is not None or radius is not None:
        count = limits.RING_STARS if count is None else count
        radius = limits.RING_ARCSEC if radius is None else radius
        _check_range("--stars", count, 1, limits.MOST_STARS)
        _check_range("--radius", radius, 0, limits.WIDEST_ARCSEC)
        stars = limits.ring(count, radius)
    return [dataclasses.replace(star, **changes) for star in stars]


def _square(grid: int | None, field: float | None) -> list[tuple[float, float]]:
    from hybridsched.apps.tomography.system import MOST_TARGETS, WIDEST_ARCSEC

    grid, field = _GRID if grid is None else grid, _FIELD_ARCSEC if field is None else field
    _check_range("--grid", grid, 1, math.isqrt(MOST_TARGETS))
    _check_range("--field", field, 0, 2 * WIDEST_ARCSEC)
    places = [field * (i / (grid - 1) - 0.5) for i in range(grid)] if grid > 1 else [0.0]
    return [(x, y) for y in places for x in places]


def _check_range(option: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InputError(f"{option} must be from {least} to {most}, not {value}")


def _show(result: "Reconstruction", report: Report, json: bool) -> None:
    system = result.system
    measurements = sum(len(system.centres(star)) for star in range(len(system.stars)))
    errors = zip(result.wavefront_error_nm.tolist(), result.slope_error_arcsec.tolist())
    rows = [(*target, *error) for target, error in zip(system.targets, errors)]
    if json:
        names = "x", "y", "wavefront_error_nm", "slope_error_arcsec"
        sizes = {"measurements": measurements, "target_slopes": len(system.centres())}
        targets = [dict(zip(names, map(output.as_json, row))) for row in rows]
        output.print_json({**sizes, "targets": targets, "report": report.to_dict()})
        return
    print(report, end="\n\n")
    print(f"{measurements:,} measurements, and {len(system.centres()):,} slopes for each target")
    cells = [(f"{x:.4g}", f"{y:.4g}", f"{nm:.1f}", f"{slope:.4f}") for x, y, nm, slope in rows]
    print(table(("x, arcsec", "y, arcsec", "wavefront error, nm", "slope error, arcsec"), cells))


def _save(result: "Reconstruction", path: Path) -> None:
    entries = {
        "format_version": RESULT_VERSION,
        "targets": result.system.targets,
        "wavefront_error_nm": result.wavefront_error_nm,
        "slope_error_arcsec": result.slope_error_arcsec,
        **{f"error_covariance_{i}": x for i, x in enumerate(result.error_covariances)},
        **{f"reconstructor_{i}": x for i, x in enumerate(result.reconstructors or ())},
    }
    write_npz(path, entries.items())


def _draw(result: "Reconstruction", path: Path) -> None:
    """Contours where the targets span an area, and a dot for each."""
    from matplotlib.figure import Figure

    figure = Figure((6.4, 5.4), layout="constrained")
    axes, errors = figure.add_subplot(), result.wavefront_error_nm
    targets = np.array(result.system.targets)
    scale: dict[str, Any] = {"vmin": errors.min(), "vmax": errors.max()}
    if np.linalg.matrix_rank(targets - targets[0], 1e-6) == 2 and np.ptp(errors) > 1e-6:
        axes.tricontourf(*targets.T, errors, 24, **scale)
    x, y = targets.T
    dots = axes.scatter(x, y, c=errors, edgecolors="black", linewidths=0.4, label="target")
    figure.colorbar(dots, label="residual wavefront error, nm rms")
    for label, colour, is_laser in (("natural star", "white", False), ("laser", "orange", True)):
        stars = [each for each in result.system.stars if (each.height < math.inf) == is_laser]
        if stars:
            style: dict[str, Any] = {"s": 200, "marker": "*", "edgecolors": "black"}
            x, y = np.transpose([(star.x, star.y) for star in stars])
            axes.scatter(x, y, c=colour, label=label, **style)
    axes.set(xlabel="x, arcsec", ylabel="y, arcsec")
    axes.set_aspect("equal", "datalim")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figures.save(figure, path)
