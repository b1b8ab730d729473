"""Factorisations and solves of many matrices: stacked along leading axes, or in lists."""

from collections.abc import Sequence
from typing import Any

from hybridsched.linalg.batches.lists import answer_list
from hybridsched.linalg.batches.stacks import answer_stack
from hybridsched.linalg.questions import Question
from hybridsched.linalg.settings import Settings


def answer(question: Question, operands: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
    """The values, then the pivots for `lu_factor`, then the statuses if they are asked for."""
    a = operands[0]
    is_list = isinstance(a, list | tuple) and (not a or getattr(a[0], "ndim", 0) == 2)
    return (answer_list if is_list else answer_stack)(question, operands, settings)
