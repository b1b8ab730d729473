"""The shortest way from a call to its kernel, since Python is a fifth of a step of 0.1 ms."""

import operator
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice, setDevice

from hybridsched.backends import tracing
from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.forks import Fork
from hybridsched.backends.gpu.generated import GeneratedKernel
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape


class Express:
    """For a routine that is one generated kernel, on operands that are on its GPU.

    The result belongs to the caller's stream if `is_for_caller`, and else to ours.
    """

    def __init__(
        self, card: Card, fork: Fork, shape: Shape, dtype: DType, is_for_caller: bool
    ) -> None:
        assert isinstance(fork.turn.way, GeneratedKernel)
        self._card, self._kernel, self._alignments = card, fork.turn.way, fork.alignments
        self._shape, self._dtype, self._is_for_caller = shape, dtype, is_for_caller

    def __call__(self, operands: Sequence[Any]) -> Any:
        """None if anything is out of the ordinary, which the usual way then deals with."""
        card, kernel = self._card, self._kernel
        if getDevice() != card.index or tracing.active.spans is not None:
            return None
        setDevice(card.index)  # a new thread has no context yet
        stream = card.compute.stream
        try:
            if self._is_for_caller:
                result = cupy.ndarray(self._shape, self._dtype)
                if kernel.uses_scratch:
                    get_current_stream().synchronize()
                else:  # behind the caller's own work, which spares a wait
                    stream = get_current_stream()
            else:
                with stream:
                    result = cupy.ndarray(self._shape, self._dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            return None
        addresses = [each.data.ptr for each in (*operands, result)]
        if any(map(operator.mod, addresses, self._alignments)):
            return None
        try:
            with card.launching:
                kernel(stream.ptr, addresses, False)
        finally:
            stream.synchronize()
        return result
