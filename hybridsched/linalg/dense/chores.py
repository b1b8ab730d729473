"""The tasks of a tile graph that only move or inspect values, which is done in host memory."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.bench import OnPiece, first_bad_pivot
from hybridsched.backends.cpu.bench import gather_rows
from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import HOST, Demand, Operand
from hybridsched.cost.procedure import Procedure, Result
from hybridsched.cost.profile import Device
from hybridsched.linalg.dense.panels import pivots_in
from hybridsched.linalg.dense.pivots import checked_pivots, row_order
from hybridsched.model.reader import Reader
from hybridsched.runtime.arrays import on_host
from hybridsched.runtime.machine import this_machine

_CALL_S = 1e-4


@dataclass(frozen=True)
class Chore(Procedure):
    """Where a job has no CPU, a GPU's task does it on the cores of its host."""

    result: Result
    read_bytes: tuple[int, ...] = ()

    @property
    def results(self) -> tuple[Result, ...]:
        return (self.result,)

    @property
    def multiply_adds(self) -> int:
        return 0

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        link, nbytes = device.profile.link, self.result.nbytes
        compute_s = _CALL_S + nbytes / (
            link.upload.rate if link else device.profile.permute.rate / 2
        )
        lacking = [n * (HOST not in x.homes) for x, n in zip(arrays, (*self.read_bytes, nbytes))]
        transfer_s = sum(lacking) / link.download.rate if link else sum(x.detour_s for x in arrays)
        transfer_s += (sum(self.read_bytes) + nbytes) / (device.remote_bytes_per_s or math.inf)
        moved = (lacking[-1], sum(lacking[:-1])) if link else (sum(lacking[:-1]), lacking[-1])
        return Demand(compute_s + transfer_s, compute_s, transfer_s, *moved, 0, 1, 0)

    def run(self, device: Device, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        (*inputs, out), machine = arrays, this_machine()
        room = out if isinstance(out, np.ndarray) else machine.pool.empty(out.shape, out.dtype)
        self._make(room, *[np.asarray(x) if isinstance(x, Reader) else on_host(x) for x in inputs])
        if room is not out:
            machine.gpu(device.name).upload(room, out)

    @abc.abstractmethod
    def _make(self, out: Array, *inputs: Array) -> None: ...


class Zeros(Chore):
    name = "zeros"

    def _make(self, out: Array, *inputs: Array) -> None:
        row = np.zeros(out.shape[-1], out.dtype)
        host_memory.copy(out, np.broadcast_to(row, out.shape), this_machine().cpu.team)


class Pivots(Chore):
    """Reads the last row of each of LU's panels."""

    name = "lu pivots"

    def _make(self, out: Array, *inputs: Array) -> None:
        out[...] = np.concatenate([*map(pivots_in, inputs)])


class Status(Chore):
    """Reads the diagonal tiles of a factor."""

    name = "status"

    def _make(self, out: Array, *inputs: Array) -> None:
        diagonals = [each.diagonal() for each in inputs]
        out[...] = first_bad_pivot(np.concatenate(diagonals)) if inputs else 0


@dataclass(frozen=True)
class Swaps(Chore):
    """Reads some columns and all pivots, and swaps the rows from `start` on, or undoes that."""

    start: int = 0
    undoes: bool = False
    name = "swap rows"

    def _make(self, out: Array, *inputs: Array) -> None:
        (columns, pivots), start = inputs, self.start
        order = np.arange(len(out))
        order[start:] = start + row_order(checked_pivots(pivots)[start:] - start, len(out) - start)
        rows = np.argsort(order) if self.undoes else order
        gather_rows(out, columns, rows, this_machine().cpu.team)
