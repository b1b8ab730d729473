"""Writes a function as LLVM text. Addresses are 64-bit integers, and sizes are in bytes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

Value = str | int
"""The name of a result, or a constant."""

LINE = "<8 x i64>"


class Variable(NamedTuple):
    """A slot on the stack, which compiling turns into a register."""

    slot: str
    kind: str


class Function:
    """`void run(i64 job)`, where a job is a list of 64-bit fields."""

    def __init__(self) -> None:
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}
        self._numbers = itertools.count()
        self.repeats = 1
        """The product of the constant counts of the loops that are open."""

    def text(self) -> str:
        body = "\n".join(self._slots + self._lines)
        head = "\n".join([*self._declared, "!0 = !{i32 1}"])
        return f"{head}\ndefine void @run(i64 %job) nounwind {{\n{body}\nret void\n}}\n"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = self._name("%v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def call(self, kind: str, name: str, *arguments: tuple[str, Value]) -> str:
        self._declared[f"declare {kind} @{name}({', '.join(x for x, _ in arguments)})"] = None
        call = f"call {kind} @{name}({', '.join(f'{x} {y}' for x, y in arguments)})"
        if kind != "void":
            return self.value(call)
        self.do(call)
        return ""

    def integer(self, operation: str, a: Value, b: Value) -> str:
        return self.value(f"{operation} i64 {a}, {b}")

    def add(self, a: Value, b: Value, times: Value = 1) -> Value:
        if b == 0 or times == 0:
            return a
        return self.integer("add", a, b if times == 1 else self.integer("mul", b, times))

    def least(self, a: Value, b: Value) -> str:
        return self.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b))

    def less(self, a: Value, b: Value) -> str:
        return self.integer("icmp slt", a, b)

    def pointer(self, address: Value, offset: int = 0) -> str:
        base = self.value(f"inttoptr i64 {address} to ptr")
        return self.value(f"getelementptr i8, ptr {base}, i64 {offset}") if offset else base

    def load(self, kind: str, address: Value, offset: int = 0) -> str:
        return self.value(f"load {kind}, ptr {self.pointer(address, offset)}, align 1")

    def store(self, kind: str, value: Value, address: Value, offset: int = 0) -> None:
        self.do(f"store {kind} {value}, ptr {self.pointer(address, offset)}, align 1")

    def copy(self, target: Value, source: Value, nbytes: Value) -> None:
        ends = ("ptr", self.pointer(target)), ("ptr", self.pointer(source))
        self.call("void", "llvm.memcpy.p0.p0.i64", *ends, ("i64", nbytes), ("i1", "false"))

    def prefetch(self, address: Value, offset: int = 0) -> None:
        """Into the second-level cache. Any address will do, since it never faults."""
        hints = ("i32", 0), ("i32", 2), ("i32", 1)
        self.call("void", "llvm.prefetch.p0", ("ptr", self.pointer(address, offset)), *hints)

    def field(self, number: int) -> str:
        return self.load("i64", "%job", 8 * number)

    def room(self, nbytes: int, zeroed: bool = False) -> str:
        """On the stack, at the start of a cache line."""
        slot = self._name("%s")
        self._slots.append(f"{slot} = alloca [{nbytes} x i8], align 64")
        if zeroed:
            zeros = ("ptr", slot), ("i8", 0), ("i64", nbytes), ("i1", "false")
            self.call("void", "llvm.memset.p0.i64", *zeros)
        return self.value(f"ptrtoint ptr {slot} to i64")

    def variable(self, initial: Value, kind: str = "i64") -> Variable:
        variable = Variable(self._name("%s"), kind)
        self._slots.append(f"{variable.slot} = alloca {kind}")
        self.set(variable, initial)
        return variable

    def get(self, variable: Variable) -> str:
        return self.value(f"load {variable.kind}, ptr {variable.slot}")

    def set(self, variable: Variable, value: Value) -> None:
        self.do(f"store {variable.kind} {value}, ptr {variable.slot}")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        body, end = self._name("b"), self._name("b")
        self.do(f"br i1 {condition}, label %{body}, label %{end}\n{body}:")
        yield
        self.do(f"br label %{end}\n{end}:")

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[Value]:
        """Over a constant number of indices, which is at least 1."""
        self.repeats *= count
        with self.steps(0, count) if count > 1 else contextlib.nullcontext(0) as index:
            yield index
        self.repeats //= count

    @contextlib.contextmanager
    def steps(self, start: Value, stop: Value, step: Value = 1) -> Iterator[str]:
        """As `range`, for a positive step."""
        index, body = self.variable(start), self._name("b")
        with self.when(self.less(start, stop)):
            self.do(f"br label %{body}\n{body}:")
            current = self.get(index)
            yield current
            self.set(index, following := self.integer("add nsw", current, step))
            end = self._name("b")
            self.do(f"br i1 {self.less(following, stop)}, label %{body}, label %{end}\n{end}:")

    @contextlib.contextmanager
    def shares(self) -> Iterator[tuple[str, str]]:
        """Ranges of indices, until the threads have taken all.

        The job's first fields are their count, a range's length and the first one not yet taken.
        """
        count, length, take = self.field(0), self.field(1), self._name("b")
        self.do(f"br label %{take}\n{take}:")
        first = self.value(f"atomicrmw add ptr {self.pointer('%job', 16)}, i64 {length} monotonic")
        with self.when(self.less(first, count)):
            yield first, self.least(self.add(first, length), count)
            self.do(f"br label %{take}\n{self._name('b')}:")

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"


class Lanes:
    """Arithmetic on vectors of so many elements. Complex ones keep their two parts side by side."""

    def __init__(self, code: Function, itemsize: int, parts: int, elements: int) -> None:
        self._code, self._parts, self.length = code, parts, elements * parts
        self._part_bytes = itemsize // parts
        self._real = "double" if self._part_bytes == 8 else "float"
        self.kind = f"<{self.length} x {self._real}>"
        self._suffix = f"v{self.length}f{8 * self._part_bytes}"

    def mask(self, elements: Value) -> str | None:
        """Of the first so many; None for all."""
        if isinstance(elements, int):
            reals = elements * self._parts
            return None if reals >= self.length else self._constant("i1", lambda i: int(i < reals))
        code, kind = self._code, f"<{self.length} x i32>"
        limit = self._splat("i32", code.value(f"trunc i64 {elements} to i32"))
        places = self._constant("i32", lambda i: i // self._parts)
        return code.value(f"icmp slt {kind} {places}, {limit}")

    def load(self, address: Value, offset: int = 0, mask: str | None = None) -> str:
        if mask is None:
            return self._code.load(self.kind, address, offset)
        masked = self._masked(address, offset, mask)
        name = f"llvm.masked.load.{self._suffix}.p0"
        return self._code.call(self.kind, name, *masked, (self.kind, "zeroinitializer"))

    def store(self, value: str, address: Value, offset: int = 0, mask: str | None = None) -> None:
        if mask is None:
            self._code.store(self.kind, value, address, offset)
        else:
            name, masked = (
                f"llvm.masked.store.{self._suffix}.p0",
                self._masked(address, offset, mask),
            )
            self._code.call("void", name, (self.kind, value), *masked)

    def broadcast(self, address: Value, offset: int = 0) -> list[str]:
        """Each part of one element, in all lanes."""
        places = range(offset, offset + self._parts * self._part_bytes, self._part_bytes)
        return [self._splat(self._real, self._code.load(self._real, address, x)) for x in places]

    def split(self, value: str) -> list[str]:
        """Each part of every element, in all of that element's lanes."""
        if self._parts == 1:
            return [value]
        return [self.shuffle(value, lambda i: i & ~1), self.shuffle(value, lambda i: i | 1)]

    def join(self, sums: list[str]) -> str:
        """From whole elements times the real parts of others, and times their imaginary parts."""
        if self._parts == 1:
            return sums[0]
        signs = self.constant(lambda i: 1 if i % 2 else -1)
        return self.multiply_add(self.shuffle(sums[1], lambda i: i ^ 1), signs, sums[0])

    def zeros(self) -> list[Variable]:
        """The sums that `join` takes."""
        return [self._code.variable("zeroinitializer", self.kind) for _ in range(self._parts)]

    def accumulate(self, sums: list[Variable], whole: str, parts: list[str]) -> None:
        for total, part in zip(sums, parts):
            self._code.set(total, self.multiply_add(whole, part, self._code.get(total)))

    def multiply_add(self, *values: str) -> str:
        name = f"llvm.fmuladd.{self._suffix}"
        return self._code.call(self.kind, name, *[(self.kind, x) for x in values])

    def add(self, a: str, b: str) -> str:
        return self._code.value(f"fadd {self.kind} {a}, {b}")

    def multiply(self, a: str, b: str) -> str:
        return self._code.value(f"fmul {self.kind} {a}, {b}")

    def constant(self, lane: Callable[[int], float]) -> str:
        """Each lane's value must be exact in single precision."""
        return self._constant(self._real, lambda i: float(lane(i)))

    def repeat(self, double: str) -> str:
        """A number in double precision, in all lanes."""
        if self._real != "double":
            double = self._code.value(f"fptrunc double {double} to float")
        return self._splat(self._real, double)

    def convert(self, value: str, source: "Lanes") -> str:
        """From as many lanes of any precision."""
        if source.kind == self.kind:
            return value
        change = "fpext" if self._real == "double" else "fptrunc"
        return self._code.value(f"{change} {source.kind} {value} to {self.kind}")

    def total(self, value: str) -> str:
        """Of the lanes, in their order."""
        name = f"llvm.vector.reduce.fadd.{self._suffix}"
        return self._code.call(self._real, name, (self._real, "0.0"), (self.kind, value))

    def shuffle(self, value: str, source: Callable[[int], int], second: str = "poison") -> str:
        """The lanes of a `second` vector are numbered after the first's."""
        order = f"<{self.length} x i32> {self._constant('i32', source)}"
        return self._code.value(f"shufflevector {self.kind} {value}, {self.kind} {second}, {order}")

    def _masked(self, address: Value, offset: int, mask: str) -> list[tuple[str, Value]]:
        pointer = self._code.pointer(address, offset)
        return [("ptr", pointer), ("i32", 1), (f"<{self.length} x i1>", mask)]

    def _constant(self, kind: str, lane: Callable[[int], object]) -> str:
        return f"<{', '.join(f'{kind} {lane(i)}' for i in range(self.length))}>"

    def _splat(self, kind: str, scalar: str) -> str:
        vector = f"<{self.length} x {kind}>"
        first = self._code.value(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
        order = f"<{self.length} x i32> zeroinitializer"
        return self._code.value(f"shufflevector {vector} {first}, {vector} poison, {order}")
