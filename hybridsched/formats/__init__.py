"""Reads network files: .npz, .json and .yaml."""

from hybridsched.formats.network_file import NetworkFile, load_network

__all__ = ["NetworkFile", "load_network"]
