"""Loads a network's tensors into memory or, if they are large, leaves them in their files."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

import hybridsched as hs
from hybridsched.errors import InputError
from hybridsched.formats import NetworkFile, load_network
from hybridsched.model.network import Shape, build_expression
from hybridsched.runtime.hardware import host_memory

_COMFORTABLE_SHARE = 0.25  # of free memory: a cluster takes a copy, and the work needs room


def load(file: Path, lazy: bool | None, is_result_written: bool = False) -> NetworkFile:
    """With `lazy` None, the size of the files and of a result that is written decides."""
    if lazy is False:
        return load_network(file)
    network = load_network(file, lazy=True)
    if network.tensors is None:
        return network
    if any(isinstance(each, hs.BlockTensor) for each in network.tensors):
        if lazy:
            raise InputError(f"--lazy is for dense networks, but {file} has block tensors")
    elif lazy or _bytes(network, is_result_written) > _COMFORTABLE_SHARE * host_memory()[1]:
        return replace(network, tensors=tuple(map(hs.lazy, network.tensors)))
    return load_network(file) if is_lazy(network) else network


def is_lazy(network: NetworkFile) -> bool:
    return any(isinstance(each, hs.Lazy) for each in network.tensors or ())


def result_form(network: NetworkFile) -> tuple[Shape, np.dtype]:
    shape = build_expression(network.subscripts, network.shapes).network.shape
    return shape, np.result_type(*{each.dtype for each in network.tensors or ()})


def may_wrap(network: NetworkFile) -> bool:
    """Whether a result of integers in memory could leave its dtype, by a loose bound."""
    tensors = [x for x in network.tensors or () if isinstance(x, np.ndarray) and x.size]
    if len(tensors) < len(network.shapes) or (dtype := result_form(network)[1]).kind not in "iu":
        return False
    plain = build_expression(network.subscripts, network.shapes).network
    terms = math.prod(plain.sizes) // math.prod(plain.shape)
    largest = math.prod([max(int(each.max()), -int(each.min())) for each in tensors])
    return terms * largest > np.iinfo(dtype).max


def _bytes(network: NetworkFile, with_result: bool) -> int:
    files = {id(x): x.nbytes for x in network.tensors or () if isinstance(x, hs.Lazy)}
    shape, dtype = result_form(network)
    return sum(files.values()) + with_result * math.prod(shape) * dtype.itemsize
