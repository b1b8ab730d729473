"""Asks a cluster's workers for their measurements of factorisations and solves."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from distributed import Client, Worker

from hybridsched.cost.records import solvers_from_record, solvers_to_record
from hybridsched.model.dtypes import DType
from hybridsched.runtime.on_worker import (
    local_device,
)
from hybridsched.runtime.roster import Member
from hybridsched.runtime.solvers.records import know_solvers


def ask_for_solvers(client: Client, members: Sequence[Member], dtypes: Iterable[DType]) -> None:
    """Like workers share a profile, so one answers for all. If it leaves, estimates serve."""
    for member, dtype in itertools.product(members, dtypes):
        profile, address = member.device.profile, member.address
        if dtype.name not in profile.solvers:
            with contextlib.suppress(OSError, KeyError):
                answers = client.run(_answer, profile.kind, dtype.name, workers=[address])
                if solvers := solvers_from_record(answers[address]):
                    profile.solvers[dtype.name] = solvers


async def _answer(kind: str, dtype: str, dask_worker: Worker) -> Any:
    def measure() -> Any:
        solvers = know_solvers(local_device(dask_worker, kind), np.dtype(dtype))
        return solvers and solvers_to_record(solvers)

    return await asyncio.to_thread(measure)
