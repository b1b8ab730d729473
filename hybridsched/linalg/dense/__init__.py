"""Factorisations and solves of one matrix: directly, as one routed task, or as a graph of tiles."""

from hybridsched.linalg.dense.answers import answer

__all__ = ["answer"]
