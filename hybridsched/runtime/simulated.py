"""Plans work for a described machine as a real run would, and plays it through the router."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybridsched.backends.host_memory import POOLED_BYTES
from hybridsched.cost import links
from hybridsched.cost.datasheet import on_threads
from hybridsched.cost.machines import MachineProfile
from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError
from hybridsched.model.subscripts import Subscripts
from hybridsched.runtime import placement, roster
from hybridsched.runtime.lazy.local import dense_operand, on_host_operand
from hybridsched.runtime.lazy.planner import Wanted, plan_formula
from hybridsched.runtime.orders import prepare
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options
from hybridsched.runtime.schedules import choose_for_workers, cut_schedule, whole_schedules
from hybridsched.runtime.simulated_report import SimulatedReport, simulated_report
from hybridsched.scheduling.router import Schedule, Snapshot
from hybridsched.scheduling.simulator import Simulation
from hybridsched.storage import Stored

# As in the shipped worker profiles.
_CORES_PER_WORKER, _CPU_SHARE, _GPU_SHARE = 8, 0.8, 0.9
_OWNERS_SHARE = 0.5  # of its host's memory, on a cluster


def simulate_contraction(
    machine: MachineProfile, subscripts: str | Subscripts, operands: Sequence[Any], options: Options
) -> SimulatedReport:
    snapshot = snapshot_of(machine, options, options.memory_limit)
    order = prepare(subscripts, operands, options, lambda: snapshot.devices, machine.memory_bytes)
    if order.expression.network.is_empty:
        return _played(machine, None, order.report)
    work, host_bytes = order.work, snapshot.host_bytes
    dense = [placement.Planned(each.shape, each.dtype) for each in order.arrays]
    *inputs, output = placement.describe(order.expression, dense, None, work.dtype)
    snapshot = replace(snapshot, host_bytes=sys.maxsize)  # it binds only a job of several tasks
    if machine.is_cluster:
        schedule = choose_for_workers(work, (*inputs, output), snapshot, host_bytes)
    else:
        is_recycled = math.prod(work.shape) * work.dtype.itemsize >= POOLED_BYTES
        arrays = (*inputs, replace(output, pinned=is_recycled))
        schedule, *others = whole_schedules(work, arrays, snapshot)
        if others:
            schedule = cut_schedule(work, arrays, snapshot, schedule, host_bytes) or schedule
    return _played(machine, schedule, order.report)


def simulate_graph(machine: MachineProfile, wanted: Wanted) -> SimulatedReport:
    snapshot = snapshot_of(machine, wanted.options, wanted.host_limit)
    if "gpu" in wanted.kinds and "gpu" in snapshot.absent:
        raise DeviceError(snapshot.absent["gpu"])
    if not wanted.nodes:
        return _played(machine, None, wanted.reporter())
    planned = plan_formula(wanted.formula(_describe), snapshot, wanted.options)
    return _played(machine, planned.schedule, wanted.reporter())


def snapshot_of(machine: MachineProfile, options: Options, host_limit: int | None) -> Snapshot:
    """Idle, with all its memory free."""
    devices, absent = list(_devices(machine)), {}
    for kind in ("cpu", "gpu"):
        if options.device not in ("auto", kind):
            absent[kind] = f"device={options.device!r} was asked for"
        elif all(each.kind != kind for each in devices):
            absent[kind] = f"{machine.name} has no {kind.upper()}{' worker' * machine.is_cluster}"
    if options.device in absent:
        raise DeviceError(absent[options.device])
    allowed = (x for x in devices if x.kind not in absent)
    share = _OWNERS_SHARE if machine.is_cluster else _CPU_SHARE
    scheduler_s = roster.SCHEDULER_S if machine.scheduler_s is None else machine.scheduler_s
    return Snapshot(
        tuple(roster.within_limit(each, options.memory_limit) for each in allowed),
        absent=absent,
        host_bytes=placement.budget(share * machine.memory_bytes, host_limit),
        scheduler_s=scheduler_s * machine.is_cluster,
    )


def _devices(machine: MachineProfile) -> Iterator[Device]:
    """The job's owner is on the first host."""
    cores, workers = machine.cpu.threads, 1
    if machine.is_cluster:
        cores = max(cores - machine.gpus, 0)
        workers = -(-cores // _CORES_PER_WORKER)
    cpu_bytes = placement.budget(_CPU_SHARE * machine.memory_bytes / max(workers, 1), None)
    cpu = on_threads(machine.cpu, cores // workers) if workers else machine.cpu
    names = [f"cpu{number}" for number in range(workers)] if machine.is_cluster else ["cpu"]
    own = [Device(name, cpu, cpu_bytes) for name in names]
    if gpu := machine.gpu:
        gpu_bytes = placement.budget(_GPU_SHARE * machine.gpu_memory_bytes, None)
        peer = machine.peer_bytes_per_s or links.peer_bytes_per_s(gpu)
        own += [
            Device(f"gpu{i}", gpu, gpu_bytes, peer_bytes_per_s=peer) for i in range(machine.gpus)
        ]
    network = machine.network_bytes_per_s or roster.NETWORK_BYTES_PER_S
    for number in range(machine.hosts):
        for device in own:
            yield replace(
                device,
                name=f"host{number}-" * (machine.hosts > 1) + device.name,
                dispatch_s=roster.DISPATCH_S * machine.is_cluster,
                remote_bytes_per_s=network if number else None,
                host=f"host{number}" if number else "",
            )


def _describe(value: Any) -> Operand:
    if isinstance(value, Stored):
        return on_host_operand(value.shape, value.strides, value.dtype)
    return dense_operand(value.shape, value.dtype)


def _played(
    machine: MachineProfile, schedule: Schedule | None, reporter: Callable[..., Report]
) -> SimulatedReport:
    if schedule is None:
        return simulated_report(reporter(None, {}, None), machine, (), ())
    simulation = Simulation(schedule.graph, schedule.snapshot)
    report = reporter(simulation.run(), {}, None)
    return simulated_report(report, machine, schedule.snapshot.devices, simulation.played)
