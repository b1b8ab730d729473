"""The contractions that need more than a call: lazy, foreign, scaled, or written to `out`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.runtime.foreign import quimb_networks
from hybridsched.runtime.foreign.calls import contract_any
from hybridsched.runtime.foreign.dlpack import library_of
from hybridsched.runtime.foreign.optimizers import as_path
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.lazy.products import contracted
from hybridsched.runtime.request import Options, parse_options

own_types: set[type] = {np.ndarray}
"""Of the operands seen so far, those that a call takes as they are."""


def learn(kinds: Iterable[type]) -> None:
    own_types.update(x for x in kinds if not (x is Lazy or library_of(x) or hasattr(x, "tensors")))


def contract_other(
    subscripts: str | Subscripts,
    operands: Sequence[Any],
    options: Options,
    out: Any,
    strip_exponent: bool,
    log10: float = 0.0,
) -> Any:
    learn(kinds := set(map(type, operands)))
    if strip_exponent:
        from hybridsched.runtime.exponents import contract_scaled

        if out is not None or Lazy in kinds:
            raise InputError("strip_exponent takes neither out nor lazy arrays")
        return contract_scaled(subscripts, operands, options, log10)
    if Lazy in kinds or isinstance(out, str | os.PathLike):
        result = contracted(subscripts, operands, options, out)
        return result if out is None else result.compute(out)
    return contract_any(subscripts, operands, options, out)


def contract_network(
    arguments: Sequence[Any], out: Any, strip_exponent: bool, optimize: Any, **keywords: Any
) -> Any:
    """Of a quimb network, as quimb would answer."""
    spell = quimb_networks.interleaved if strip_exponent else quimb_networks.spelled_out
    subscripts, operands = split_arguments(spell(arguments))
    options = parse_options(optimize=as_path(optimize, subscripts, operands), **keywords)
    log10 = float(arguments[0].exponent) if strip_exponent else 0.0
    result = contract_other(subscripts, operands, options, out, strip_exponent, log10)
    if strip_exponent:
        return result._replace(mantissa=quimb_networks.labelled(result.mantissa, arguments))
    return quimb_networks.labelled(result, arguments)
