"""Tensor contraction networks on whichever of CPU and GPU finishes first."""
