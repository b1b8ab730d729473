"""The error of a bad pivot. It is apart from the others, since a worker must not load NumPy, whose
threads start at once, before it has been pinned to its cores."""

from numpy.linalg import LinAlgError

from hybridsched.errors import InputError


class SingularError(InputError, LinAlgError):
    """A matrix is singular, or not positive definite where it must be.

    `entry` is its index in the batch, or () if it is alone. `pivot` counts from 1, as LAPACK's
    status does.
    """

    def __init__(self, is_indefinite: bool, pivot: int, entry: tuple[int, ...] = ()) -> None:
        self.is_indefinite, self.pivot, self.entry = is_indefinite, pivot, entry
        owner = f"batch entry {list(entry)}" if entry else "the matrix"
        fault = "is not positive definite" if is_indefinite else "is singular"
        detail = "is not a positive number" if is_indefinite else "is zero or not finite"
        super().__init__(f"{owner} {fault}: pivot {pivot} (counted from 1) {detail}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.is_indefinite, self.pivot, self.entry)
