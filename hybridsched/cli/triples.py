"""The `triples` command."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridsched.cli import output
from hybridsched.cli.options import (
    Json,
    Protocol,
)
from hybridsched.cli.place import Place, placed
from hybridsched.runtime.report import Report

File = Annotated[Path, typer.Argument(help="An .npz with t1, t2, ovvv, ovoo, ovov and mo_energy.")]


@dataclass(frozen=True)
class _Place(Place):
    protocol: Protocol = None

    @property
    def _workers(self) -> tuple[Any, ...]:
        return self.cpu_workers, self.gpus, self.protocol


@placed
def triples(
    file: File,
    *,
    place: _Place,
    json: Json = False,
) -> None:
    """Compute the closed-shell (T) energy, on an embedded cluster unless told otherwise."""
    from hybridsched.apps.triples import energy
    from hybridsched.apps.triples.files import opened

    reports: list[Report] = []
    with opened(file) as arrays, contextlib.ExitStack() as stack:
        where = place.keywords(stack, embeds=True)
        link = where["cluster"] and where["cluster"].dashboard_link
        e_t = energy(
            **arrays,
            **where,
            progress=stack.enter_context(output.progress_bar()),
            report=reports.append,
        )
    occupied, virtual = arrays["t1"].shape
    if json:
        record = {"e_t": e_t, "occupied": occupied, "virtual": virtual, "dashboard_link": link}
        output.print_json({**record, **(reports[0].to_dict() if reports else {})})
        return
    for report in reports:
        print(report, end="\n\n")
    print(f"{occupied} occupied and {virtual} virtual orbitals: e_t = {e_t:.14g}")
