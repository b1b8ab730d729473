"""This process's measurements of factorisations and solves, each dtype when it is first needed."""

import contextlib
from collections.abc import Mapping

from hybridsched.cost.profile import Solver
from hybridsched.cost.records import solvers_from_record, solvers_to_record
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.runtime import store
from hybridsched.runtime.machine import this_machine


def know_solvers(device: str, dtype: DType) -> Mapping[str, Solver] | None:
    """Into the device's profile. Without room to measure them, they stay estimates."""
    machine = this_machine()
    known = machine.profile(device).solvers
    if dtype.name not in known:
        path = machine.solvers_path(device, dtype)
        with contextlib.suppress(DeviceError, MemoryLimitError), store.exclusive("solvers"):
            if (solvers := solvers_from_record(store.read(path))) is None:
                from hybridsched.runtime.solvers.calibration import calibrate

                solvers = calibrate(device, dtype)
                store.write(path, solvers_to_record(solvers))
            known[dtype.name] = solvers
    return known.get(dtype.name)
