"""What reading one upload may still take."""

import math

from hybridsched.errors import LimitError


class Allowance:
    """Without arguments it refuses nothing."""

    def __init__(self, unpacked_bytes: float = math.inf, tensors: float = math.inf) -> None:
        self.unpacked_bytes, self.tensors = unpacked_bytes, tensors
        self._spent_bytes = 0

    def spend(self, nbytes: int, what: str) -> None:
        """Before the bytes are allocated."""
        self._spent_bytes += max(nbytes, 0)
        if self._spent_bytes > self.unpacked_bytes:
            raise LimitError(
                f"{what} would bring the unpacked size to {self._spent_bytes:,} bytes, "
                f"but the limit is {self.unpacked_bytes:,}"
            )

    def count(self, number: int, what: str = "tensors") -> None:
        if number > self.tensors:
            raise LimitError(f"has {number:,} {what} but the limit is {self.tensors:,}")
