"""Predictions for machines that the caller does not have."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hybridsched.api import planned_operands
from hybridsched.cost.machines import MachineProfile
from hybridsched.errors import InputError
from hybridsched.formats.machine_file import load_machine
from hybridsched.runtime.foreign.optimizers import plain_arguments
from hybridsched.runtime.lazy.planner import Wanted
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.request import Options, parse_host_limit, parse_options
from hybridsched.runtime.simulated import simulate_contraction, simulate_graph
from hybridsched.runtime.simulated_report import SimulatedReport


def simulate(
    *arguments: Any,
    machine: str | os.PathLike[str] | Mapping[str, Any],
    hosts: int | None = None,
    price_per_hour: float | None = None,
    dtype: Any = None,
    optimize: Any = "auto",
    device: str = "auto",
    memory_limit: int | str | None = None,
    host_limit: int | str | None = None,
) -> SimulatedReport:
    """Predict the time and cost of what `plan` takes, on the machine that a profile describes.

    `machine` is a YAML or JSON file, or what one would hold. `hosts` and `price_per_hour`, which
    is for each host, overrule it. Nothing runs, and no device of this machine is looked at.
    """
    plain, optimize = plain_arguments(arguments, optimize, are_shapes=True)
    options = parse_options(dtype, optimize, device, memory_limit)
    profile = load_machine(machine, hosts, price_per_hour)
    return simulate_on(profile, plain, options, parse_host_limit(host_limit))


def simulate_on(
    machine: MachineProfile,
    arguments: Sequence[Any],
    options: Options,
    host_limit: int | None = None,
) -> SimulatedReport:
    if roots := roots_of(arguments, options):
        return simulate_graph(machine, Wanted(roots, options, host_limit))
    if host_limit is not None:
        raise InputError("host_limit is for lazy arrays")
    return simulate_contraction(machine, *planned_operands(arguments, options), options)
