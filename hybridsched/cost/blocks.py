"""Sorts a program's jobs into launches by their sizes, and predicts each launch's time."""

import math
from dataclasses import dataclass

import numpy as np

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.jobs import JOB_WAVE, PLACE, Jobs
from hybridsched.model.blocks.program import (
    BATCH_FAST,
    BATCHES,
    COLUMNS,
    CONTEXT,
    CPU_COLUMNS,
    CPU_DEPTH_BYTES,
    CPU_GRAIN,
    DEPTH,
    DEPTH_STEP,
    DIRECT,
    DIRECT_ELEMENTS,
    DOT,
    DOT_SIDE,
    GPU_GRAIN,
    GPU_SIDES,
    LARGE,
    MEDIUM,
    ROWS,
    SMALL,
    TERMS,
    THIN,
    THIN_COLUMNS,
    THIN_DEPTH,
    Launch,
)
from hybridsched.model.compiled import compiled, inner
from hybridsched.model.dtypes import DType

# Jobs are first sorted by shape into the groups THIN, DIRECT, SMALL, LARGE and DOT. A group's
# survey has these sums and maxima; on a GPU, tiles, their depths and their padded work follow for
# each of the three tile sizes.
_JOBS, _TERMS, _WORK, _READS, _WRITES, _MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH, _TILES = range(9)
_FIELDS = _TILES + 9
_GROUPS = DOT + 1

# A large card's. Profiles do not record the number, and it only sets when a launch is too narrow.
_MULTIPROCESSORS = 128
GPU_TILES, _SIDES = tuple(GPU_SIDES), tuple(GPU_SIDES.values())
_GAP_S = 3.5e-6  # between two kernels of a graph, with the reading of the table
# By tile size: the share of cuBLAS's rate that full tiles reach; what a multiprocessor spends on
# each tile and on each step of its depth; and the time of a step when it has nothing else to do.
_EFFICIENCY = {SMALL: 0.4, MEDIUM: 0.68, LARGE: 0.84}
_TILE_S = {SMALL: 0.7e-6, MEDIUM: 1.8e-6, LARGE: 4.5e-6}
_STEP_S = {SMALL: 0.03e-6, MEDIUM: 0.05e-6, LARGE: 0.1e-6}
_LONE_STEP_S = {SMALL: 0.4e-6, MEDIUM: 0.42e-6, LARGE: 0.45e-6}
_THIN_JOB_S, _THIN_TERM_S, _THIN_ROWS = 0.3e-6, 0.25e-6, 512
_CACHE_GAIN = 2.5  # a block that several jobs read comes from the cache, this much quicker
_LEAST_SPLIT, _MOST_SPLITS = 512, 256
# A dot tile waits for each term's views, and for each round of its 128 threads.
_LEAST_DOT_DEPTH, _DOT_TERM_S, _DOT_DEPTH_S, _DOT_TILES = 1024, 1.2e-6, 1.5e-9, 4 * _MULTIPROCESSORS

_CPU_THIN_ROWS, _CPU_ROWS = 4096, 1536
_CPU_DOT_ELEMENTS = 9  # up to here, reading the factors once for each is quicker than packing
_CPU_EFFICIENCY = 0.8
_CPU_JOB_S, _CPU_TERM_S, _CPU_ELEMENT_S = 1.5e-7, 4e-8, 4e-10
_CPU_WAKE_S = 3e-5


@dataclass(frozen=True, eq=False)
class Launches:
    """The launches' tiles are neither counted nor placed yet."""

    launches: tuple[Launch, ...]
    seconds: tuple[float, ...]
    groups: Ints
    """Of each job."""
    members: tuple[int, ...]
    """For each launch, a bit for each group that it runs."""


def sort_jobs(jobs: Jobs, dtype: DType, profile: Profile) -> Launches:
    index = jobs.index
    waves = int(index[0, JOB_WAVE]) + 1 if len(index) else 0
    survey, groups = np.zeros((waves, _GROUPS, _FIELDS)), np.empty(len(index), np.int8)
    _survey(jobs.words, index, profile.kind == "gpu", groups, survey)
    model = (_Gpu if profile.kind == "gpu" else _Cpu)(dtype, profile)
    chosen, first = [], 0
    for wave in survey[::-1].tolist():
        last = first + int(sum([group[_JOBS] for group in wave]))
        for seconds, members, launch in model.launches(wave):
            chosen.append((launch._replace(first_job=first, last_job=last), seconds, members))
        first = last
    launches, times, masks = zip(*chosen) if chosen else ((), (), ())
    return Launches(launches, times, groups, masks)


_Survey = list[float]
_Choice = tuple[float, int, Launch]


def _seconds(choices: list[_Choice]) -> float:
    return sum([choice[0] for choice in choices])


def _launch(
    kernel: int, rows: int, columns: int, grain: int, depth: int = 0, scratch: int = 0
) -> Launch:
    return Launch(kernel, 0, 0, rows, columns, grain, depth, 0, scratch, 1, 0)


