"""The helpers for files that workloads, which may not import storage, share with formats."""

from hybridsched.storage.files import as_path, file_bytes, reading, replacing

__all__ = ["as_path", "file_bytes", "reading", "replacing"]
