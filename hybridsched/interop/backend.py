"""What `backend="hybridsched"` means to opt_einsum, cotengra and quimb.

They hand a backend one pair at a time and never say which is the last, so each intermediate would
have to come back from the GPU. Their loops over the pairs are therefore wrapped: a call that names
this backend arrives here whole, and any other passes straight through.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.interop import pair_lists
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.network import build_expression, volume
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tree import Pairs, build_tree, path_from_pairs
from hybridsched.runtime.arrays import Blocked, Resident, is_cupy
from hybridsched.runtime.calls import bind, layout_of
from hybridsched.runtime.contracting import contract_other
from hybridsched.runtime.foreign.dlpack import library_of
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options, parse_options

NAME = "hybridsched"

# Planning, for a network and for each step; and NumPy on one core, which is all that is sure.
_PLAN_S, _PLAN_STEP_S = 1e-3, 1.5e-4
_MULTIPLY_ADDS_PER_S, _ELEMENTS_PER_S = 2e10, 3e8
_MOST_LAYOUTS = 256

_plain_types: set[type] = {np.ndarray}
_defaults: dict[str, Any] = {"device": "auto", "memory_limit": None}
_networks = Recent(4096)


def adopt(device: str = "auto", memory_limit: int | str | None = None) -> None:
    """Make hybridsched quimb's backend, and ready it as that of cotengra and opt_einsum.

    The options hold for whatever those hand over, and for `einsum` and `tensordot`.
    """
    from importlib import import_module, util

    parse_options(None, "auto", device, memory_limit)
    _defaults.update(device=device, memory_limit=memory_limit)
    for module in ("cotengra", "opt_einsum", "quimb.tensor"):
        if util.find_spec(module.partition(".")[0]):
            import_module(module)
    wrap_callers()
    if tensors := sys.modules.get("quimb.tensor"):
        tensors.set_contract_backend(NAME)
        tensors.set_tensor_linop_backend(NAME)


def keywords(device: str | None, memory_limit: Any) -> dict[str, Any]:
    if device is None and memory_limit is None:
        return _defaults
    given = {"device": device, "memory_limit": memory_limit}
    return {name: _defaults[name] if value is None else value for name, value in given.items()}


def wrap_callers() -> None:
    """Those that have been imported since the last call."""
    for name in _CALLERS:
        if name in sys.modules and (wrap := _unwrapped.pop(name, None)):
            wrap(sys.modules[name])


def passed_on(name: str) -> Callable[..., Any]:
    """A function that is no contraction, for the array's own library to run."""
    wrap_callers()

    def function(*arguments: Any, **options: Any) -> Any:
        if name == "transpose":  # which opt_einsum asks for, without autoray
            array, axes = arguments
            return array.permute(*axes) if hasattr(array, "permute") else array.transpose(axes)
        import autoray

        like = arguments[0][0] if name == "stack" else arguments[0]
        like = like if hasattr(like, "shape") and not isinstance(like, Resident | Lazy) else "numpy"
        return autoray.do(name, *arguments, like=like, **options)

    return function


class Handed:
    """A network and its path. NumPy runs a small one until a plan would have paid for itself."""

    def __init__(self, subscripts: Subscripts, pairs: Pairs, in_numpy: Callable[..., Any]) -> None:
        self._subscripts, self._pairs, self._in_numpy = subscripts, pairs, in_numpy
        self._states: dict[Any, Any] = {}
        """By layout and options: the seconds left to NumPy, and then the call."""

    def run(self, arrays: Sequence[Any], options: dict[str, Any], strips: bool = False) -> Any:
        if strips or not _plain_types.issuperset(map(type, arrays)):
            if all(map(is_cupy, arrays)) and not strips:
                _plain_types.add(type(arrays[0]))
            made = contract_other(self._subscripts, arrays, self._options(options), None, strips)
            return (_array(made.mantissa), float(made.exponent)) if strips else _array(made)
        key = layout_of(arrays, None)[1], *options.values()
        state: Any = self._states.get(key)
        if state is None:
            if len(self._states) > _MOST_LAYOUTS:
                self._states.clear()
            state = self._allowance_s(arrays, options)
        if type(state) is float and state > 0:
            start_s = perf_counter()
            made = self._in_numpy(*arrays)
            self._states[key] = state - (perf_counter() - start_s)
            return made
        if type(state) is float:
            state = self._states[key] = bind(
                self._subscripts, self._options(options), arrays, None
            )[0]
        return _array(state(arrays, None))

    def _options(self, options: dict[str, Any]) -> Options:
        return parse_options(None, path_from_pairs(self._pairs), **options)

    def _allowance_s(self, arrays: Sequence[Any], options: dict[str, Any]) -> float:
        dtype, is_free = arrays[0].dtype, options["device"] != "gpu" and not options["memory_limit"]
        is_alike = all(type(each) is np.ndarray and each.dtype == dtype for each in arrays)
        if not (is_free and is_alike and dtype in BLAS_DTYPES):
            return 0.0
        network = build_expression(self._subscripts, [each.shape for each in arrays]).network
        tree, plan_s = build_tree(network, self._pairs), _PLAN_S + _PLAN_STEP_S * len(self._pairs)
        elements = sum(volume(term, network.sizes) for term in tree.terms)
        is_small = (
            tree.multiply_adds(network.sizes) < plan_s * _MULTIPLY_ADDS_PER_S / 2
            and elements < plan_s * _ELEMENTS_PER_S / 2
        )
        return plan_s / 2 if is_small else 0.0