class _Gpu:
    def __init__(self, dtype: DType, profile: Profile) -> None:
        self._rate = multiply_add_rate(dtype, profile)
        self._tiles = [x for x in GPU_TILES if x != LARGE or dtype.kind != "c"]
        self._element_s = dtype.itemsize / profile.memory_bytes_per_s

    def launches(self, wave: list[_Survey]) -> list[_Choice]:
        """A group gets a launch of its own only where that saves more than the launch costs."""
        options = [self._tiled_or_thin(wave, [SMALL, DOT])]
        if wave[DOT][_JOBS]:
            options.append([*self._tiled_or_thin(wave, [SMALL]), self._dots(wave[DOT])])
        direct = [self._streamed(wave[DIRECT], DIRECT)] if wave[DIRECT][_JOBS] else []
        return min(options, key=_seconds) + direct

    def _tiled_or_thin(self, wave: list[_Survey], smalls: list[int]) -> list[_Choice]:
        thin, small, large = (
            [x for x in each if wave[x][_JOBS]] for each in ([THIN], smalls, [LARGE])
        )
        rest = [self._tiled(wave, small + large)] if small or large else []
        options = [rest]
        if small and large:
            options.append([self._tiled(wave, large), self._tiled(wave, small)])
        if thin:
            own = self._streamed(wave[THIN], THIN)
            options = [[*each, own] for each in options]
            options += [[self._tiled(wave, thin + small + large)]] if rest else []
        return min(options, key=_seconds)

    def _dots(self, group: _Survey) -> _Choice:
        depths, depth = group[_TILES + 1], group[_MOST_DEPTH]
        split = math.ceil(
            max(min(depths / _DOT_TILES / 2, 2**15), depth / _MOST_SPLITS, 2 * _LEAST_DOT_DEPTH)
        )
        each_s = _DOT_DEPTH_S + _DOT_TERM_S * group[_TERMS] / depths
        waiting_s = max(min(split, depth), depths / _DOT_TILES) * each_s + _TILE_S[LARGE]
        seconds = max(waiting_s, group[_READS] / _CACHE_GAIN * self._element_s)
        scratch = int(group[_MOST_ROWS] * group[_MOST_COLUMNS])
        return (
            _GAP_S + seconds,
            1 << DOT,
            _launch(DOT, DOT_SIDE, DOT_SIDE, GPU_GRAIN, split, scratch),
        )

    def _streamed(self, group: _Survey, kernel: int) -> _Choice:
        reads = group[_READS] if kernel == THIN else 4 * group[_WORK]
        traffic = max(2 * group[_WRITES], (reads + group[_WRITES]) / _CACHE_GAIN)
        seconds = traffic * self._element_s + group[_JOBS] * _THIN_JOB_S / _MULTIPROCESSORS
        seconds = max(seconds, group[_MOST_DEPTH] * _THIN_TERM_S)
        rows = _THIN_ROWS * (1 if group[_WRITES] < 2**23 else 2)
        launch = _launch(
            kernel, rows if kernel == THIN else DIRECT_ELEMENTS, THIN_COLUMNS, GPU_GRAIN
        )
        return _GAP_S + seconds, 1 << kernel, launch

    def _tiled(self, wave: list[_Survey], members: list[int]) -> _Choice:
        fields = list(zip(*[wave[each] for each in members]))
        sums, (m, n, depth) = list(map(sum, fields)), map(max, fields[_MOST_ROWS:_TILES])
        memory_s = (sums[_READS] / _CACHE_GAIN + sums[_WRITES]) * self._element_s
        best = (math.inf, LARGE, 0)
        for kernel in self._tiles:
            at = _TILES + 3 * (kernel - SMALL)
            (tiles, depths, work), side = sums[at : at + 3], GPU_SIDES[kernel]
            split = 0
            if depth >= 4 * _LEAST_SPLIT and depths < depth * _MULTIPROCESSORS:
                share = max(depths / (4 * _MULTIPROCESSORS), depth / _MOST_SPLITS, _LEAST_SPLIT)
                split = math.ceil(share / DEPTH_STEP) * DEPTH_STEP
            work_s = 1 / (self._rate * _EFFICIENCY[kernel])
            overhead_s = tiles * _TILE_S[kernel] + depths / DEPTH_STEP * _STEP_S[kernel]
            busy_s = work * work_s + overhead_s / _MULTIPROCESSORS
            area = min(side, m + GPU_GRAIN / 2) * min(side, n + GPU_GRAIN / 2)
            alone_s = area * _MULTIPROCESSORS / (self._rate * _EFFICIENCY[LARGE])
            depth_s = math.hypot(alone_s, _LONE_STEP_S[kernel] / DEPTH_STEP)  # they partly overlap
            longest_s = _TILE_S[kernel] + (split or depth) * depth_s
            seconds = max(busy_s, longest_s) + min(busy_s, longest_s) / 4
            best = min(best, (seconds, kernel, split))
        seconds, kernel, split = best
        side = GPU_SIDES[kernel]
        scratch = int(min(side, m) * min(side, n)) if split else 0
        launch = _launch(kernel, side, side, GPU_GRAIN, split, scratch)
        return _GAP_S + max(seconds, memory_s), sum([1 << each for each in members]), launch


