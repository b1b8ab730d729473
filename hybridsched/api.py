"""The public functions that work in the caller's process."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.planning.tree import Tree, path_from_pairs
from hybridsched.runtime.arrays import as_operand, as_operands, make_resident, signature
from hybridsched.runtime.binding import Progress
from hybridsched.runtime.call import Call, load_call
from hybridsched.runtime.calls import (
    clear_of,
    contract_together,
    contract_with,
    find_call,
    layout_of,
    make_call,
    recent,
)
from hybridsched.runtime.contracting import contract_network, contract_other, learn, own_types
from hybridsched.runtime.conversion import in_blocks
from hybridsched.runtime.foreign import quimb_networks
from hybridsched.runtime.foreign.calls import run_any
from hybridsched.runtime.foreign.dlpack import (
    detached,
    exported,
    first_library,
    imported,
    library_of,
)
from hybridsched.runtime.foreign.optimizers import as_path, is_shape, plain_arguments, shapes_of
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.placement import Planned
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options, parse_device, parse_host_limit, parse_options
from hybridsched.runtime.segments import path_of, subscripts_of
from hybridsched.runtime.sparse import is_sparse, resident_sparse

if TYPE_CHECKING:
    from hybridsched.runtime.blocks.call import BlockCall
    from hybridsched.runtime.gradients.adjoints import Adjoint
    from hybridsched.runtime.lazy.local import GraphPlan
    from hybridsched.runtime.tuning.ahead import TunedStep


def contract(
    *arguments: Any,
    out: Any = None,
    dtype: Any = None,
    optimize: Any = "auto",
    device: str = "auto",
    memory_limit: int | str | None = None,
    strip_exponent: bool = False,
) -> Any:
    """`numpy.einsum`, on whichever device finishes first.

    Give an equation and its operands, `contract("ab,bc->ac", a, b)`, or each operand followed
    by its labels and then those of the output, `contract(a, ["i", "j"], b, ["j"], ["i"])`, or a
    quimb `TensorNetwork`.

    `optimize` is "auto", "greedy", "optimal", "none", a time to search like "search:30s", or a
    path, tree or optimizer of opt_einsum or cotengra. `device` is "auto", "cpu" or "gpu".
    `memory_limit`, in bytes or like "2GiB", bounds what is allocated on each device beside the
    operands and the result. With `strip_exponent` it gives `(mantissa, exponent)`, for values of
    `mantissa * 10**exponent` that no dtype could hold.

    The result is lazy if any operand is, else resident, else PyTorch's or JAX's, else a CuPy
    array, else NumPy's. With a `BlockTensor` among the operands it is one too, or a scalar if no
    index is left.
    """
    if len(arguments) < 3 and quimb_networks.is_network(arguments):
        keywords = {"dtype": dtype, "device": device, "memory_limit": memory_limit}
        return contract_network(arguments, out, strip_exponent, optimize, **keywords)
    subscripts, operands = split_arguments(arguments)
    if type(optimize) is not str:
        optimize = as_path(optimize, subscripts, operands)
    if out is not None or strip_exponent or not own_types.issuperset(map(type, operands)):
        options = parse_options(dtype, optimize, device, memory_limit)
        return contract_other(subscripts, operands, options, out, strip_exponent)
    operands, layout = layout_of(operands, None)
    try:
        key: Hashable = (subscripts, layout, dtype, optimize, device, memory_limit)
        call = recent.get(key)
    except TypeError:  # a path as a list, or an option that is about to be refused
        key = call = None
    if call is None:
        options = parse_options(dtype, optimize, device, memory_limit)
        if key is None:
            return contract_with(subscripts, operands, options)
        if (converted := in_blocks(subscripts, operands)) is not operands:
            return contract_with(subscripts, converted, options)
        call = find_call(key, subscripts, operands, None, options)
    return call(operands, None)


def contract_many(
    contractions: Iterable[Sequence[Any]],
    *,
    dtype: Any = None,
    optimize: Any = "auto",
    device: str = "auto",
    memory_limit: int | str | None = None,
) -> list[Any]:
    """Independent contractions, each a tuple of `contract`'s arguments; gives their results.

    Those of block tensors share their launches, and their results share one buffer.
    """
    options, requests = parse_options(dtype, optimize, device, memory_limit), []
    for number, arguments in enumerate(contractions if isinstance(contractions, Iterable) else [0]):
        if not isinstance(arguments, tuple | list):
            raise InputError(
                f"give a list of tuples like ('ab,bc->ac', a, b); item {number} is not a tuple"
            )
        requests.append(split_arguments(arguments))
    apart = {
        number: contract_other(subscripts, operands, options, None, False)
        for number, (subscripts, operands) in enumerate(requests)
        if not own_types.issuperset(kinds := set(map(type, operands)))
        and (Lazy in kinds or any(map(library_of, kinds)))
    }
    if not apart:
        return contract_together(requests, options)
    others = iter(contract_together([x for i, x in enumerate(requests) if i not in apart], options))
    return [apart[i] if i in apart else next(others) for i in range(len(requests))]


def compute(*arrays: Any, out: Any = None, **options: Any) -> tuple[Any, ...]:
    """The values of lazy arrays, from one graph: on the cluster that is open, or else in-process.

    `out` has a NumPy array, a path or None for each; a path gives a lazy array of that file.
    `device` and `memory_limit` overrule those that `contract` was given. `host_limit` bounds the
    intermediates in host memory, beyond which they wait on disk; by default it is `memory_limit`.
    `cluster` picks one of several, and False this process.
    """
    from hybridsched.runtime.lazy import local, running

    if wrong := [i for i, each in enumerate(arrays) if not isinstance(each, Lazy)]:
        kind = type(arrays[wrong[0]]).__name__
        raise InputError(f"compute takes lazy arrays, but argument {wrong[0]} is of type {kind}")
    return tuple(running.compute(arrays, local.outs_for(arrays, out), **options)) if arrays else ()


def plan(
    *arguments: Any,
    dtype: Any = None,
    optimize: Any = "auto",
    device: str = "auto",
    memory_limit: int | str | None = None,
    host_limit: int | str | None = None,
) -> "Plan | GraphPlan":
    """Plan a contraction to inspect it or to run it many times. Takes `contract`'s arguments.

    A tuple or flat list of integers in place of an operand is its shape; its dtype is then
    `dtype`, or float64. The search for a path is longer than `contract`'s.

    Lazy arrays, alone or as operands, give a `GraphPlan`, and may have `compute`'s `host_limit`.
    """
    if quimb_networks.is_network(arguments):  # whose exponent matters only to a run
        arguments = (*quimb_networks.interleaved(arguments),)
    plain, optimize = plain_arguments(arguments, optimize, are_shapes=True)
    options = parse_options(dtype, optimize, device, memory_limit)
    if roots := roots_of(plain, options):
        from hybridsched.runtime.lazy import local

        return local.GraphPlan(roots, options, parse_host_limit(host_limit))
    if host_limit is not None:
        raise InputError("host_limit is for lazy arrays")
    return make_plan(plain, options, reused=True)


def put(array: Any, device: str = "auto") -> Any:
    """A resident copy of an array or a `BlockTensor`, which stays on whichever device uses it.

    With `device="gpu"` or `"cpu"` it goes there at once. A SciPy BSR matrix gives an operand for
    `linalg.spmv`.
    """
    if is_sparse(array):
        return resident_sparse(array, lambda part: put(part, device))
    return make_resident(array, parse_device(device))


class Plan:
    """A path and its routes, made by `plan`. Call it with operands of the planned shapes.

    Their dtypes, strides and places may differ from the planned ones: the path stays, and the
    routes are chosen anew. Block tensors may also have other blocks and sizes. The attributes and
    `print(plan)` describe the last run, if any.
    """

    def __init__(self, call: "Call | BlockCall", layout: Hashable = None) -> None:
        self._call, self._calls = call, Recent(16)
        self._calls.remember(layout, call, call.nbytes)
        self._adjoint: Adjoint | None = None

    def __call__(
        self,
        *operands: Any,
        out: Any = None,
        progress: Progress = None,
        strip_exponent: bool = False,
    ) -> Any:
        """`progress`, if given, is called with the share of the work that is done."""
        if out is None and not strip_exponent and own_types.issuperset(map(type, operands)):
            call, arrays = self._bind(operands, None)
            return call(arrays, None, progress)
        if quimb_networks.is_network(operands):
            quimb_networks.check_joined_as(operands[0], self._call.expression.axes)
            if strip_exponent:
                arrays, log10 = operands[0].arrays, float(operands[0].exponent)
                return contract_other(*self._request(arrays), out, True, log10)
            operands = (*quimb_networks.scaled_arrays(operands[0]),)
        if strip_exponent or Lazy in map(type, operands):
            return contract_other(*self._request(operands), out, strip_exponent)
        learn(map(type, operands))
        return run_any(self._bind, operands, out, progress)

    def vjp(self, cotangent: Any, *operands: Any, wrt: Any = None) -> tuple[Any, ...]:
        """Each operand's gradient, given the gradient of some real loss with respect to the result.

        For a result without axes, a `cotangent` of 1 gives the result's own gradients. `wrt` lists
        the positions of the operands whose gradients are wanted. Complex values follow PyTorch: the
        gradients are those of the real part of `vdot(cotangent, result)`. A block tensor's gradient
        has its blocks, and lazy operands give lazy gradients.
        """
        from hybridsched.runtime import gradients

        if quimb_networks.is_network(operands):
            raise InputError("vjp takes a network's arrays, not the network: give *network.arrays")
        if len(operands) != (count := len(self._call.expression.shapes)):
            raise InputError(
                f"vjp takes a cotangent and then the plan's {count} operands, not {len(operands)}"
            )
        if not (wanted := _wanted(wrt, count)):
            return ()
        values, library = [*operands, cotangent], None
        if not own_types.issuperset(map(type, values)):
            if Lazy in map(type, values):
                return gradients.lazy_gradients(self._stand_in(operands), values, wanted)
            library = first_library(values)
            learn(map(type, values))
            values = imported(detached(values))
        call, arrays = self._bind(values[:-1], None)
        weights = as_operand(values[-1], "the cotangent")
        given = () if isinstance(call, Call) else as_operands(values[:-1])
        self._adjoint = adjoint = gradients.adjoint_of(call, arrays, weights, wanted, given)
        made = adjoint(given, arrays, weights)
        return tuple([exported(each, library) for each in made] if library else made)

    def tune(self, *operands: Any) -> tuple["TunedStep", ...]:
        """Time generated kernels against the libraries now, rather than during repeated runs.

        The choices are stored, for every later run of these steps on this model of GPU. It works
        on arrays of its own, in the layouts of `operands` or else of the last run, and also as if
        those were all on the GPU. It gives a record of each step that it timed: none without a GPU.
        """
        from hybridsched.runtime.tuning.ahead import tune_call

        if not isinstance(call := self._call, Call):
            return ()  # block kernels follow tables, and have nothing to generate
        arrays = as_operands(detached(operands))
        if steps := tune_call(call.for_operands(arrays, None) if arrays else call):
            self._calls = Recent(16)  # so that routes are made again, with the new times
            self._call = call.for_operands(arrays, None) if arrays else call
        return steps

    @property
    def path(self) -> list[tuple[int, ...]]:
        """In opt_einsum's format."""
        return path_from_pairs(self._call.pairs)

    @property
    def multiply_adds(self) -> int:
        """With the work that slices and tiles repeat."""
        return self._call.schedule.multiply_adds if self._call.schedule else 0

    @property
    def peak_bytes(self) -> int:
        """What is allocated on the fullest device, beside the operands and the result."""
        return self._call.schedule.peak_bytes if self._call.schedule else 0

    @property
    def slices(self) -> dict[Hashable, int]:
        """The labels of a dense contraction that are cut, each with its number of parts."""
        return self._call.slices if isinstance(self._call, Call) else {}

    @property
    def predicted_s(self) -> float:
        return self._call.schedule.predicted_s if self._call.schedule else 0.0

    def report(self, gradients: bool = False) -> Report:
        """With `gradients`, that of the last `vjp`."""
        if not gradients:
            return self._call.report()
        if self._adjoint is None:
            raise InputError("the plan has computed no gradients yet")
        return self._adjoint.report()

    def __repr__(self) -> str:
        return repr(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        """The path travels; the routes are made again for the machine that loads it."""
        call = self._call
        if not isinstance(call, Call):
            return Plan, (call,)
        return _load_plan, (call.expression, call.options, call.tree, call.dtype)

    def _bind(self, operands: Sequence[Any], out: Any) -> tuple[Any, Sequence[Any]]:
        arrays, layout = layout_of(operands if out is None else clear_of(out, operands), out)
        call = self._calls.get(layout)
        if call is None and not isinstance(self._call, Call):
            arrays, layout = layout_of(self._call.in_blocks(arrays), out)
            call = self._calls.get(layout)
        if call is None:
            call = self._call.for_operands(arrays, out)
            self._calls.remember(layout, call, call.nbytes)
        self._call = call
        return call, arrays

    def _stand_in(self, operands: Sequence[Any]) -> Call:
        """The call for arrays of these shapes and dtypes in host memory."""
        if not isinstance(self._call, Call):
            raise InputError("the plan was made for block tensors, which cannot be lazy")
        arrays = [x if isinstance(x, Lazy) else as_operand(x, "an operand") for x in operands]
        return self._call.for_operands([Planned(x.shape, x.dtype) for x in arrays], None)

    def _request(self, operands: Sequence[Any]) -> tuple[Any, Sequence[Any], Options]:
        """The contraction along its path, for the ways that do not run its call."""
        if not isinstance(call := self._call, Call):
            return call._subscripts, operands, call._on_its_path()
        call.check_shapes(shapes_of(operands))
        tree, sources = call.tree, range(len(operands))
        subscripts = subscripts_of(call.expression, tree, sources, tree.output)
        return (
            subscripts,
            operands,
            replace(call.options, optimize=path_of(tree, sources, tree.steps)),
        )


def planned_operands(
    arguments: Sequence[Any], options: Options
) -> tuple[str | Subscripts, Sequence[Any]]:
    """With a stand-in for each shape."""
    subscripts, values = split_arguments(arguments)
    dtype = np.dtype("float64") if options.dtype is None else options.dtype
    return subscripts, in_blocks(
        subscripts, [_planned(x, dtype, i) for i, x in enumerate(detached(values))]
    )


def make_plan(arguments: Sequence[Any], options: Options, reused: bool) -> Plan:
    subscripts, operands = planned_operands(arguments, options)
    call = make_call(subscripts, operands, None, options, reused, exact=True)
    return Plan(call, tuple(map(signature, operands)))


def _load_plan(expression: Expression, options: Options, tree: Tree, dtype: DType) -> Plan:
    """Pickled plans name this function."""
    return Plan(load_call(expression, options, tree, dtype))


def _wanted(wrt: Any, count: int) -> tuple[int, ...]:
    if wrt is None:
        return tuple(range(count))
    wanted = tuple(wrt) if isinstance(wrt, Iterable) else (None,)
    valid = {i for i in wanted if isinstance(i, numbers.Integral) and 0 <= int(i) < count}
    if len(valid) < len(wanted):
        raise InputError(f"wrt must list distinct positions below {count}, not {wrt!r:.80}")
    return tuple(map(int, wanted))


def _planned(value: Any, dtype: DType, number: int) -> Any:
    if isinstance(value, Planned):
        return value
    if not is_shape(value):
        return as_operand(value, f"operand {number}")
    return Planned(tuple(map(int, value)), dtype)
