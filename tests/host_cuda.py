"""Stands in for CuPy, so that CUDA kernels' arithmetic and indices are checked without a GPU.

It says nothing of streams, races or speed, and does not replace the tests that are marked `gpu`.
"""

import ctypes
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

LIMITS = {
    "MultiProcessorCount": 1,
    "MaxRegistersPerMultiprocessor": 2**16,
    "MaxThreadsPerMultiProcessor": 512,
}
IDLE = SimpleNamespace(record=lambda: None, synchronize=lambda: None)
# With unique symbols, kernels in different threads would have the same shared memory.
FLAGS = "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"
LAUNCHER = """
extern "C" bool launch(unsigned blocks, unsigned threads, void** arguments, const int* sizes) {
    return run(%s, blocks, threads, arguments, sizes);
}
"""


class DeviceArray(np.ndarray):
    """Like CuPy's, it refuses to compute with an array of the host."""

    def get(self):
        return np.array(self)

    def take(self, indices, axis):
        return super().take(_own(indices), axis)

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if "out" in keywords:
            keywords["out"] = tuple(map(_own, keywords["out"]))
        return _moved(getattr(ufunc, method)(*map(_own, inputs), **keywords))


def _own(value):
    if type(value) is np.ndarray:
        raise TypeError("an array of the host was used on the device")
    return value.view(np.ndarray) if isinstance(value, DeviceArray) else value


def _moved(value):
    return value.view(DeviceArray) if isinstance(value, np.ndarray) else value


class RawKernel:
    num_regs = 32

    def __init__(self, source, name, options):
        header, self._lock = Path(__file__).with_suffix(".h"), threading.Lock()
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", *options, *FLAGS, "-include", header]
            text = (source + LAUNCHER % name).encode()
            subprocess.run([*command, "-xc++", "-", "-o", f"{folder}/k.so"], input=text, check=True)
            self._launch = ctypes.CDLL(f"{folder}/k.so").launch
        self._launch.restype = ctypes.c_bool

    def __call__(self, grid, block, arguments):
        assert grid[0] > 0
        values = [np.array(_by_value(each)) for each in arguments]
        addresses = np.array([each.ctypes.data for each in values], np.uintp)
        sizes = np.array([*(each.nbytes for each in values), 0], np.intc)
        with self._lock:
            assert self._launch(*grid, *block, addresses.ctypes, sizes.ctypes), "wrong arguments"


def _by_value(argument):
    if isinstance(argument, np.generic):
        return argument
    assert type(argument) is DeviceArray and argument.flags.c_contiguous
    return np.uintp(argument.ctypes.data)


def _on_device(function):
    return lambda *arguments: _moved(function(*arguments))


cupy = SimpleNamespace(
    **{x: _on_device(getattr(np, x)) for x in ("array", "asarray", "concatenate", "eye", "zeros")},
    empty=lambda shape, dtype: _moved(np.full(shape, np.nan, dtype)),
    sqrt=np.sqrt,
    isfinite=np.isfinite,
    linalg=np.linalg,
    RawKernel=RawKernel,
    cuda=SimpleNamespace(
        Device=lambda: SimpleNamespace(attributes=LIMITS),
        Event=lambda **_: IDLE,
        alloc_pinned_memory=bytearray,
        get_current_stream=lambda: IDLE,
    ),
)
