"""A call's gradients for one layout of its cotangent, in the kind of array that it would return."""

import dataclasses
import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Shape
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Blocked, delivered, homes, signature
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.call import Call
from hybridsched.runtime.gradients.dense import Separate, quickest_way
from hybridsched.runtime.gradients.stepwise import Steps
from hybridsched.runtime.lazy.array import Lazy, lazy
from hybridsched.runtime.lazy.products import contracted
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.report import Report

_KEPT = 8
_SHARED_PARTS = 8  # of the budget: a larger intermediate is made again by each of its readers


def gradients(call: Any, operands: Sequence[Any], cotangent: Any, wanted: Shape) -> list[Any]:
    return adjoint_of(call, operands, cotangent, wanted)((), operands, cotangent)


def adjoint_of(
    call: Any, operands: Sequence[Any], cotangent: Any, wanted: Shape, given: Sequence[Any] = ()
) -> "Adjoint":
    """`call` is the one for these operands, which a block network was `given` in other forms."""
    key = wanted, signature(cotangent), *map(type, given)
    if (adjoint := call.adjoints.get(key)) is None:
        if len(call.adjoints) >= _KEPT:
            call.adjoints.clear()
        adjoint = call.adjoints[key] = Adjoint(call, operands, cotangent, wanted)
    return adjoint


def lazy_gradients(call: Call, values: Sequence[Any], wanted: Shape) -> tuple[Lazy, ...]:
    """Of the operands and then the cotangent. They have the result's dtype, and share one graph."""
    *operands, cotangent = map(lazy, values)
    dtype = _gradient_dtype(call, cotangent)
    room = min(call.options.memory_limit or math.inf, this_machine().total_bytes)
    made = Steps(call, dtype, wanted, room / _SHARED_PARTS).run(
        contracted, operands, cotangent.conj()
    )
    is_real = [dtype.kind == "c" and operands[i].dtype.kind != "c" for i in wanted]
    return tuple([(x + x.conj()) / 2 if real else x.conj() for x, real in zip(made, is_real)])


def _gradient_dtype(call: Any, cotangent: Any) -> DType:
    """That of the work. Checks the cotangent."""
    shape, given = call.expression.network.shape, numeric_dtype(cotangent.dtype, "the cotangent")
    if tuple(cotangent.shape) != shape:
        raise InputError(f"the cotangent has shape {cotangent.shape} but the result has {shape}")
    if given.kind == "c" and call.dtype.kind != "c":
        raise InputError(f"the cotangent is {given} but the result is {call.dtype}")
    return call.dtype if call.dtype.kind in "fc" else np.result_type(call.dtype, given)


class Adjoint:
    def __init__(self, call: Any, operands: Sequence[Any], cotangent: Any, wanted: Shape) -> None:
        self._call, self._wanted = call, wanted
        self._dtype = dtype = _gradient_dtype(call, cotangent)
        self._actual_s: float | None = None
        self._way: Any
        if isinstance(call, Call):
            if isinstance(cotangent, Blocked):
                raise InputError("the cotangent is a block tensor but the result is dense")
            self._way = quickest_way(call, [*operands, cotangent], dtype, wanted)
            self._home = placement.result_home([*operands, cotangent], None)
        else:
            from hybridsched.runtime.gradients.blocks import InBlocks

            self._way = InBlocks(call, dtype, wanted)
        self._dtypes = [_own_dtype(operands[i], dtype) for i in wanted]
        self._is_plain = dtype != np.float16 and all(
            operands[i].shape and each == dtype for i, each in zip(wanted, self._dtypes)
        )

    def __call__(self, given: Sequence[Any], operands: Sequence[Any], cotangent: Any) -> list[Any]:
        """The arguments are those of `adjoint_of`."""
        start_s = perf_counter()
        if isinstance(self._call, Call):
            made = self._dense([*operands, cotangent])
        else:
            found = zip(self._wanted, self._way(given, operands, cotangent))
            made = [_cast(each, _own_dtype(given[i], self._dtype)) for i, each in found]
        self._actual_s = perf_counter() - start_s
        return made

    def report(self) -> Report:
        parts, expression = self._way.reports(), self._call.expression
        tasks = (
            dataclasses.replace(task, pieces=task.pieces * count)
            for report, count in parts
            for task in report.tasks
        )
        return Report(
            operands=len(expression.shapes),
            shape=expression.network.shape,
            dtype=str(self._dtype),
            multiply_adds=sum(report.multiply_adds * count for report, count in parts),
            peak_bytes=self._way.held_bytes + max((x.peak_bytes for x, _ in parts), default=0),
            predicted_s=sum(report.predicted_s * count for report, count in parts),
            actual_s=self._actual_s,
            steps=tuple([step for report, _ in parts for step in report.steps]),
            tasks=tuple(tasks),
        )

    def _dense(self, arrays: Sequence[Any]) -> list[Any]:
        way = self._way
        try:
            made = way(arrays)
        except MemoryLimitError:  # the room that was counted on is gone
            if isinstance(way, Separate):
                raise
            made = None
        if made is None:
            made = (way := Separate(self._call, self._dtype, self._wanted))(arrays)
        if not self._is_plain:
            made = list(map(_cast, made, self._dtypes))
        elif self._home == HOST or (way.is_whole and homes(made[0]) == (self._home,)):
            return made
        return [delivered(self._home, each) for each in made]


def _own_dtype(operand: Any, dtype: DType) -> DType:
    """An integer's gradient has the dtype of the work, or its real part."""
    if operand.dtype.kind in "fc":
        return operand.dtype.newbyteorder("=")
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _cast(gradient: Any, dtype: DType) -> Any:
    if gradient.dtype == dtype:
        return gradient
    if isinstance(gradient, Blocked):
        return gradient._make(gradient._structure, _cast(gradient._data, dtype))
    return flat.mapped(lambda x: (x if dtype.kind == "c" else x.real).astype(dtype), gradient)
