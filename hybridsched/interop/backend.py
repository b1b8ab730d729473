"""What `backend="hybridsched"` means to opt_einsum, cotengra and quimb.

They hand a backend one pair at a time and never say which is the last, so each intermediate would
have to come back from the GPU. Their loops over the pairs are therefore wrapped: a call that names
this backend arrives here whole, and any other passes straight through.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridsched.interop import pair_lists
from hybridsched.interop.handed import Handed, known_runner, run_handed
from hybridsched.runtime.arrays import Blocked, Resident, is_cupy
from hybridsched.runtime.foreign.dlpack import library_of
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.request import parse_options

NAME = "hybridsched"
_EXPONENT_OF_ZERO = -1e300  # cotengra adds slices at their largest exponent, and -inf gives NaN

_defaults: dict[str, Any] = {"device": "auto", "memory_limit": None}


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


def own_function(name: str, arrays: Sequence[Any]) -> Callable[..., Any] | None:
    """For arrays that are not for us, beside NumPy's at most: their library's, if it has one."""
    if all(_is_ours(each) or not hasattr(each, "shape") for each in arrays):
        return None
    import autoray

    if len(libraries := set(map(autoray.infer_backend, arrays)) - {"builtins", "numpy"}) == 1:
        with contextlib.suppress(ImportError):
            return autoray.get_lib_fn(libraries.pop(), name)
    return None


def _is_ours(array: Any) -> bool:
    """Whether we know its kind. Others, such as sparse or traced ones, keep their own backend."""
    if isinstance(array, np.ndarray | np.generic):
        return array.dtype.kind in "biufc"
    if library_of(array.__class__):
        return "Tracer" not in type(array).__name__
    return isinstance(array, Resident | Blocked | Lazy | int | float | complex) or is_cupy(array)


def _ranks(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple([getattr(each, "ndim", 0) for each in arrays])


def _wrap_cotengra(module: Any) -> None:
    contractor: Any = getattr(module, "Contractor", None)
    if not {"backend", "check_zero", "contractions", "strip_exponent"} <= set(dir(contractor)):
        return  # another release, whose pairs we then take one by one
    loop = contractor.__call__

    @functools.wraps(loop)
    def whole(self: Any, *arrays: Any, **options: Any) -> Any:
        if options.get("backend", self.backend) != NAME:
            return loop(self, *arrays, **options)
        steps, strips = self.contractions, options.get("strip_exponent", self.strip_exponent)
        if strips is False and (runner := known_runner(steps, arrays, _defaults)):
            return runner(arrays)
        if not all(map(_is_ours, arrays)):
            return loop(self, *arrays, **options | {"backend": None})
        network = Handed(
            *pair_lists.from_cotengra(steps, _ranks(arrays)),
            lambda values: loop(self, *values, backend="numpy", strip_exponent=False),
        )
        made = run_handed(steps, network, arrays, _defaults, strips is not False)
        if strips is False or made[1] or options.get("check_zero", self.check_zero):
            return made
        from hybridsched.runtime.exponents import is_zero

        return made[0], _EXPONENT_OF_ZERO if is_zero(made[0]) else 0.0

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
        pairs = tuple([(each[0], each[2]) for each in steps])
        if runner := known_runner(pairs, arrays, _defaults):
            made = runner(arrays)
        elif not all(map(_is_ours, arrays)):
            return loop(arrays, steps, backend="auto")
        else:
            network = Handed(
                *pair_lists.from_opt_einsum(pairs, _ranks(arrays)),
                lambda values: loop(values, steps, backend="numpy"),
            )
            made = run_handed(pairs, network, arrays, _defaults)
        return made[()] if type(made) is np.ndarray and not (made.ndim or steps[-1][-1]) else made

    module._core_contract = whole


_unwrapped = {"cotengra.contract": _wrap_cotengra, "opt_einsum.contract": _wrap_opt_einsum}
_CALLERS = tuple(_unwrapped)
