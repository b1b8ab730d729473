"""Which dtype a contraction returns, and which it computes in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.errors import InputError, InputTypeError

DType = np.dtype[Any]

BLAS_DTYPES = tuple(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))


def numeric_dtype(dtype: Any, owner: str) -> DType:
    try:
        is_torch = type(dtype).__module__ == "torch"
        result = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    except (TypeError, ValueError):
        raise InputTypeError(f"{owner}: {dtype!r} is not a dtype") from None
    if result.kind not in "biufc":
        raise InputError(f"{owner} has dtype {result}, which is not numeric")
    return result


def result_dtype(operands: Sequence[DType], wanted: Any, out: DType | None) -> DType:
    """Promote all operands at once: pair by pair, small integers overflow before a float."""
    distinct = {dtype: i for i, dtype in reversed(list(enumerate(operands)))}
    for dtype, i in distinct.items():
        numeric_dtype(dtype, f"operand {i}")
    extra = [] if out is None else [numeric_dtype(out, "out")]
    result = np.result_type(*distinct, *extra)
    if wanted is not None:
        result = numeric_dtype(wanted, "the result").newbyteorder("=")
        for dtype, i in distinct.items():
            if not np.can_cast(dtype, result, "same_kind"):
                raise InputError(f"operand {i} is {dtype}, which dtype={result} cannot hold")
    if out is not None and not np.can_cast(result, out, "same_kind"):
        raise InputError(f"the result is {result}, which out's dtype {out} cannot hold")
    return result


def working_dtype(**dtypes: DType) -> DType:
    """One of LAPACK's four for the named operands. Integers count as double, half as single."""
    promoted = []
    for name, dtype in dtypes.items():
        dtype = numeric_dtype(dtype, name).newbyteorder("=")
        promoted.append(np.result_type(dtype, np.float32 if dtype.kind in "fc" else np.float64))
        if promoted[-1] not in BLAS_DTYPES:
            raise InputError(
                f"{name} is {dtype}, but linear algebra is at most in double precision"
            )
    return np.result_type(*promoted)


def compute_dtype(result: DType) -> DType:
    """Half precision is summed in single precision and rounded once, at the end."""
    return np.dtype("float32") if result == np.float16 else result


def gpu_supports(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype == np.float16 or dtype in BLAS_DTYPES
