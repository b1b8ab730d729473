"""Reads and writes network files, graph files and block tensor files."""

from hybridsched.formats.graph_file import load_graph, save_graph
from hybridsched.formats.network_file import NetworkFile, load_network
from hybridsched.formats.network_writer import save_network
from hybridsched.formats.tensor_file import load, save

__all__ = [
    "NetworkFile",
    "load",
    "load_graph",
    "load_network",
    "save",
    "save_graph",
    "save_network",
]
