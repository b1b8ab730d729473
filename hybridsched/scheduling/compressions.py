"""Which matrices of a compression go to the GPU, and which to the cores at the same time."""

import numpy as np

from hybridsched.cost.factorisations import (
    copy_seconds,
    rotation_core_seconds,
    rotation_gpu_seconds,
)
from hybridsched.cost.profile import NOMINAL_CPU, Profile
from hybridsched.model.blocks.charges import Ints

_GPU_CALL_S = 2e-4  # three launches, with their tables and waits
# Cores that take work from a GPU need a workspace and copies, and their threads then spin, which
# slows the one that feeds it.
_MIXING, _MIXING_S = 1.2, 3e-3


def is_trivial(n: Ints, pitch: Ints, parts: int) -> bool:
    """Whether no GPU could win, so that neither CUDA nor a calibration is needed."""
    return bool(rotation_core_seconds(n, pitch, parts, NOMINAL_CPU).sum() < _GPU_CALL_S)


def for_gpu(n: Ints, pitch: Ints, parts: int, cpu: Profile, gpu: Profile, is_there: bool) -> Ints:
    """A mask. The matrices come largest first, and are cut once: the GPU takes either end."""
    serial_s, share_s = rotation_gpu_seconds(n, pitch, gpu)
    core_s = rotation_core_seconds(n, pitch, parts, cpu)
    whole_s = max(serial_s.max(), share_s.sum())
    # Cores would be slower on the longest matrix, and could relieve the GPU of too little.
    is_futile = core_s[0] > serial_s[0] and whole_s <= _MIXING * serial_s[0] + _MIXING_S
    if is_there and (whole_s < _MIXING_S or is_futile):
        return np.ones(len(n), bool)
    assert gpu.link is not None
    both = np.stack((serial_s, core_s, share_s, core_s / cpu.threads, 8.0 * n * pitch))
    lines = np.zeros((5, 2, len(n) + 1))
    lines[:, 0, 1:], lines[:, 1, 1:] = both, both[:, ::-1]
    longest, total = np.maximum.accumulate(lines[:2], axis=2), np.cumsum(lines[2:], axis=2)
    # By the end that the GPU takes and its count of matrices; the cores have the other end.
    gpu_s = np.maximum(longest[0], total[0]) + _GPU_CALL_S * (total[0] > 0)
    cpu_s = np.maximum(longest[1], total[1])[::-1, ::-1]
    moved = total[2][::-1, ::-1] if is_there else total[2]
    copy_s = copy_seconds(gpu.link.download, moved) + copy_seconds(gpu.link.upload, moved)
    end_s = np.maximum(gpu_s, cpu_s + copy_s) if is_there else np.maximum(gpu_s + copy_s, cpu_s)
    hindered = slice(0 if is_there else 1, -1)
    end_s[:, hindered] = _MIXING * end_s[:, hindered] + _MIXING_S
    takes_small, count = divmod(int(end_s.argmin()), len(n) + 1)
    mask = np.arange(len(n)) < count
    return mask[::-1] if takes_small else mask
