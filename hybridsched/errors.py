"""The errors that hybridsched raises."""


class HybridschedError(Exception):
    """The base of all our errors."""


class InputError(HybridschedError, ValueError):
    """An equation, operand, option or file is wrong."""


class MemoryLimitError(InputError, MemoryError):
    """The work cannot be made to fit the memory that it may use."""


class DeviceError(InputError):
    """The device that was asked for is missing, unusable or unable to do the work."""


class ClusterError(HybridschedError):
    """A cluster could not be started or reached, or it lost a job."""


class JobCancelledError(HybridschedError):
    """The result of a cancelled job was asked for."""
