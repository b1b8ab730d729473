"""Machine profiles in commands: this machine's, and plans for others."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hybridsched.cli import output
from hybridsched.cost.machines import MachineProfile
from hybridsched.cost.profile import Profile
from hybridsched.cost.records import profile_to_record
from hybridsched.errors import InputError
from hybridsched.formats.machine_file import FORMAT_VERSION, load_machine
from hybridsched.model.units import MIB, format_seconds
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.report import table
from hybridsched.runtime.request import Options
from hybridsched.runtime.simulated_report import SimulatedReport
from hybridsched.runtime.timeline import check_timeline_path
from hybridsched.simulation import simulate_on


def own_record(profiles: Mapping[str, Profile]) -> dict[str, Any]:
    """This machine's profile, with what is worth editing first. Null stands for a default."""
    machine, gpus = this_machine(), [name for name in profiles if name != CPU]
    return {
        "format_version": FORMAT_VERSION,
        "name": profiles[gpus[0] if gpus else CPU].model,
        "mode": None,
        "hosts": 1,
        "cores": profiles[CPU].threads,
        "memory": f"{machine.total_bytes // MIB} MiB",
        "gpus": len(gpus),
        "gpu": {"memory": f"{machine.describe(gpus[0])[1] // MIB} MiB"} if gpus else None,
        **dict.fromkeys(("network", "gpu_to_gpu", "scheduler_time", "price_per_hour")),
        "devices": {name: profile_to_record(profile) for name, profile in profiles.items()},
    }


def load(
    files: Sequence[Path], hosts: Sequence[int] | None, prices: Sequence[float] | None
) -> list[MachineProfile]:
    """An option that is given once holds for all."""
    given: dict[str, Sequence[Any]] = {"--machine": files, "--hosts": hosts or [None]}
    given["--price-per-hour"] = prices or [None]
    count = max(map(len, given.values()))
    for option, values in given.items():
        if len(values) not in (1, count):
            raise InputError(f"give {option} once or {count} times, not {len(values)} times")
    columns = (list(values) * (count // len(values)) for values in given.values())
    return [load_machine(*each) for each in zip(*columns)]


def timeline_paths(path: Path | None, count: int) -> list[Path]:
    """Those of several machines are numbered as the rows of the comparison."""
    if path is None:
        return []
    path = check_timeline_path(path)
    numbered = (path.with_stem(f"{path.stem}-{number + 1}") for number in range(count))
    return [path] if count == 1 else list(map(check_timeline_path, numbered))


def compare(
    arguments: Sequence[Any],
    options: Options,
    machines: Sequence[MachineProfile],
    timelines: Sequence[Path],
    json: bool,
) -> None:
    """A machine that cannot do the work is a row with the reason, unless none can."""
    found: list[SimulatedReport | InputError] = []
    with output.progress_bar():
        for machine in machines:
            try:
                found.append(simulate_on(machine, arguments, options))
            except InputError as error:
                found.append(error)
    if isinstance(found[0], InputError) and all(isinstance(x, InputError) for x in found):
        raise found[0]
    if json:
        records = list(map(_record, machines, found))
        output.print_json(
            records[0] if len(found) == 1 else {"simulated": True, "machines": records}
        )
    elif len(found) == 1:
        print(found[0])
    else:
        head = ("machine", "hosts", "GPUs", "simulated time", "simulated cost")
        print(table((*head, "GPUs busy", "CPUs busy", ""), list(map(_row, machines, found))))
    for path, report in zip(timelines, found):
        if isinstance(report, SimulatedReport):
            report.timeline().save(path)


def _record(machine: MachineProfile, report: SimulatedReport | InputError) -> dict[str, Any]:
    if isinstance(report, InputError):
        return {"simulated": True, "machine": machine.name, "error": str(report)}
    return report.to_dict()


def _row(machine: MachineProfile, report: SimulatedReport | InputError) -> tuple[object, ...]:
    start = machine.name, machine.hosts, machine.hosts * machine.gpus
    if isinstance(report, InputError):
        return (*start, *"----", report)
    shares = (report.busy_share(kind) for kind in ("gpu", "cpu"))
    cost = "-" if report.cost is None else f"{report.cost:.3g}"
    busy = ("-" if share is None else f"{share:.0%}" for share in shares)
    return (*start, format_seconds(report.predicted_s), cost, *busy, "")
