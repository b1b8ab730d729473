"""The options of `lattice`, which are checked before any long work."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybridsched.cli import figures, output
from hybridsched.cli.options import (
    Json,
)
from hybridsched.cli.place import Place, placed
from hybridsched.cli.results import check_file, check_writable
from hybridsched.errors import InputError
from hybridsched.runtime.request import parse_amount

if TYPE_CHECKING:
    import numpy as np

    from hybridsched.apps.lattice.fermions import Fermion

File = Annotated[Path | None, typer.Argument(help="A gauge field, as a NERSC or ILDG file.")]
Text = str | None
Number = float | None


@placed
def lattice(
    file: File = None,
    unit: Annotated[Text, typer.Option(help="The free field, of a size like 4x4x4x8.")] = None,
    weak: Annotated[Text, typer.Option(help="A field near the free one, of this size.")] = None,
    random: Annotated[Text, typer.Option(help="A random field of this size.")] = None,
    strength: Annotated[Number, typer.Option(help="Of a weak field; by default 0.1.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of a weak or random field.")] = None,
    verify: Annotated[bool, typer.Option(help="A file's checksum and plaquette.")] = True,
    fermion: Annotated[str, typer.Option(help="wilson, clover, or staggered (asqtad).")] = "wilson",
    mass: Annotated[float, typer.Option(help="The bare mass, in lattice units.")] = 0.1,
    csw: Annotated[Number, typer.Option(help="The clover coefficient; by default 1.")] = None,
    u0: Annotated[Number, typer.Option(help="Asqtad's tadpole factor; by default 1.")] = None,
    antiperiodic: Annotated[str, typer.Option(help="Axes, such as t or xyzt, or none.")] = "t",
    source: Annotated[str, typer.Option(help="The point source's x,y,z,t.")] = "0,0,0,0",
    grid: Annotated[Text, typer.Option(help="Domains along each axis, like 1x1x2x2.")] = None,
    method: Annotated[str, typer.Option(help="auto, cg or bicgstab.")] = "auto",
    precision: Annotated[str, typer.Option(help="mixed, half, single or double.")] = "mixed",
    tolerance: Annotated[float, typer.Option(help="Of the true, relative residual.")] = 1e-12,
    max_iterations: Annotated[int, typer.Option(help="Of each solve.")] = 20_000,
    out: Annotated[Path | None, typer.Option(help="Save the correlator: .csv or .json.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it: .png, .pdf or .svg.")] = None,
    save_gauge: Annotated[Path | None, typer.Option(help="As NERSC, or .ildg or .lime.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Solve on CPU and on GPU.")] = False,
    cpu_price: Annotated[Number, typer.Option(help="Of an hour of all the cores used.")] = None,
    gpu_price: Annotated[Number, typer.Option(help="Of an hour of all the GPUs used.")] = None,
    *,
    place: Place,
    json: Json = False,
) -> None:
    """Solve the Dirac equation for a point source, and give the pion correlator."""
    from hybridsched.apps import lattice as app
    from hybridsched.apps.lattice import arguments
    from hybridsched.apps.lattice.checks import as_four
    from hybridsched.cli.lattice import runs, showing

    _check_paths(out, plot, save_gauge)
    kind, prices = _fermion(fermion, mass, csw, u0), _prices(cpu_price, gpu_price)
    antiperiodic = "" if antiperiodic.lower() == "none" else antiperiodic
    arguments.as_boundaries(antiperiodic)
    arguments.as_request(tolerance, method, precision, max_iterations)
    if compare and place.device != "auto":
        raise InputError("--compare runs on both kinds of device, so it takes no --device")
    sizes = {"unit": unit, "weak": weak, "random": random}
    for name, size in sizes.items():
        if size is not None:
            arguments.check_lattice(as_four(size, f"--{name}"), grid)
    gauge = _gauge(file, sizes, strength, seed, verify)
    arguments.check_lattice(gauge.shape[:4], grid)
    case = runs.Case(gauge, kind, antiperiodic, arguments.as_site(source, gauge.shape[:4]), grid)
    if save_gauge:
        app.save(save_gauge, gauge)
        output.note(f"saved to {save_gauge}")
    settings = {
        "method": method,
        "precision": precision,
        "tolerance": tolerance,
        "max_iterations": max_iterations,
    }
    is_both = compare or (len(prices) == 2 and place.device == "auto")
    with contextlib.ExitStack() as stack:
        where = place.keywords(stack)
        device = where.pop("device")
        outcome = runs.solve(case, settings, ("cpu", "gpu") if is_both else (device,), where)
    made = {**sizes, "file": file and str(file), "strength": strength, "seed": seed}
    origin = {name: value for name, value in made.items() if value is not None}
    record = showing.record_of(case, outcome, prices, {"gauge": origin, "solver": settings})
    if json:
        output.print_json(record)
    else:
        showing.show(record)
    for path, write in ((out, showing.save), (plot, showing.draw)):
        if path:
            write(record, path)
            output.note(f"saved to {path}")


def _check_paths(out: Path | None, plot: Path | None, save_gauge: Path | None) -> None:
    check_file(out, "--out", (".csv", ".json"))
    figures.check(plot)
    if save_gauge:
        check_writable(save_gauge, "--save-gauge")


def _fermion(name: str, mass: float, csw: float | None, u0: float | None) -> "Fermion":
    from hybridsched.apps.lattice import Staggered, Wilson
    from hybridsched.apps.lattice.checks import as_choice

    name = as_choice(name.lower(), "--fermion", ("wilson", "clover", "staggered", "asqtad"))
    if name in ("staggered", "asqtad"):
        if csw is not None:
            raise InputError("--csw is for Wilson and clover fermions")
        return Staggered(mass, 1.0 if u0 is None else u0)
    if u0 is not None:
        raise InputError("--u0 is for staggered fermions")
    return Wilson(mass, float(name == "clover") if csw is None else csw)


def _prices(cpu: float | None, gpu: float | None) -> dict[str, float]:
    pairs = ("cpu", cpu), ("gpu", gpu)
    return {kind: parse_amount(x, f"--{kind}-price") for kind, x in pairs if x is not None}


def _gauge(
    file: Path | None,
    sizes: dict[str, str | None],
    strength: float | None,
    seed: int | None,
    verify: bool,
) -> "np.ndarray":
    from hybridsched.apps import lattice as app

    given = [name for name, size in sizes.items() if size is not None]
    if len(given) + (file is not None) != 1:
        raise InputError("give one gauge field: a file, or a size to --unit, --weak or --random")
    if strength is not None and given != ["weak"]:
        raise InputError("--strength is for --weak")
    if seed is not None and given not in (["weak"], ["random"]):
        raise InputError("--seed is for --weak and --random")
    if file is not None:
        return app.load(file, verify=verify)
    pairs = ("strength", strength), ("seed", seed)
    keywords: dict[str, Any] = {name: value for name, value in pairs if value is not None}
    return getattr(app, given[0])(sizes[given[0]], **keywords)
