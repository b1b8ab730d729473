"""Compiles the loops of native.ll, and generated ones. Calls to them release the GIL.

They go straight to LLVM: Numba cannot ask for stores that bypass the cache, and importing it alone
takes more than twice as long as loading LLVM and compiling native.ll.
"""

import ctypes
import functools
import platform
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from hybridsched.model.entries import AVX2, AVX512, NEON, SSE, Vectors

_WORDS = {1: "i8", 2: "i16", 4: "i32", 8: "i64", 16: "<2 x i64>"}
_TEMPLATE_START = "define void @permuteWIDTH"
_lock = threading.Lock()


@dataclass(frozen=True)
class Loops:
    stream: Callable[[int, int, int, int, int, int], None]
    """Takes the destination and its pitch, the source and its pitch, a row's bytes and the rows."""
    permute: Mapping[int, Callable[[int], None]]
    """By element size. Each takes the address of a job, which threads may share."""
    products: Callable[[int], None]
    """Likewise, for a batch of BLAS's products."""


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
    if _host() is None:
        return None
    engine = _engine(common + "".join(variants), has_variables=False)
    permute = {n: _function(engine, f"share{n}", 1) for n in _WORDS}
    return Loops(_function(engine, "stream", 6), permute, _function(engine, "products", 1))


def host_vectors() -> Vectors | None:
    """None where the system forbids generated code."""
    with _lock:
        host = _host()
    if host is None:
        return None
    features = host[1].split(",")
    if "+avx512vl" in features:
        return AVX512
    if "+avx" in features:
        return AVX2
    return NEON if platform.machine().lower() in ("arm64", "aarch64") else SSE


def is_loaded() -> bool:
    """Whether LLVM is, which takes longer than compiling a kernel."""
    return "llvmlite.binding" in sys.modules


def compile_job(text: str) -> Callable[[int], None]:
    """The text's function `run`, which takes the address of a job."""
    with _lock:
        return _function(_engine(text, has_variables=True), "run", 1)


@functools.cache
def _host() -> tuple[str, str] | None:
    """The processor's name and its features."""
    try:
        from llvmlite import binding as llvm

        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except (OSError, RuntimeError):
        return None


def _engine(text: str, has_variables: bool) -> Any:
    from llvmlite import binding as llvm

    machine = llvm.Target.from_default_triple().create_target_machine(*_host() or (), jit=True)
    module = llvm.parse_assembly(text)
    if has_variables:  # the only pass that is needed; the usual ones would treble the time
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _function(engine: Any, name: str, arguments: int) -> Callable[..., None]:
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * arguments)
    function = signature(engine.get_function_address(name))
    function.owner = engine  # type: ignore[attr-defined]
    return function