class _Cpu:
    def __init__(self, dtype: DType, profile: Profile) -> None:
        self._dtype, self._profile = dtype, profile
        self._core_rate = _CPU_EFFICIENCY * multiply_add_rate(dtype, profile) / profile.threads

    def launches(self, wave: list[_Survey]) -> list[_Choice]:
        return [self._one(group, kernel) for kernel, group in enumerate(wave) if group[_JOBS]]

    def _one(self, group: _Survey, kernel: int) -> _Choice:
        profile, itemsize = self._profile, self._dtype.itemsize
        element_s = _CPU_ELEMENT_S * itemsize / 8
        work_s = {LARGE: 1 / self._core_rate, THIN: element_s / 2, DOT: element_s}
        core_s = group[_WORK] * work_s.get(kernel, 8 * element_s)
        core_s += (group[_READS] * (kernel == LARGE) + group[_WRITES]) * element_s
        core_s += group[_JOBS] * _CPU_JOB_S + group[_TERMS] * _CPU_TERM_S
        threads = profile.threads if core_s > 2 * _CPU_WAKE_S else 1
        threads = min(threads, int(group[_JOBS] + group[_WRITES] / CPU_GRAIN))
        memory_s = 2 * group[_WRITES] * itemsize / profile.memory_bytes_per_s
        seconds = max(core_s / threads, memory_s) + _CPU_WAKE_S * (threads > 1) + profile.launch_s
        if kernel == LARGE:
            launch = self._packed(group, threads)
        else:
            rows = {THIN: _CPU_THIN_ROWS, DIRECT: DIRECT_ELEMENTS, DOT: 1}[kernel]
            launch = _launch(kernel, rows, THIN_COLUMNS, 16)
        return seconds, 1 << kernel, launch._replace(threads=threads)

    def _packed(self, group: _Survey, threads: int) -> Launch:
        """Tiles as large as the cache holds, which pack least, while every thread gets several."""
        parts = 2 if self._dtype.kind == "c" else 1
        area = (
            group[_WORK] / max(group[_MOST_DEPTH], 1) / (4 * threads) if threads > 1 else math.inf
        )

        def in_grains(extent: float) -> int:
            return max(math.ceil(extent / CPU_GRAIN), 1) * CPU_GRAIN

        columns = in_grains(min(CPU_COLUMNS // parts, math.sqrt(area), group[_MOST_COLUMNS]))
        rows = in_grains(min(_CPU_ROWS, area / columns))
        depth = min(CPU_DEPTH_BYTES // self._dtype.itemsize, int(group[_MOST_DEPTH]))
        return _launch(LARGE, rows, columns, CPU_GRAIN, scratch=max(depth, 1) * parts * columns)


@compiled
def _survey(words: Ints, index: Ints, on_gpu: bool, groups: Ints, survey: Ints) -> None:
    for number in range(len(index)):
        job = index[number, PLACE]
        m, n, depth = float(words[job + ROWS]), float(words[job + COLUMNS]), words[job + DEPTH]
        batches, wave = float(words[job + BATCHES]), index[number, JOB_WAVE]
        group = _group(m, n, depth, batches, words[job + CONTEXT] & BATCH_FAST, on_gpu)
        groups[number] = group
        sums = survey[wave, group]
        sums[_JOBS] += 1
        sums[_TERMS] += words[job + TERMS] * batches
        sums[_WORK] += batches * m * n * depth
        sums[_READS] += batches * (m + n) * depth
        sums[_WRITES] += batches * m * n
        sums[_MOST_ROWS], sums[_MOST_COLUMNS] = (
            max(sums[_MOST_ROWS], m),
            max(sums[_MOST_COLUMNS], n),
        )
        sums[_MOST_DEPTH] = max(sums[_MOST_DEPTH], depth)
        if on_gpu:
            padded = np.ceil(depth / DEPTH_STEP) * DEPTH_STEP
            area = np.ceil(m / GPU_GRAIN) * np.ceil(n / GPU_GRAIN) * GPU_GRAIN**2
            for size in range(3):
                tiles = batches * np.ceil(m / _SIDES[size]) * np.ceil(n / _SIDES[size])
                sums[_TILES + 3 * size] += tiles
                sums[_TILES + 3 * size + 1] += tiles * padded
                sums[_TILES + 3 * size + 2] += batches * area * padded


@inner
def _group(m: float, n: float, depth: int, batches: float, batch_fast: int, on_gpu: bool) -> int:
    if n <= 2 * THIN_COLUMNS and depth <= THIN_DEPTH:
        return DIRECT if batches > 1 and (batch_fast or m < 64) else THIN
    if on_gpu and max(m, n) <= DOT_SIDE and depth >= _LEAST_DOT_DEPTH:
        return DOT
    if on_gpu:
        return SMALL if max(m, n) <= 32 else LARGE
    return DOT if m * n <= _CPU_DOT_ELEMENTS else LARGE
