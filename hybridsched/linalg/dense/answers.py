"""Checks a question about one matrix, and sends it the shortest way."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.linalg import calls
from hybridsched.linalg.dense.direct import Direct, direct_call
from hybridsched.linalg.dense.whole import Whole
from hybridsched.linalg.questions import Question
from hybridsched.linalg.settings import Settings
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.model.network import Shape
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import delivered
from hybridsched.runtime.lazy.array import Lazy, lazy
from hybridsched.runtime.machine import CPU
from hybridsched.runtime.report import graph_report
from hybridsched.runtime.request import Options

Form = tuple[Shape, DType]

_NUMPY = frozenset({np.ndarray})


def answer(
    question: Question,
    operands: Sequence[Any],
    settings: Settings,
    tile: int | None = None,
    dtype: DType | None = None,
) -> tuple[Any, ...]:
    """The operands are arrays of any kind. `dtype` is one that theirs promote to."""
    options, cluster, report = settings
    forms, kinds = [(each.shape, each.dtype) for each in operands], set(map(type, operands))
    if dtype is not None:
        forms[0] = forms[0][0], dtype
    is_plain = kinds == _NUMPY and cluster is None and not (options.memory_limit or report or tile)
    if is_plain and (direct := _direct(question, options.device, *forms)):
        return direct(*operands)
    return _routed(_whole(question, tile, *forms), settings, is_plain, *operands)


def _routed(work: Whole, settings: Settings, is_plain: bool, *operands: Any) -> tuple[Any, ...]:
    question, results = work.question, None
    if not (work.n and math.prod(work.results[0].shape)):
        return _empty(work, operands, settings)
    if question.kind == "lu_factor" and is_plain and _has_only_cores(settings.options.device):
        if results := calls.as_one_task(_transposed(work), operands, settings):
            results[0] = results[0].T
    elif settings.cluster is None and Lazy not in map(type, operands):
        results = calls.as_one_task(work, operands, settings)
    results = results or calls.as_graph(work, operands, settings)
    if question.return_info and type(results[-1]) is np.ndarray:
        results[-1] = results[-1][()]
    return tuple(results)


@functools.lru_cache(maxsize=4096)
def _direct(question: Question, device: str, *forms: Form) -> Direct | None:
    work, settings = _whole(question, None, *forms), Settings(Options(device=device), None, None)
    return direct_call(work, device, functools.partial(_routed, work, settings, True))


@functools.lru_cache(maxsize=4096)
def _whole(question: Question, tile: int | None, *forms: Form) -> Whole:
    (shape, dtype), (b_shape, b_dtype) = forms[0], forms[-1]
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"a must be a square matrix, but has shape {shape}")
    n = shape[0]
    if not question.is_solve:
        return Whole(question, n, 0, working_dtype(a=dtype), tile=tile)
    if b_shape[:1] != (n,):
        raise InputError(f"a has shape {shape}, so b needs {n} rows, but has shape {b_shape}")
    if question.kind == "lu_solve" and (forms[1][0] != (n,) or forms[1][1].kind not in "iu"):
        given = f"{forms[1][1]} of shape {forms[1][0]}"
        raise InputError(f"piv must be {n} integers, one for each row, but is {given}")
    columns, dtype = math.prod(b_shape[1:]), working_dtype(a=dtype, b=b_dtype)
    return Whole(question, n, columns, dtype, len(b_shape) == 1, tile)


@functools.lru_cache(maxsize=4096)
def _transposed(work: Whole) -> Whole:
    return replace(work, is_transposed=True)


def _empty(work: Whole, operands: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
    results = [np.zeros(*each) for each in work.results]
    if settings.cluster is None and Lazy in map(type, operands):
        return tuple(map(lazy, results))
    if settings.report:
        settings.report(graph_report(len(operands), *work.results[0], None, {}, 0.0))
    return tuple([delivered(placement.result_home(operands, None), each) for each in results])


def _has_only_cores(device: str) -> bool:
    """LU then stays in LAPACK's order, as SciPy's does, which spares a transposition."""
    return placement.allowed_devices(device)[0] == [CPU]
