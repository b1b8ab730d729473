"""A dense contraction with its path, bound to one layout of its operands."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, compute_dtype, result_dtype
from hybridsched.model.network import Expression, Shape
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.tree import Tree
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Blocked
from hybridsched.runtime.binding import Binding
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.path_cache import find_tree
from hybridsched.runtime.report import Report, make_report
from hybridsched.runtime.request import Options, check_result_fits


class Call(Binding):
    """`tree` fixes the path; without it, a call that is `reused` searches for longer."""

    nbytes = 0  # its programs are small

    def __init__(
        self,
        expression: Expression,
        operands: Sequence[Any],
        out: Any,
        options: Options,
        tree: Tree | None = None,
        reused: bool = False,
        exact: bool = False,
    ) -> None:
        network, out_dtype = expression.network, None if out is None else out.dtype
        result = result_dtype([each.dtype for each in operands], options.dtype, out_dtype)
        if out is None:
            check_result_fits(network, result, this_machine().total_bytes, "this machine")
        elif out.shape != network.shape:
            raise InputError(f"out has shape {out.shape} but the result has shape {network.shape}")
        dtype, devices = compute_dtype(result), functools.partial(placement.usable_devices, options)
        self.tree = tree or find_tree(network, dtype, options, devices, reused)
        self.pairs = self.tree.steps
        self.work = Contraction(self.tree, network.sizes, dtype)
        self.adjoints: dict[Hashable, Any] = {}
        """The ways to its gradients that have been planned."""
        super().__init__(self.work, expression, result, operands, out, options, exact)

    def report(self) -> Report:
        return make_report(self.expression, self.dtype, *self.last_run())

    def for_operands(self, operands: Sequence[Any], out: Any) -> "Call":
        """The same path, for the same shapes."""
        for i, each in enumerate(operands):
            if isinstance(each, Blocked):
                raise InputError(f"operand {i} is a block tensor but was planned as dense")
        self.check_shapes([each.shape for each in operands])
        return Call(self.expression, operands, out, self.options, self.tree, exact=True)

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        planned = self.expression.shapes
        if len(shapes) != len(planned):
            raise InputError(f"the plan takes {len(planned)} operands, not {len(shapes)}")
        for i, (shape, expected) in enumerate(zip(shapes, planned)):
            if shape != expected:
                raise InputError(f"operand {i} has shape {shape} but was planned as {expected}")


def load_call(expression: Expression, options: Options, tree: Tree, dtype: DType) -> Call:
    operands = [placement.Planned(shape, dtype) for shape in expression.shapes]
    return Call(expression, operands, None, options, tree, exact=True)
