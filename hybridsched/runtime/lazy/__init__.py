"""Lazy arrays: their graph, its plan, and its life as a Dask collection."""
