"""The options of `tebd` and `dmrg`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hybridsched.cli.options import Json
from hybridsched.cli.place import Place, placed

Values = list[str] | None


def _swept(text: str, *names: str, kind: str = "X") -> typer.models.OptionInfo:
    return typer.Option(*names, metavar=f"{kind}[,{kind}...]", help=text, show_default=False)


Model = Annotated[str, typer.Option(help="xxz or hubbard.")]
Sites = Annotated[Values, _swept("By default 100, or those of a saved state.", kind="N")]
Jz = Annotated[Values, _swept("xxz: the coupling of Sz Sz; by default 1.")]
Jxy = Annotated[Values, _swept("xxz: the coupling of Sx Sx + Sy Sy; by default 1.")]
Field = Annotated[Values, _swept("xxz: adds -field Sz; by default 0.")]
Spin = Annotated[Values, _swept("xxz: by default 0.5.")]
U = Annotated[Values, _swept("hubbard: the repulsion on a site; by default 4.", "--u")]
Hopping = Annotated[Values, _swept("hubbard: by default 1.")]
Mu = Annotated[Values, _swept("hubbard: adds -mu N; by default 0.")]
Width = Annotated[Values, _swept("hubbard: the legs of a ladder; by default 1.", kind="N")]
Conserve = Annotated[bool, typer.Option(help="Use that Sz, and N for hubbard, are conserved.")]
Initial = Annotated[
    str, typer.Option(help="neel, domain-wall, a pattern such as up,up,down, or a saved state.")
]
MaxBond = Annotated[Values, _swept("The largest bond dimension; by default 100.", kind="N")]
Cutoff = Annotated[float, typer.Option(help="The weight that each truncation may discard.")]
Observe = Annotated[
    Values, typer.Option(metavar="OP", help="An operator, energy or variance; by default Sz.")
]
Out = Annotated[Path | None, typer.Option(help="Write the measurements: .csv or .json.")]
Plot = Annotated[Path | None, typer.Option(help="Draw them: .png, .pdf or .svg.")]
Save = Annotated[Path | None, typer.Option(help="Save the last state.")]
Checkpoint = Annotated[Path | None, typer.Option(help="Resume from this file, and keep it.")]
CheckpointEvery = Annotated[float, typer.Option(help="The least seconds between checkpoints.")]
CpuWorkers = Annotated[int | None, typer.Option(help="By default one a run, up to the cores.")]


@dataclass(frozen=True)
class _Place(Place):
    cpu_workers: CpuWorkers = None


@placed
def tebd(
    model: Model = "xxz",
    sites: Sites = None,
    jz: Jz = None,
    jxy: Jxy = None,
    field: Field = None,
    spin: Spin = None,
    u: U = None,
    hopping: Hopping = None,
    mu: Mu = None,
    conserve: Conserve = True,
    state: Initial = "neel",
    dt: Annotated[Values, _swept("The time step; by default 0.1.")] = None,
    t: Annotated[float, typer.Option("--t", "--time", help="How long to evolve.")] = 10.0,
    order: Annotated[int, typer.Option(help="Of the Trotter steps: 2 or 4.")] = 2,
    imaginary: Annotated[bool, typer.Option("--imaginary", help="In imaginary time.")] = False,
    max_bond: MaxBond = None,
    cutoff: Cutoff = 1e-12,
    observe: Observe = None,
    every: Annotated[
        int | None,
        typer.Option(help="Steps between measurements: 1, or a tenth of all for just the table."),
    ] = None,
    out: Out = None,
    plot: Plot = None,
    save: Save = None,
    checkpoint: Checkpoint = None,
    checkpoint_s: CheckpointEvery = 60.0,
    *,
    place: _Place,
    json: Json = False,
) -> None:
    """Evolve a chain in time. Several values of an option make a sweep on a cluster."""
    from hybridsched.cli.mps import cases, outputs, running

    values = {"sites": sites, "jz": jz, "jxy": jxy, "field": field, "spin": spin}
    values |= {"u": u, "hopping": hopping, "mu": mu, "dt": dt or ["0.1"], "max_bond": max_bond}
    running.evolve(
        cases.build(model, values, conserve, state),
        {"t": t, "order": order, "imaginary": imaginary, "cutoff": cutoff},
        observe or ["Sz"],
        every,
        place,
        outputs.Outputs(out, plot, save, checkpoint, checkpoint_s, json),
    )


@placed
def dmrg(
    model: Model = "xxz",
    sites: Sites = None,
    jz: Jz = None,
    jxy: Jxy = None,
    field: Field = None,
    spin: Spin = None,
    u: U = None,
    hopping: Hopping = None,
    mu: Mu = None,
    width: Width = None,
    conserve: Conserve = True,
    state: Initial = "neel",
    max_bond: MaxBond = None,
    cutoff: Cutoff = 1e-24,
    sweeps: Annotated[int, typer.Option(help="At most this many.")] = 40,
    tolerance: Annotated[float, typer.Option(help="Of the energy's relative change.")] = 1e-11,
    noise: Annotated[
        str | None, typer.Option(help="For each sweep, such as 1e-4,1e-6,0; by default decaying.")
    ] = None,
    lanczos_steps: Annotated[int | None, typer.Option(help="By default as needed.")] = None,
    observe: Observe = None,
    out: Out = None,
    plot: Plot = None,
    save: Save = None,
    checkpoint: Checkpoint = None,
    checkpoint_s: CheckpointEvery = 60.0,
    *,
    place: _Place,
    host_limit: Annotated[
        str | None,
        typer.Option(
            help="Host memory, beyond which tensors wait on disk; by default --memory-limit."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Find a ground state. Several values of an option make a sweep on a cluster."""
    from hybridsched.cli.mps import cases, outputs, running

    values = {"sites": sites, "jz": jz, "jxy": jxy, "field": field, "spin": spin}
    values |= {"u": u, "hopping": hopping, "mu": mu, "width": width, "max_bond": max_bond}
    settings = {"cutoff": cutoff, "sweeps": sweeps, "tolerance": tolerance}
    schedule = None if noise is None else cases.numbers("noise", [noise])
    running.minimise(
        cases.build(model, values, conserve, state),
        {**settings, "noise": schedule, "lanczos_steps": lanczos_steps},
        observe or ["Sz"],
        place,
        host_limit,
        outputs.Outputs(out, plot, save, checkpoint, checkpoint_s, json),
    )
