"""Launches through the driver, which unlike CuPy lets a kernel start before the last ends."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cupy.cuda import runtime

from hybridsched.backends.gpu.cuda import driver_library
from hybridsched.errors import DeviceError

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
_DRIVER_WITH_OVERLAP_IN_GRAPHS = 12030


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_OVERLAP = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


@functools.cache
def _launch_kernel() -> Any:
    return driver_library().cuLaunchKernelEx


def largest_cluster(function: int, blocks: int, threads: int, shared_bytes: int) -> int:
    """How many of these blocks a kernel may have in one cluster; 0 if the card has none."""
    kernel, size = ctypes.c_void_p(function), ctypes.c_int()
    configuration = _Configuration((blocks, 1, 1), (threads, 1, 1), shared_bytes, None, None, 0)
    driver_library().cuFuncSetAttribute(kernel, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    ask = driver_library().cuOccupancyMaxPotentialClusterSize
    return (
        0
        if ask(ctypes.byref(size), kernel, ctypes.byref(configuration))
        else min(size.value, blocks)
    )


def driver_overlaps() -> bool:
    return runtime.driverGetVersion() >= _DRIVER_WITH_OVERLAP_IN_GRAPHS


class KernelLaunch:
    """Arguments are integers. One that `overlaps` must itself wait for the kernel before it.

    Otherwise it may have a `cluster` of so many blocks.
    """

    def __init__(
        self,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[int],
        overlaps: bool,
        cluster: int = 0,
    ) -> None:
        attribute = _OVERLAP
        if cluster:  # its three extents have 32 bits each
            attribute = ctypes.pointer(_Attribute(_CLUSTER_DIMENSION, (cluster | 1 << 32, 1)))
        self._function = ctypes.c_void_p(function)
        self._configuration = _Configuration(
            (blocks, 1, 1),
            (threads, 1, 1),
            shared_bytes,
            None,
            attribute,
            overlaps or bool(cluster),
        )
        self._reference = ctypes.byref(self._configuration)
        # Little-endian, so that the same address serves an argument of 32 bits.
        self._values = (ctypes.c_int64 * len(arguments))(*arguments)
        first = ctypes.addressof(self._values)
        self._addresses = (ctypes.c_void_p * len(arguments))(
            *range(first, first + 8 * len(arguments), 8)
        )

    def __call__(self, stream: int, arguments: Sequence[int] | None = None) -> None:
        if arguments is not None:
            self._values[:] = [*arguments]
        self._configuration.stream = stream
        if status := _launch_kernel()(self._reference, self._function, self._addresses, None):
            raise DeviceError(f"a kernel could not be launched: CUDA's error {status}")
