"""A matrix whose rows stay with the members of a group."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.linalg.settings import OnReport, Settings
from hybridsched.linalg.vectors import parts, shares
from hybridsched.model.dtypes import working_dtype
from hybridsched.model.panels import PLAIN
from hybridsched.model.sparse import Sparse
from hybridsched.runtime.arrays import as_operand, on_host
from hybridsched.runtime.groups.group import Group
from hybridsched.runtime.report import Report, TaskRecord


class Spread:
    """`form` is None for a sparse matrix."""

    def __init__(self, a: Any, form: int | None, size: int | None, settings: Settings) -> None:
        (options, cluster, _), start_s = settings, perf_counter()
        if form is None:
            self.name, self.shape, self.dtype = "spmv", a.pattern.shape, a.pattern.dtype
            self._multiply_adds, nbytes = a.pattern.elements, sum(a.pattern.sizes_bytes)
        else:
            self.name, self.shape = "gemv" if form == PLAIN else "symv", a.shape
            self.dtype, self._multiply_adds = working_dtype(a=a.dtype), math.prod(a.shape)
            nbytes = self._multiply_adds * self.dtype.itemsize // (1 if form == PLAIN else 2)
        self.group = group = Group(
            size,
            device=options.device,
            memory_limit=options.memory_limit,
            cluster=cluster,
            name=self.name,
            multiply_adds=self._multiply_adds,
            nbytes=nbytes,
        )
        try:
            self._hand_out(a, form, cluster is None)
        except BaseException:
            group.close()
            raise
        self._unreported_s = perf_counter() - start_s

    def multiply(self, x: Array, report: OnReport) -> Array:
        """The last axis of `x` has the right length."""
        start_s, dtype = perf_counter(), working_dtype(a=self.dtype, x=x.dtype)
        shape, count = (*x.shape[:-1], self.shape[0]), math.prod(x.shape[:-1])
        if not count:
            return np.zeros(shape, dtype)
        vectors = x.reshape(count, self.shape[1])
        pieces = [np.ascontiguousarray(vectors[:, a:b], dtype) for a, b in pairwise(self._cut[1])]
        products, times_s = zip(*self.group.run(parts.multiply, each=pieces))
        y = np.concatenate(products, axis=1).reshape(shape)
        if report:
            report(self._report(y, count, times_s, perf_counter() - start_s + self._unreported_s))
        self._unreported_s, self._unreported_bytes = 0.0, [0] * self.group.size
        return y

    def run(
        self, function: Callable[..., Any], values: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        if not callable(function):
            raise InputError(f"the function must be callable, not {type(function).__name__}")
        arrays = [on_host(as_operand(each, f"array {i}")) for i, each in enumerate(values)]
        cuts = {self.shape[1]: self._cut.columns, self.shape[0]: self._cut.rows}
        for i, each in enumerate(arrays):
            if not each.ndim or len(each) not in cuts:
                raise InputError(
                    f"array {i} has shape {each.shape}, whose first axis is no side of the "
                    f"matrix's {self.shape}; pass what all members get as a keyword"
                )
        pieces = [
            [each[slice(*cuts[len(each)][rank:][:2])] for each in arrays]
            for rank in range(self.group.size)
        ]
        results = self.group.run(parts.visit, function, keywords, each=pieces)
        return parts.leafwise(self._joined, *results)

    def _joined(self, *values: Any) -> Any:
        lengths = [len(x) if isinstance(x, np.ndarray) and x.ndim else None for x in values]
        is_cut = any(lengths == np.diff(bounds).tolist() for bounds in self._cut)
        return np.concatenate(values) if is_cut else values[0]

    def _hand_out(self, a: Any, form: int | None, is_in_process: bool) -> None:
        group, seats = self.group, self.group._seating.seats
        pieces: list[Any]
        if form is None:
            matrix = Sparse(a.pattern, *map(on_host, a[1:]))
            self._cut = shares.cut_sparse(matrix, group.size)
            pieces = shares.sparse_shares(matrix, self._cut)
            sizes = [
                sum(x.interior.pattern.sizes_bytes + x.border.pattern.sizes_bytes) for x in pieces
            ]
        else:
            self._cut = shares.cut_dense(self.shape, form, group.size)
            copies = is_in_process and seats[0].device.kind == "cpu"
            pieces = shares.dense_shares(on_host(a), form, self._cut, self.dtype, copies)
            sizes = [each.rows.nbytes for each in pieces]
        self._borders, self._peak_bytes = shares.border_entries(pieces, self._cut), 0
        for device in {each.device for each in seats}:
            ranks = [rank for rank, each in enumerate(seats) if each.device is device]
            entries = sum(sum(self._traffic(rank)) for rank in ranks)
            nbytes = sum(sizes[rank] for rank in ranks) + entries * self.dtype.itemsize
            self._peak_bytes = max(self._peak_bytes, nbytes)
            if nbytes > device.memory_bytes:
                raise MemoryLimitError(
                    f"the rows for {device.name} need {nbytes:,} bytes but it may use "
                    f"{device.memory_bytes:,}; raise memory_limit, or add workers"
                )
        group.run(parts.settle, self._cut, each=pieces)
        self._unreported_bytes = sizes
        """The rows' own copies, which the first product's report has."""

    def _traffic(self, rank: int) -> tuple[int, int]:
        """The entries that a member gets and gives for one vector, the caller's among them."""
        rows, columns = (bounds[rank + 1] - bounds[rank] for bounds in self._cut)
        return columns + self._borders[rank][0], rows + self._borders[rank][1]

    def _report(self, y: Array, count: int, times_s: Sequence[float], actual_s: float) -> Report:
        seats, rejected = self.group._seating
        tasks = []
        for rank, (seat, seconds) in enumerate(zip(seats, times_s)):
            bytes_in, bytes_out = (count * n * y.itemsize for n in self._traffic(rank))
            bytes_in += self._unreported_bytes[rank]
            compute_s = count * seat.predicted_s
            transfer_s = (bytes_in + bytes_out) / (seat.device.remote_bytes_per_s or math.inf)
            record = TaskRecord(
                name=f"{self.name}, member {rank}",
                device=seat.device.name,
                pieces=count,
                predicted_s=compute_s + transfer_s,
                actual_s=seconds,
                compute_s=compute_s,
                transfer_s=transfer_s,
                bytes_in=bytes_in,
                bytes_out=bytes_out,
                rejected=dict(rejected),
            )
            tasks.append(record)
        return Report(
            operands=2,
            shape=y.shape,
            dtype=str(y.dtype),
            multiply_adds=count * self._multiply_adds,
            peak_bytes=self._peak_bytes,
            predicted_s=max(each.predicted_s for each in tasks),
            actual_s=actual_s,
            steps=(),
            tasks=tuple(tasks),
        )
