"""The errors that hybridsched raises."""

from numpy.linalg import LinAlgError


class HybridschedError(Exception):
    """The base of all our errors."""


class InputError(HybridschedError, ValueError):
    """An equation, operand, option or file is wrong."""


class MemoryLimitError(InputError, MemoryError):
    """The work cannot be made to fit the memory that it may use."""


class DeviceError(InputError):
    """The device that was asked for is missing, unusable or unable to do the work."""


class LimitError(InputError):
    """A request is past a limit that the service states."""


class AccessError(InputError):
    """A token is missing or wrong, or a path lies outside what the service may read."""


class UnknownJobError(InputError):
    """The service has no such job for this user."""


class ClusterError(HybridschedError):
    """A cluster could not be started or reached, or it lost a job."""


class JobCancelledError(HybridschedError):
    """The result of a cancelled job was asked for."""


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
