"""Launches the kernels on the cores."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.apps.lattice import cpu_formulas, cpu_hops
from hybridsched.apps.lattice.formulas import Formula
from hybridsched.apps.lattice.kernels import DOUBLE, SINGLE, Sweep
from hybridsched.toolkit import CpuKernel

_BYTES_PER_THREAD = 2**18  # less is done before another thread has woken
_SITES_PER_SHARE, _LEAST_SHARES, _VECTORS_PER_SHARE = 4096, 4, 2048


class Cpu:
    tile = 1

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def half(self, components: int) -> np.dtype[Any]:
        return SINGLE

    def ghost_size(self, components: int, dtype: np.dtype[Any]) -> int:
        return components

    def packing(self, entries: np.ndarray) -> np.ndarray:
        return entries

    def hops(
        self, table: np.ndarray, links: Sequence[Any], dtypes: Sequence[np.dtype[Any]]
    ) -> list["Hops"]:
        return [Hops(table, links, dtype, self._threads) for dtype in dtypes]

    def evaluate(
        self, formula: Formula, fields: Sequence[Any], coefficients: Sequence[complex]
    ) -> list[Any]:
        """Shares have one length whatever the threads, so the sums always have the same bits."""
        count = fields[0].size // cpu_formulas.ELEMENTS
        sums = np.empty((-(-count // _VECTORS_PER_SHARE), 2 * len(formula.products)))
        kernel = _formula_kernel(formula, tuple(each.itemsize for each in fields))
        threads = _threads(len(fields) * fields[0].nbytes, self._threads)
        addresses = [each.ctypes.data for each in (sums, *fields)]
        parts = [part for each in map(complex, coefficients) for part in (each.real, each.imag)]
        kernel(count, _VECTORS_PER_SHARE, threads, addresses, parts)
        return list(sums.sum(0).view(DOUBLE))

    def wait(self) -> None:
        """Every kernel has ended when its call returns."""


class Hops:
    def __init__(
        self, table: np.ndarray, links: Sequence[Any], dtype: np.dtype[Any], threads: int
    ) -> None:
        self._table, self._threads = table, threads
        # A column of three is read as a vector of four, so the last needs something behind it.
        self._links = np.zeros(len(table) * len(links) * 72 + 1, dtype)
        for reach, each in enumerate(links):
            self._links[:-1].reshape(len(table), len(links), 8, 3, 3)[:, reach] = each
        self.link_bytes = self._links.nbytes // len(table)
        self._sweep, self._pack = _hop_kernels(len(links) == 1, dtype.itemsize)

    def pack(self, sweep: Sweep, packing: Any, ghosts: Any) -> None:
        threads = _threads(3 * ghosts.nbytes, self._threads)
        addresses = [each.ctypes.data for each in (ghosts, sweep.source, packing)]
        self._pack(len(packing), _share(len(packing), threads), threads, addresses, [sweep.sign])

    def sweep(self, sweep: Sweep, ghosts: Any, start: int, stop: int) -> list[Any]:
        arrays = sweep.out, sweep.source, sweep.x, sweep.clover, ghosts, self._table, self._links
        addresses = [0 if each is None else each.ctypes.data for each in arrays]
        threads = _threads((stop - start) * self.link_bytes, self._threads)
        integers, reals = [*addresses, start, sweep.mode], [sweep.a, sweep.b, sweep.sign]
        self._sweep(stop - start, _share(stop - start, threads), threads, integers, reals)
        return []


def _threads(nbytes: int, most: int) -> int:
    return max(min(nbytes // _BYTES_PER_THREAD, most), 1)


def _share(count: int, threads: int) -> int:
    return max(min(count // (_LEAST_SHARES * threads), _SITES_PER_SHARE), 1)


@functools.cache
def _formula_kernel(formula: Formula, itemsizes: tuple[int, ...]) -> CpuKernel:
    return CpuKernel(cpu_formulas.render(formula, itemsizes))


@functools.cache
def _hop_kernels(is_wilson: bool, itemsize: int) -> tuple[CpuKernel, CpuKernel]:
    kind = cpu_hops.Wilson if is_wilson else cpu_hops.Staggered
    return CpuKernel(kind(itemsize).sweep()), CpuKernel(kind(itemsize).pack())
