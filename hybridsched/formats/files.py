"""The helpers for files that workloads, which may not import storage, share with formats."""

from hybridsched.storage.files import as_path, reading, replacing

__all__ = ["as_path", "reading", "replacing"]
