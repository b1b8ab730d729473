"""A rendered kernel, and the text that every family has in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources

from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem

# An output this large would only push the operands out of the cache.
_STREAMED_BYTES = 32 * 2**20
# Below this many multiply-adds for a byte, it pays to fetch whole cache lines ahead.
_PREFETCHED_INTENSITY = 8


@dataclass(frozen=True)
class Source:
    """The kernel `run` takes the operands' addresses, the output's, and whether to add to it."""

    text: str
    blocks: int
    threads: int
    shared_bytes: int
    finish_blocks: int = 0
    """If any, `run` writes parts to scratch memory, and the kernel `finish` adds them up."""


@cache
def text_of(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def preamble(problem: Problem, tensor_cores: int, macros: Mapping[str, object]) -> list[str]:
    spans = (
        sum(axis.extent * abs(axis.strides[array]) for axis in problem.axes)
        for array in range(problem.operands + 1)
    )
    output_bytes = problem.volume(problem.axes_of(-1)) * problem.dtype.itemsize
    waits_for_memory = problem.multiply_adds < _PREFETCHED_INTENSITY * problem.nbytes
    every = {
        "REAL": "double" if problem.dtype.char in "dD" else "float",
        "COMPLEX": int(problem.dtype.kind == "c"),
        "INDEX": "int" if max(spans) < 2**31 else "long long",
        "ARRAYS": problem.operands + 1,
        "AXES": len(problem.axes),
        "TENSOR_CORES": tensor_cores,
        "STREAMS": int(output_bytes >= max(_STREAMED_BYTES, 0.7 * problem.nbytes)),
        "PREFETCH": '".L2::128B"' if waits_for_memory else '""',
        **macros,
    }
    return [*(f"#define {name} {value}" for name, value in every.items()), text_of("common.cu")]


def entry(problem: Problem, threads: int, resident: int, body: Iterable[str]) -> list[str]:
    names = [f"p{i}" for i in range(problem.operands)]
    parameters = "".join(f"const Value* __restrict__ {name}, " for name in names)
    return [
        f'extern "C" __global__ void __launch_bounds__({threads}, {resident})',
        *braced(
            f"run({parameters}Value* __restrict__ output, int adds)",
            [f"const Arrays arrays = {{{{{', '.join(names)}}}, output, adds != 0}};", *body],
        ),
    ]


def braced(head: str, body: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), end]


def digits(number: str, radices: Sequence[int], name: str = "i") -> list[str]:
    """Declares i0, i1 and so on, the fastest first. The last takes all that is left."""
    lines, below = [], 1
    for i, radix in enumerate(radices):
        value = f"{number} / {below}u" + (f" % {radix}u" if i < len(radices) - 1 else "")
        lines.append(f"const int {name}{i} = {value};")
        below *= radix
    return lines


def offset(strides: Iterable[int], name: str = "i", kind: str = "Index") -> str:
    terms = [f"({kind}){name}{i} * {stride}" for i, stride in enumerate(strides) if stride]
    return " + ".join(terms) or "0"


def locator(name: str, problem: Problem, box: Shape, axes: Sequence[int]) -> list[str]:
    """A function that moves a `Place` to the box of a number, the first of `axes` fastest."""
    moving = [x for x in axes if box[x] < problem.axes[x].extent]
    body = digits("number", [-(-problem.axes[x].extent // box[x]) for x in moving])
    for i, x in enumerate(moving):
        extent, start = problem.axes[x].extent, f"(Index)i{i} * {box[x]}"
        if extent % box[x]:
            body.append(f"place.skip[{x}] = i{i} == {extent // box[x]} ? {-extent % box[x]} : 0;")
            start += f" - place.skip[{x}]"
        body.append(f"const Index start{i} = {start};")
    for array in range(problem.operands + 1):
        strides = [problem.axes[x].strides[array] for x in moving]
        body.append(f"place.at[{array}] += {offset(strides, 'start')};")
    head = f"__device__ static inline Place {name}(unsigned number, Place place = {{}})"
    return braced(head, [*body, "return place;"])
