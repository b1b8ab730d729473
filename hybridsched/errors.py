"""The errors that hybridsched raises."""


class HybridschedError(Exception):
    """The base of all our errors."""


class InputError(HybridschedError, ValueError):
    """An equation, operand, option or file is wrong."""


class InputTypeError(InputError, TypeError):
    """Wrong input for which NumPy raises a TypeError."""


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
