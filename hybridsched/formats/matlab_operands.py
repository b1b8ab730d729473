"""Gives a network's MATLAB variables the axes that its labels call for."""

from collections.abc import Sequence
from typing import Any

from hybridsched.errors import InputError
from hybridsched.formats.references import ArrayFiles
from hybridsched.model.network import BROADCAST, Expression
from hybridsched.model.subscripts import Subscripts
from hybridsched.storage.files import reading
from hybridsched.storage.matlab_arrays import with_axes

_MATLAB_AXES = 2  # that every variable has


def labelled_items(
    items: Sequence[Any], subscripts: Subscripts, files: ArrayFiles
) -> dict[int, str]:
    """New references by position. Beside an ellipsis, a variable keeps MATLAB's shape."""
    return {
        i: with_axes(item, len(labels))
        for i, (item, labels) in enumerate(zip(items, subscripts.inputs))
        if files.is_matlab(item) and ... not in labels
    }


def check_added_axes(expression: Expression, i: int, item: str, files: ArrayFiles) -> None:
    """One that was broadcast would hide a label too many, or the wrong variable."""
    if BROADCAST in expression.axes[i][_MATLAB_AXES:]:
        with reading(f"tensor {i}"):
            shape = files.tensor(item).shape
            if BROADCAST in expression.axes[i][len(shape) :]:
                raise InputError(
                    f"{item.strip()} has shape {shape} but {len(expression.axes[i])} labels, "
                    "and the further ones do not have size 1 in the other tensors"
                )
