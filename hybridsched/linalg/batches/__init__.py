"""Factorisations and solves of many matrices: stacked along leading axes, or in lists.

Both give the values, then the pivots for `lu_factor`, then the statuses if they are asked for.
"""

from hybridsched.linalg.batches.lists import answer_list
from hybridsched.linalg.batches.stacks import answer_stack

__all__ = ["answer_list", "answer_stack"]
