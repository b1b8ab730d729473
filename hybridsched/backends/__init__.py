"""Kernels, memory pools and copies for each kind of device."""
