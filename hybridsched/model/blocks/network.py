"""A network of block tensors, checked leg by leg."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import Ints, reduced, show_symmetry
from hybridsched.model.blocks.legs import (
    Leg,
    difference,
    directed,
    merged,
    same_sectors,
    without_charges,
)
from hybridsched.model.blocks.packing import regrouped
from hybridsched.model.blocks.structure import Structure, allowed_sectors
from hybridsched.model.network import Expression, Network, Shape, build_expression
from hybridsched.model.subscripts import Subscripts

_Use = tuple[int, Leg]


@dataclass(frozen=True, eq=False)
class BlockNetwork:
    expression: Expression
    structures: tuple[Structure, ...]
    """In which the operands take part. A shape gets every block, on its partners' sectors."""
    legs: tuple[Leg, ...]
    """For each label, a leg with its sectors."""
    result_legs: tuple[Leg, ...]
    total: tuple[int, ...]
    only: Ints | None = None
    """The sectors of the result's blocks that are wanted, if not all are."""

    @property
    def pattern(self) -> Hashable:
        """All that the matching of blocks depends on."""
        patterns = [each.pattern for each in self.structures]
        only = None if self.only is None else (len(self.only), self.only.tobytes())
        return self.expression.axes, self.expression.network.output, only, *patterns


def build_block_network(
    subscripts: str | Subscripts, operands: Sequence[Structure | Shape]
) -> BlockNetwork:
    """A shape stands for a dense operand."""
    shapes = tuple([x.shape if isinstance(x, Structure) else x for x in operands])
    labelled, uses, shared = _indices(subscripts, operands, shapes)
    names, output = labelled.names, labelled.network.output
    structures = tuple(
        _aligned(operand, [shared[label] for label in axes])
        if isinstance(operand, Structure)
        else with_every_block(_plain_legs(number, operand, labelled, shared))
        for number, (operand, axes) in enumerate(zip(operands, labelled.axes))
    )
    legs = tuple([shared[label] for label in range(len(names))])
    network = Network(labelled.network.inputs, output, tuple([leg.extent for leg in legs]))
    expression = Expression(network, names, shapes, labelled.axes)
    return BlockNetwork(expression, structures, legs, *_result(structures, uses, legs, output))


def legs_for_dense(
    subscripts: str | Subscripts, operands: Sequence[Structure | Shape], numbers: Sequence[int]
) -> Iterator[list[Leg]]:
    """For each such operand, its partners' duals if every leg has one, else plain legs."""
    shapes = tuple([x.shape if isinstance(x, Structure) else x for x in operands])
    labelled, uses, shared = _indices(subscripts, operands, shapes)
    counts = Counter(label for term in (*labelled.axes, labelled.network.output) for label in term)
    for number in numbers:
        plain, axes = _plain_legs(number, shapes[number], labelled, shared), labelled.axes[number]
        duals = [uses[x][0][1].dual() for x in axes if counts[x] == 2 and len(uses[x]) == 1]
        is_joint = len(duals) == len(axes) and len({leg.modulus for leg in duals}) == 1
        yield duals if is_joint else plain


def _indices(
    subscripts: str | Subscripts, operands: Sequence[Structure | Shape], shapes: Sequence[Shape]
) -> tuple[Expression, list[list[_Use]], dict[int, Leg]]:
    """The labels, each one's legs of block tensors, and the leg that those have in common."""
    try:
        labelled = _labelled(subscripts, tuple(map(len, shapes)))
    except InputError:
        build_expression(subscripts, shapes)  # the same error, with the real shapes in it
        raise
    uses: list[list[_Use]] = [[] for _ in labelled.names]
    for number, (operand, axes) in enumerate(zip(operands, labelled.axes)):
        if isinstance(operand, Structure):
            for label, leg in zip(axes, operand.legs):
                uses[label].append((number, leg))
    shared = {
        label: _shared_leg(labelled.names[label], each, label in labelled.network.output)
        for label, each in enumerate(uses)
        if each
    }
    return labelled, uses, shared


@functools.lru_cache(maxsize=256)
def _labelled(subscripts: str | Subscripts, ranks: tuple[int, ...]) -> Expression:
    return build_expression(subscripts, [(1,) * rank for rank in ranks])


def _shared_leg(name: Hashable, uses: Sequence[_Use], is_kept: bool) -> Leg:
    first, leg = next((use for use in uses if use[1].modulus), uses[0])
    differing = [use for use in uses if use[1]._key != leg._key]
    for number, other in differing:
        owners = f"operand {first}", f"operand {number}" if number != first else "its other leg"
        if found := difference(leg, other, owners):
            raise InputError(f"the legs of index {name!r} disagree: {found}")
    if len(uses) == 2 and not is_kept and uses[0][1].direction == uses[1][1].direction != 0:
        where = f"operands {first} and {uses[1][0]}" if uses[1][0] != first else f"operand {first}"
        raise InputError(
            f"the legs of index {name!r} disagree: both have direction {leg.direction:+} in "
            f"{where}, but a sum needs opposite directions"
        )
    if all(same_sectors(leg, other) for _, other in differing):
        return leg
    common = merged([each for _, each in uses if each.modulus])
    for number, other in uses:
        if not other.modulus and (found := difference(common, other, ("the others", "it"))):
            raise InputError(f"operand {number} has other sectors on index {name!r}: {found}")
    return common


def _aligned(structure: Structure, shared: Sequence[Leg]) -> Structure:
    """Sectors of equal charge are merged where a partner divides the same elements otherwise."""
    if all(map(same_sectors, structure.legs, shared)):
        return structure
    legs = [
        x if same_sectors(x, other) else directed(other, x.direction)
        for x, other in zip(structure.legs, shared)
    ]
    return regrouped(structure, legs)[0]


def _plain_legs(
    number: int, shape: Shape, labelled: Expression, shared: dict[int, Leg]
) -> list[Leg]:
    legs = []
    for label, extent in zip(labelled.axes[number], shape):
        if label not in shared:
            shared[label] = Leg.plain([extent])
        if shared[label].extent != extent:
            raise InputError(
                f"index {labelled.names[label]!r} has size {extent} in operand {number} but "
                f"{shared[label].extent} elsewhere; beside block tensors nothing is broadcast"
            )
        legs.append(without_charges(shared[label]))
    return legs


def with_every_block(legs: Sequence[Leg]) -> Structure:
    return Structure(legs, (), allowed_sectors(legs, ()) if legs else np.empty((1, 0), np.int32))


def _result(
    structures: Sequence[Structure],
    uses: Sequence[Sequence[_Use]],
    legs: Sequence[Leg],
    output: Sequence[int],
) -> tuple[tuple[Leg, ...], tuple[int, ...]]:
    """The result has charges if the network conserves them, and else only the sectors."""
    charged = [(number, each) for number, each in enumerate(structures) if each.modulus]
    modulus = charged[0][1].modulus if charged else ()
    for number, each in charged:
        if each.modulus != modulus:
            raise InputError(
                f"operand {charged[0][0]} has {show_symmetry(modulus)} "
                f"but operand {number} has {show_symmetry(each.modulus)}"
            )
    flows = [sum([leg.direction for _, leg in each]) for each in uses]
    if not charged or any(abs(flow) != (label in output) for label, flow in enumerate(flows)):
        return tuple([without_charges(legs[label]) for label in output]), ()
    total = reduced(np.array([each.total for _, each in charged]).sum(axis=0), modulus)
    kept = [directed(legs[label], flows[label]) for label in output]
    return tuple(kept), tuple(total.tolist())
