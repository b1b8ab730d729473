"""Compiles the loops of native.ll. Calls to them release the GIL.

They go straight to LLVM: Numba cannot ask for stores that bypass the cache, and importing it alone
takes more than twice as long as loading LLVM and compiling all of this.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources

_WORDS = {1: "i8", 2: "i16", 4: "i32", 8: "i64", 16: "<2 x i64>"}
_TEMPLATE_START = "define void @permuteWIDTH"
_lock = threading.Lock()


@dataclass(frozen=True)
class Loops:
    stream: Callable[[int, int, int, int, int, int], None]
    """Takes the destination and its pitch, the source and its pitch, a row's bytes and the rows."""
    permute: Mapping[int, Callable[[int], None]]
    """By element size. Each takes the address of a job, which threads may share."""
    engine: object
    """Owns the machine code."""


def loops() -> Loops | None:
    """None where the system forbids generated code; NumPy's copies then serve."""
    with _lock:
        return _compile()


@functools.cache
def _compile() -> Loops | None:
    text = resources.files(__package__).joinpath("native.ll").read_text(encoding="utf-8")
    common, start, rest = text.partition(_TEMPLATE_START)
    variants = (
        (start + rest).replace("WIDTH", str(n)).replace("WORD", x) for n, x in _WORDS.items()
    )
    try:
        from llvmlite import binding as llvm

        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten()
    except (OSError, RuntimeError):
        return None
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(common + "".join(variants)), machine)
    engine.finalize_object()

    def function(name: str, arguments: int) -> Callable[..., None]:
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * arguments)
        return signature(engine.get_function_address(name))

    return Loops(function("stream", 6), {n: function(f"share{n}", 1) for n in _WORDS}, engine)
