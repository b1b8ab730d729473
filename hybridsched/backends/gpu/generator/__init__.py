"""Renders CUDA for a problem and a tiling. Needs no CuPy."""

from hybridsched.backends.gpu.generator import fused, tiled
from hybridsched.backends.gpu.generator.source import Source
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import Tiled, Tiling

__all__ = ["Source", "render"]


def render(problem: Problem, tiling: Tiling, tensor_cores: int) -> Source:
    if isinstance(tiling, Tiled):
        return tiled.render(problem, tiling, tensor_cores)
    return fused.render(problem, tiling, tensor_cores)
