"""Arrays in files, read and written by range."""

from hybridsched.storage.maps import mapped
from hybridsched.storage.sink import Sink
from hybridsched.storage.stored import Stored, locate

__all__ = ["Sink", "Stored", "locate", "mapped"]
