"""Runs a workload's own task on this process's cores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array, copy
from hybridsched.backends.threads import Team
from hybridsched.model.reader import Reader
from hybridsched.model.task import Item, Value


class CpuContext:
    def __init__(self, team: Team, threads: int, workspace: Array, on_piece: OnPiece) -> None:
        self.workspace, self.threads = workspace, threads
        self._team, self._check = team, on_piece or (lambda: None)

    def load(self, source: Array | Reader, room: Array) -> None:
        self._check()
        if isinstance(source, Reader):
            source.read_into(room)
        else:
            copy(room, source, self._team)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        self._check()
        np.matmul(a, b, out=out)

    def map(self, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        values: list[Any] = [None] * len(items)

        def one(number: int) -> None:
            self._check()
            values[number] = function(items[number])

        if len(items) > 1 and self.threads > 1:
            with limited_blas(1):
                self._team.run(one, range(len(items)))
        else:
            for number in range(len(items)):
                one(number)
        return values
