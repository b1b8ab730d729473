"""The operation that contracts a tree, and its routine for each device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hybridsched.cost.operation import Demand, Operand, compile_once
from hybridsched.cost.profile import Device, Profile
from hybridsched.errors import DeviceError
from hybridsched.model.dtypes import DType, gpu_supports
from hybridsched.model.network import Shape, dense_strides
from hybridsched.model.routine import Routine, resized
from hybridsched.planning.compiler import Compiler
from hybridsched.planning.layouts import outermost_first
from hybridsched.planning.lowering import Lowering
from hybridsched.planning.tree import Tree


@dataclass(frozen=True)
class Contraction:
    tree: Tree
    sizes: Shape
    dtype: DType
    adds: bool = False
    """Whether a run adds to the output, which must then lie on the device and have `dtype`."""
    conjugated: frozenset[int] = frozenset()
    """The operands whose complex conjugates are meant."""
    _compiled: dict[object, tuple[Routine, Demand]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __reduce__(self) -> tuple[object, ...]:
        return Contraction, (self.tree, self.sizes, self.dtype, self.adds, self.conjugated)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.tree, self.sizes, self.dtype, self.adds, self.conjugated))

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.tree.output)

    @property
    def multiply_adds(self) -> int:
        return self.tree.multiply_adds(self.sizes)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        return self._compile(device, arrays)[1]

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> Routine:
        return self._compile(device, arrays)[0]

    def piece_sizes(self, device: Device, arrays: tuple[Operand, ...]) -> Shape:
        """Each label's extent in a piece of full size."""
        cuts = self.routine(device, arrays).cuts
        return resized(self.sizes, cuts, [cut.chunk for cut in cuts])

    def free_output_order(self, profile: Profile, arrays: Sequence[Operand]) -> tuple[int, ...]:
        """The output's axes, outermost first, as the last step would lay them out if it might."""
        shapes = ([self.sizes[label] for label in term] for term in self.tree.array_terms)
        strides = [each.strides or dense_strides(shape) for each, shape in zip(arrays, shapes)]
        lowering = Lowering(self.tree, self.sizes, self.dtype, strides, profile, accumulates=False)
        order = outermost_first(self.tree.output, lowering.free_layout())
        return tuple(map(self.tree.output.index, order))

    def _compile(self, device: Device, arrays: tuple[Operand, ...]) -> tuple[Routine, Demand]:
        if device.kind == "gpu" and not gpu_supports(self.dtype):
            raise DeviceError(f"a GPU has no {self.dtype} arithmetic")
        return compile_once(
            self._compiled, device, arrays, lambda: self._compiler(device, arrays).run()
        )

    def _compiler(self, device: Device, arrays: tuple[Operand, ...]) -> Compiler:
        return Compiler(self, device, arrays)
