"""Block tensors without their charges, whose legs may then meet in any direction.

The blocks that are stored already say all that a contraction needs of the symmetry.
"""

from collections.abc import Sequence
from typing import Any

from hybridsched.model.blocks.legs import without_charges
from hybridsched.model.blocks.structure import Structure, make_structure
from hybridsched.runtime.blocks.batch import Batch


def uncharged(structure: Structure) -> Structure:
    legs = [without_charges(leg) for leg in structure.legs]
    return make_structure(legs, (), structure.sectors, structure.shapes, structure.starts)


def uncharged_operands(batch: Batch, operands: Sequence[Any]) -> list[Any]:
    """Of a batch of one network, on the sectors in which they take part."""
    parts = zip(batch.networks[0].structures, batch.buffers(operands))
    return [batch._make(uncharged(structure), data) for structure, data in parts]
