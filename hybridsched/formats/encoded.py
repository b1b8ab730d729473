"""A tensor in a text file as its dtype, its shape and its bytes in base64."""

import binascii
import math
import reprlib
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.literals import parse_count
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import MAX_AXES


def encoded(array: np.ndarray) -> dict[str, Any]:
    text = binascii.b2a_base64(array.tobytes(), newline=False).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": text}


def decoded(item: dict[str, Any], allowance: Allowance) -> np.ndarray:
    written, text = item.get("shape"), item.get("base64")
    if not (isinstance(written, list) and isinstance(text, str) and "dtype" in item):
        raise InputError(
            "a mapping needs 'dtype', a list 'shape' and text 'base64', "
            f"unlike {reprlib.repr(item)}"
        )
    if len(written) > MAX_AXES:
        raise InputError(f"has {len(written):,} axes; NumPy allows {MAX_AXES}")
    dtype, shape = parse_dtype(item["dtype"]), tuple([parse_count(n, "an extent") for n in written])
    allowance.spend(nbytes := math.prod(shape) * dtype.itemsize, "its values")
    try:
        data = binascii.a2b_base64("".join(text.split()), strict_mode=True)
    except ValueError as error:
        raise InputError(f"invalid base64: {error}") from None
    if len(data) != nbytes:
        raise InputError(
            f"{dtype} of shape {shape} needs {nbytes:,} bytes but 'base64' holds {len(data):,}"
        )
    return np.ndarray(shape, dtype, data).astype(dtype if dtype.isnative else dtype.newbyteorder())


def parse_dtype(written: Any) -> DType:
    if not isinstance(written, str) or len(written) > 32:
        raise InputError(f"'dtype' must be a name like 'float64', not {reprlib.repr(written)}")
    return numeric_dtype(written.strip(), "the array")
