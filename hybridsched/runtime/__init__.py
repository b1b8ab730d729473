"""Runs plans: in the calling process, or as Dask graphs on workers."""
