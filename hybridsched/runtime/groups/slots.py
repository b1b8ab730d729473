"""Buffers that a sender fills, a peer reads, and the sender fills again once it hears of that."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybridsched.model.units import KIB

if TYPE_CHECKING:
    from hybridsched.runtime.groups.post import Post

_LEAST_BYTES = 64 * KIB


class Slots:
    """For one peer, which keeps each open. Sizes are powers of two, so that few are ever made.

    A slot of more than `kept_bytes` serves one letter, and is then the peer's.
    """

    def __init__(self, allocate: Callable[[int], Any], kept_bytes: float) -> None:
        self._allocate, self._kept_bytes = allocate, kept_bytes
        self._slots: dict[int, tuple[int, Any]] = {}
        self._free: list[int] = []

    def lend(self, post: "Post", nbytes: int) -> tuple[int, Any]:
        """A slot's number and its buffer."""
        number = next((each for each in self._free if self._slots[each][0] >= nbytes), None)
        if number is None:
            if nbytes <= self._kept_bytes:
                nbytes = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
            number = next(post.slot_numbers)
            self._slots[number] = nbytes, self._allocate(nbytes)
        else:
            self._free.remove(number)
        post.lent[number] = self
        return number, self._slots[number][1]

    def take_back(self, number: int) -> None:
        if self._slots[number][0] > self._kept_bytes:
            del self._slots[number]
        else:
            self._free.append(number)
