"""A quimb `TensorNetwork` as the arguments of a contraction, and the result as quimb gives it."""

import sys
from collections.abc import Sequence
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.network import BROADCAST, Term


def is_network(arguments: Sequence[Any]) -> bool:
    """Whether they are a network, with or without the labels of the output."""
    return 0 < len(arguments) <= 2 and hasattr(arguments[0], "tensor_map")


def output_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    network, *given = arguments
    if given and not isinstance(given[0], list | tuple):
        raise InputError(f"a network takes a list of its output's indices, not {given[0]!r:.80}")
    return tuple(given[0] if given else network.outer_inds())


def interleaved(arguments: Sequence[Any]) -> list[Any]:
    """Without the network's exponent."""
    if not (tensors := arguments[0].tensors):
        raise InputError("the network has no tensors")
    return [*(x for each in tensors for x in (each.data, each.inds)), output_of(arguments)]


def scaled_arrays(network: Any) -> list[Any]:
    """With its exponent shared out among them."""
    if not network.exponent:
        return list(network.arrays)
    if (exponent := float(network.exponent)) > sys.float_info.max_10_exp:
        raise InputError(f"the network's exponent is {exponent:g}, so it needs strip_exponent=True")
    share = 10.0 ** (exponent / network.num_tensors)
    return [each * share for each in network.arrays]


def check_joined_as(network: Any, axes: Sequence[Term]) -> None:
    """quimb transposes and reorders tensors freely, which shapes may hide. Names may differ."""
    label_of, name_of = dict[Any, int](), dict[int, Any]()
    for number, (tensor, labels) in enumerate(zip(network.tensors, axes)):
        for name, label in zip(tensor.inds, labels):
            if label != BROADCAST and (
                label_of.setdefault(name, label) != label or name_of.setdefault(label, name) != name
            ):
                raise InputError(
                    f"index {name!r} of tensor {number} is not joined as in the planned network, "
                    "whose tensors or indices had another order; plan this one"
                )


def spelled_out(arguments: Sequence[Any]) -> Sequence[Any]:
    """Any other arguments come back as they are."""
    if not is_network(arguments):
        return arguments
    spelled = interleaved(arguments)
    spelled[:-1:2] = scaled_arrays(arguments[0])
    return spelled


def labelled(result: Any, arguments: Sequence[Any]) -> Any:
    """A quimb `Tensor`, unless no index is left."""
    if not (output := output_of(arguments)):
        return result
    return sys.modules["quimb.tensor"].Tensor(result, output, arguments[0].tags)
