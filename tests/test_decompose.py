"""The choice of devices and cuts for a lattice."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsched as hs

MACHINES = Path(__file__).parents[1] / "examples" / "machines"
HOST, CLUSTER = (
    yaml.safe_load((MACHINES / f"{x}.yaml").read_text()) for x in ("h100", "h100_cluster")
)
LARGE = hs.Stencil((64, 64, 64, 128), sweep_bytes=600, face_bytes=50, sums=2, kept_bytes=1000)


def on_gpus(stencil, hosts, machine=CLUSTER, **options):
    return hs.decompose(stencil, machine=machine, hosts=hosts, device="gpu", **options)


def test_the_cores_take_small_lattices_and_the_gpu_large_ones_that_fit():
    small, large = (hs.decompose(replace(LARGE, shape=(n,) * 4), machine=HOST) for n in (4, 32))
    assert (small.device, large.device, large.grid, large.simulated) == (
        "cpu",
        "gpu",
        (1,) * 4,
        True,
    )
    assert "an iteration would take" in small.rejected["gpu"]
    crowded = hs.decompose(replace(LARGE, kept_bytes=2700), machine=HOST)
    assert crowded.device == "cpu" and "have room for 0" in crowded.rejected["gpu"]
    with pytest.raises(hs.MemoryLimitError, match="raise memory_limit"):
        hs.decompose(LARGE, machine=HOST, memory_limit="1GiB")


def test_one_device_takes_its_bytes_over_its_bandwidth_or_its_measured_time():
    stencil = replace(LARGE, sweeps=3, other_bytes=200, sums=0)
    assert on_gpus(stencil, 1, HOST).predicted_s == pytest.approx(
        2**25 * 2000 / (0.95 * 2.9e12), 0.01
    )
    measured = replace(stencil, measured_s={2**20: 1e-3, 2**10: 1e-5})
    assert on_gpus(measured, 1, HOST).predicted_s == pytest.approx(32e-3 * 2000 / 600, 0.01)


def test_many_gpus_cut_several_axes_and_beat_a_cut_in_time():
    deep = replace(LARGE, depth=3, shape=(128,) * 4)
    best, sliced = on_gpus(deep, 16, members=128), on_gpus(deep, 16, grid=(1, 1, 1, 128))
    assert best.size == sliced.size == 128 and sum(n > 1 for n in best.grid) >= 3
    assert best.predicted_s < sliced.predicted_s / 1.5


def test_a_slow_network_keeps_the_members_on_one_host_unless_memory_forbids():
    slow = CLUSTER | {"network": "10 MB/s"}
    assert on_gpus(LARGE, 4, slow).size == 8
    assert on_gpus(replace(LARGE, kept_bytes=30_000), 4, slow).size == 16
    assert on_gpus(replace(LARGE, sweep_bytes=60_000), 4).size == 32


def test_margins_count_against_memory():
    slab = replace(LARGE, shape=(64, 64), depth=2, kept_bytes=1000, margin_bytes=500)
    assert on_gpus(slab, 1, grid=(1, 8)).nbytes == 64 * 64 * 1000 + 8 * 4 * 64 * 500
    assert on_gpus(slab, 1, members=8, memory_limit=620_000).members in ((2, 4), (4, 2))
    with pytest.raises(hs.MemoryLimitError, match="8 members need 616,000 bytes each"):
        on_gpus(slab, 1, memory_limit=600_000)


@settings(max_examples=25)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 6, 64, 240]), min_size=1, max_size=4),
    depth=st.integers(1, 4),
    hosts=st.integers(1, 3),
)
def test_the_choice_divides_the_lattice_and_no_given_grid_is_quicker(shape, depth, hosts):
    stencil = replace(LARGE, shape=shape, depth=depth, kept_bytes=0)
    best = on_gpus(stencil, hosts)
    assert best.size <= 8 * hosts and all(n % count == 0 for n, count in zip(shape, best.grid))
    for count in (1, 2, 6, 120):
        grid = tuple(math.gcd(n, count) for n in shape)
        other = on_gpus(stencil, hosts, grid=grid)
        assert other.grid == grid and all(n % m == 0 for n, m in zip(grid, other.members))
        assert best.predicted_s <= other.predicted_s * (1 + 1e-8)


def test_workers_are_used_only_where_they_pay(cpus):
    small, large = (hs.decompose(replace(LARGE, shape=(n, 8)), cluster=cpus) for n in (2, 2**15))
    assert (small.members, large.members, large.simulated) == ((1, 1), (2, 1), False)
    assert "no GPU worker" in large.rejected["gpu"]


@pytest.mark.parametrize(
    ("stencil", "options", "message"),
    [
        ((4, 4), {}, "must be a Stencil"),
        (replace(LARGE, shape=(4, 0)), {}, "the shape must be 1 to 8 integers"),
        (replace(LARGE, shape=(2**20,) * 4), {}, "a lattice has at most"),
        (replace(LARGE, depth=0), {}, "depth must be"),
        (replace(LARGE, sweep_bytes=0), {}, "sweep_bytes must be above 0"),
        (replace(LARGE, face_bytes=math.nan), {}, "face_bytes must be a finite number"),
        (replace(LARGE, measured_s={10: 0}), {}, "measured_s must map"),
        (LARGE, {"grid": (2, 2)}, "the grid has 2 axes"),
        (LARGE, {"grid": (1, 3, 1, 1)}, "axis 1 has 64 sites for 3 domains"),
        (LARGE, {"members": 7, "machine": CLUSTER}, "evenly among 7 members"),
        (LARGE, {"hosts": 2}, "hosts is for a described machine"),
    ],
)
def test_bad_input_names_its_cause(stencil, options, message):
    with pytest.raises(hs.InputError, match=message):
        hs.decompose(stencil, **options)
