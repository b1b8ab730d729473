"""How many blocks of a kernel a multiprocessor holds."""

from hybridsched.model.tilings import WARP, Chip

_QUARTERS, _REGISTERS_PER_QUARTER, _MOST_REGISTERS, _REGISTER_UNIT = 4, 2**14, 255, 8
_RESERVED_BYTES = 1024  # of shared memory, for each block
# The least of any card since Turing, which refuses a kernel that asks for more.
_MOST_WARPS, _MOST_BLOCKS = 32, 16


def resident_blocks(chip: Chip, warps: int, registers: int, shared_bytes: int) -> int:
    """`registers` are those that each thread would like."""
    registers = min(registers, _MOST_REGISTERS)
    per_quarter = _REGISTERS_PER_QUARTER // (WARP * (registers + -registers % _REGISTER_UNIT))
    room = (chip.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    return min(room, min(_QUARTERS * per_quarter, _MOST_WARPS) // warps, _MOST_BLOCKS)
