"""Chooses between generated GPU kernels and the libraries by the clock, and keeps the choices."""
