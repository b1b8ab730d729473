"""What tasks of every kind need of the Dask worker that runs them."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
from distributed import Status, Worker

from hybridsched.backends.host_memory import Array
from hybridsched.errors import JobCancelledError
from hybridsched.runtime import plain_worker
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.shared import SharedArray


@contextlib.contextmanager
def dropping_locals() -> Iterator[None]:
    """Dask keeps the traceback of a failed or cancelled task, and with it the task's arrays."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def stop_if_cancelled(worker: Worker, key: Any) -> None:
    if worker.status in (Status.closing, Status.closed):
        raise JobCancelledError("the job's worker is closing")
    if (task := worker.state.tasks.get(key)) is None or task.state == "cancelled":
        raise JobCancelledError("the job was cancelled")


def host_value(value: Array | SharedArray) -> Array:
    return value.open() if isinstance(value, SharedArray) else np.asarray(value)


def local_device(worker: Worker, kind: str) -> str:
    """This process's name for the worker's device of that kind."""
    if kind == "cpu":
        return CPU
    share = plain_worker.shares.get(worker.address)
    return (share.gpu if share else None) or this_machine().require_gpus()[0]


def leave_if_lost(worker: Worker, local: str) -> None:
    """Its tasks then run elsewhere, and a service starts it anew. An adopted worker stays."""
    if local == CPU or worker.address in plain_worker.shares:
        return
    if loss := this_machine().gpu(local).card.loss():
        print(f"worker {worker.name} has lost its GPU context: {loss}", file=sys.stderr, flush=True)
        os._exit(1)
