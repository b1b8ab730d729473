"""PyTorch's and JAX's arrays as NumPy's or CuPy's and back, in the same memory."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hybridsched.errors import DeviceError, InputError

Library = Literal["torch", "jax"]

_CUDA = 2  # DLPack's number for the kind of device


@functools.cache
def library_of(kind: Any) -> Library | None:
    """Of a type."""
    if not hasattr(kind, "shape"):
        return None
    modules = {each.__module__.partition(".")[0] for each in kind.__mro__}
    return "torch" if "torch" in modules else "jax" if modules & {"jax", "jaxlib"} else None


def first_library(values: Sequence[Any]) -> Library | None:
    return next(filter(None, map(library_of, map(type, values))), None)


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether PyTorch expects a gradient for any of them."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and torch.is_grad_enabled()
        and any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)
    )


def check_untransformed() -> None:
    if getattr(sys.modules["torch"]._C, "_are_functorch_transforms_active", bool)():
        raise InputError("the transforms of torch.func are not supported; use backward()")


def mark_written(tensor: Any) -> None:
    """So that PyTorch refuses a backward pass that needed its earlier values."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def detached(values: Sequence[Any]) -> list[Any]:
    return [x.detach() if getattr(x, "requires_grad", False) else x for x in values]


def imported(values: Sequence[Any], owner: str = "operand {}") -> list[Any]:
    """Other kinds of value stay as they are. A GPU's arrays may be read on the current stream."""
    arrays, gpus = list(values), set[int]()
    for i, value in enumerate(values):
        if library := library_of(value.__class__):
            try:
                arrays[i] = _of_torch(value, gpus) if library == "torch" else _of_jax(value)
            except InputError as error:
                raise type(error)(f"{owner.format(i)} {error}") from None
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise InputError(
                    f"{owner.format(i)}, of dtype {value.dtype}, cannot be used: {error}"
                ) from None
    for index in gpus:
        sys.modules["torch"].cuda.current_stream(index).synchronize()
    return arrays


def exported(array: Any, library: Library) -> Any:
    """Of an array whose values are complete. Our own kinds of tensor stay as they are."""
    if isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
        if library == "torch":
            return sys.modules["torch"].from_numpy(array)
    elif not hasattr(array, "__dlpack__"):
        return array
    elif library == "torch":
        return sys.modules["torch"].from_dlpack(array.__dlpack__(stream=-1))
    jax = sys.modules["jax"]
    if not array.size or array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
        return jax.numpy.asarray(array.get() if hasattr(array, "get") else array)
    return jax.dlpack.from_dlpack(array)


def _of_torch(tensor: Any, gpus: set[int]) -> Any:
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        if torch.is_grad_enabled():
            raise InputError(
                "requires a gradient, which only the contraction of dense arrays in this process "
                "passes on; detach it"
            )
        tensor = tensor.detach()
    duals = torch.autograd.forward_ad
    if getattr(duals, "_current_level", 0) >= 0 and duals.unpack_dual(tensor).tangent is not None:
        raise InputError("has a tangent, but forward mode is not supported; use backward()")
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_cpu:
        return tensor.numpy()
    if not tensor.is_cuda:
        raise DeviceError(f"is on the device {tensor.device}; move it to the CPU or a CUDA GPU")
    gpus.add(index := tensor.get_device())
    return _on_gpu(torch.utils.dlpack.to_dlpack(tensor), index)


def _of_jax(array: Any) -> Any:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise InputError(
            "is being traced by JAX, so it has no values; contract outside jit, grad and vmap"
        )
    if len(array.devices()) == 1:
        kind, index = array.__dlpack_device__()
        if kind == _CUDA:
            return _on_gpu(array, index)
    return np.asarray(array)  # which on the CPU is a view


def _on_gpu(source: Any, index: int) -> Any:
    try:
        from hybridsched.backends.gpu.dlpack import borrowed
    except ImportError as error:
        raise DeviceError(
            f"is on a GPU, which needs CuPy: install the extra cuda12 or cuda13 ({error})"
        ) from None
    return borrowed(source, index)
