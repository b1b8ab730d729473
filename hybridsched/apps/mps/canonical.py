"""The legs that a chain of tensors must have, and its canonical form."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.devices import Devices, Need, bond_work
from hybridsched.apps.mps.sites import Array
from hybridsched.errors import InputError

_COPIES, _WORKSPACE_COPIES = 8, 2  # of a site's tensor


def canonical_form(
    tensors: Sequence[hs.BlockTensor],
    device: str = "auto",
    memory_limit: int | str | None = None,
    keeper: hs.Loop | None = None,
) -> tuple[list[hs.BlockTensor], list[Array]]:
    """Right-canonical tensors and Schmidt values of the same state, normalised, with its phase."""
    chain = check_chain(tensors)
    devices = Devices(
        hs.Loop("canonical form", device, 8 * len(chain)), device, memory_limit, keeper
    )
    works = [bond_work(tensor.legs[0], tensor.shape[1]) for tensor in chain]
    isometries: list[hs.BlockTensor] = []
    result: list[hs.BlockTensor] = []
    centre, schmidt = _normalised(hs.put(chain[0]), 0), [np.ones(1)]

    def rightwards(i: int) -> tuple[hs.BlockTensor, hs.BlockTensor]:
        isometry, _, rest, _ = devices.compress(centre, 2, isometry="left")
        joined = devices.contract("ab,bsc->asc", rest, _normalised(hs.put(chain[i]), i))
        return isometry, _normalised(joined, i)

    def leftwards() -> tuple[hs.BlockTensor, Array, hs.BlockTensor]:
        rest, values, isometry, _ = devices.compress(centre, 1, normalise=True)
        return devices.contract("asb,bc->asc", isometries[-1], rest), values, isometry

    def need(taken: int, other: hs.BlockTensor) -> Need:
        def idle() -> Iterator[hs.BlockTensor]:
            order = *chain[:taken], *result, *isometries, *chain[:taken:-1]
            yield from (each for each in order if each is not other)

        nbytes = max(centre.nbytes, other.nbytes)
        return Need((centre, other), idle, _COPIES * nbytes, _WORKSPACE_COPIES * nbytes)

    with devices.step(sum(works) / len(works)):
        for i in range(1, len(chain)):
            isometry, centre = devices.with_room(need(i, chain[i]), partial(rightwards, i))
            isometries.append(isometry)
        while isometries:
            centre, values, isometry = devices.with_room(
                need(len(chain), isometries[-1]), leftwards
            )
            isometries.pop()
            result.append(isometry)
            schmidt.append(values)
    return [centre, *result[::-1]], [np.ones(1), *schmidt[::-1]]


def check_chain(tensors: Any) -> tuple[hs.BlockTensor, ...]:
    listed = isinstance(tensors, Sequence) and len(tensors) > 0
    if not (listed and all(isinstance(x, hs.BlockTensor) and x.ndim == 3 for x in tensors)):
        raise InputError(f"give a list of block tensors of three legs, not {reprlib.repr(tensors)}")
    for i, tensor in enumerate(tensors):
        if tensor.total and ([x.direction for x in tensor.legs] != [1, 1, -1] or any(tensor.total)):
            raise InputError(f"tensor {i} needs the directions +1, +1, -1 and total charge 0")
        if i and tensor.legs[0] != (before := tensors[i - 1].legs[2]).dual():
            raise InputError(f"bond {i} is {before} on its left but {tensor.legs[0]} on its right")
        if not tensor.shape[2]:
            raise InputError(f"bond {i + 1} is empty")
    first, last = tensors[0].legs[0], tensors[-1].legs[2]
    if first.extent != 1 or last.extent != 1 or first.element_charges().any():
        raise InputError(
            f"the end bonds need extent 1, and the first charge 0, but they are {first} and {last}"
        )
    return tuple(tensors)


def _normalised(tensor: hs.BlockTensor, i: int) -> hs.BlockTensor:
    if not math.isfinite(norm := tensor.norm()):
        raise InputError(f"tensor {i} holds NaN or infinity")
    if not norm:
        raise InputError(f"the state is zero: nothing is left of it at site {i}")
    return tensor / norm
