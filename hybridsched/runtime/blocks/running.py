"""Runs a block contraction's routine on one device of this process."""

import weakref
from collections.abc import Sequence
from typing import Any

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.model.blocks.program import BlockProgram, Piece, Pieces
from hybridsched.runtime.arrays import homes
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.copying import load_program, run_moves
from hybridsched.runtime.execution import Run
from hybridsched.runtime.meter import metered

_loaded: weakref.WeakKeyDictionary[BlockProgram, dict[str, Run]] = weakref.WeakKeyDictionary()


def load_routine(routine: BlockProgram | Pieces, home: str) -> Run:
    """A program stays loaded for as long as its operation lives."""
    if isinstance(routine, BlockProgram):
        loaded = _loaded.setdefault(routine, {})
        if home not in loaded:
            loaded[home] = metered("contraction", load_program(routine, home))
        return loaded[home]

    def run(arrays: Sequence[Any], on_piece: OnPiece) -> None:
        with flat.computing(homes(arrays[-1])[0]):
            arrays[-1].fill(0)
        for piece in routine.make():
            _run_piece(piece, arrays, home)
            if on_piece:
                on_piece()

    return metered("contraction", run)


def _run_piece(piece: Piece, arrays: Sequence[Any], home: str) -> None:
    *operands, output = arrays
    nothing = flat.empty(home, 0, piece.program.dtype)
    parts = [
        flat.move([each], moves, moves.elements, each.dtype)
        if (moves := piece.gathers.get(i))
        else nothing
        for i, each in enumerate(operands)
    ]
    size = sum(each.elements for each in piece.scatters)
    made = flat.empty(homes(output)[0], size, output.dtype)
    load_program(piece.program, home)([*parts, made], None)
    for moves in piece.scatters:
        run_moves(moves, [made], output, adds=True)