def _array(result: Any) -> Any:
    """As `numpy.tensordot` gives a result without axes."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def _is_ours(array: Any) -> bool:
    """Whether we know its kind. Others, such as sparse or traced ones, keep their own backend."""
    if isinstance(array, np.ndarray | np.generic):
        return array.dtype.kind in "biufc"
    if library_of(array.__class__):
        return "Tracer" not in type(array).__name__
    return isinstance(array, Resident | Blocked | Lazy | int | float | complex) or is_cupy(array)


def _handed(read: Any, steps: Any, arrays: Sequence[Any], in_numpy: Any) -> Handed:
    """`in_numpy` makes the function that runs the steps with that backend."""
    key = steps, tuple([getattr(each, "ndim", 0) for each in arrays])
    if (known := _networks.get(key)) is None:
        subscripts, pairs = read(*key)
        known = _networks.remember(key, Handed(subscripts, pairs, in_numpy()), 0)
    return known


def _wrap_cotengra(module: Any) -> None:
    contractor: Any = getattr(module, "Contractor", None)
    if not {"backend", "contractions", "strip_exponent"} <= set(dir(contractor)):
        return  # another release, whose pairs we then take one by one
    loop = contractor.__call__

    @functools.wraps(loop)
    def whole(self: Any, *arrays: Any, **options: Any) -> Any:
        if options.get("backend", self.backend) != NAME:
            return loop(self, *arrays, **options)
        if not all(map(_is_ours, arrays)):
            return loop(self, *arrays, **options | {"backend": None})
        handed = _handed(
            pair_lists.from_cotengra,
            self.contractions,
            arrays,
            lambda: functools.partial(loop, type(self)(self.contractions), backend="numpy"),
        )
        strips = options.get("strip_exponent", self.strip_exponent) is not False
        return handed.run(arrays, _defaults, strips)

    contractor.__call__ = whole


def _wrap_opt_einsum(module: Any) -> None:
    if (loop := getattr(module, "_core_contract", None)) is None:
        return

    @functools.wraps(loop)
    def whole(arrays: Any, steps: Any, *rest: Any, **options: Any) -> Any:
        """Constants, shared intermediates, `out` and einsum's keywords need their own loop."""
        if options.get("backend") != NAME or rest or not steps:
            return loop(arrays, steps, *rest, **options)
        is_plain = all(x is None or x is False for key, x in options.items() if key != "backend")
        if not is_plain or module.sharing.currently_sharing():
            return loop(arrays, steps, **options)
        if not all(map(_is_ours, arrays)):
            return loop(arrays, steps, backend="auto")
        handed = _handed(
            pair_lists.from_opt_einsum,
            tuple([(each[0], each[2]) for each in steps]),
            arrays,
            lambda: lambda *values: loop(values, steps, backend="numpy"),
        )
        made = handed.run(arrays, _defaults)
        return made[()] if type(made) is np.ndarray and not (made.ndim or steps[-1][-1]) else made

    module._core_contract = whole


_unwrapped = {"cotengra.contract": _wrap_cotengra, "opt_einsum.contract": _wrap_opt_einsum}
_CALLERS = tuple(_unwrapped)
