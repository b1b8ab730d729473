"""Shortlists the generated kernels that are worth timing on a problem."""
