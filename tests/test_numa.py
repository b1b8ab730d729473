"""Where workers are pinned, on made-up machines, and the protocol that they speak."""

import dataclasses
import os
import types

import pynvml
import pytest
from distributed import Client, LocalCluster

import hybridsched as hs
from hybridsched.runtime import launcher, numa
from hybridsched.runtime.numa import Card, Topology
from hybridsched.runtime.worker_profiles import lay_out, read_profile

CARDS = [
    Card(("GPU-bb22", "MIG-cc33"), "H100", "00000000:AF:00.0"),
    Card(("GPU-aa11",), "H100", "00000000:3B:00.0"),
    Card(("GPU-dd44",), "H100", "00000001:00:00.0"),
]
TWO_NODES = {0: tuple(range(16)), 1: tuple(range(16, 32))}


@pytest.fixture
def sysfs(tmp_path):
    files = {
        "devices/system/node/node0/cpulist": "0-3,8-11",
        "devices/system/node/node1/cpulist": "4-7,12",
        "devices/system/node/node2/cpulist": "",
        "bus/pci/devices/0000:3b:00.0/numa_node": "0",
        "bus/pci/devices/0000:af:00.0/numa_node": "1",
        "bus/pci/devices/0001:00:00.0/numa_node": "-1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path


def specs_for(topology, gpus, cpu_workers=None, folder=None, cores=32):
    profiles = read_profile("cpu", folder), read_profile("gpu", folder)
    return lay_out(cores, gpus, cpu_workers, *profiles, topology)


def test_nodes_hold_only_the_allowed_cores(sysfs):
    assert numa.node_cores({2, 3, 4, 8, 12, 99}, sysfs) == {0: (2, 3, 8), 1: (4, 12)}
    assert numa.node_cores({0, 9}, sysfs) == numa.node_cores({0, 4}, sysfs / "nothing") == {}
    (sysfs / "devices/system/node/node2/cpulist").write_text("many")
    assert numa.node_cores({0, 4}, sysfs) == {}


def test_gpus_are_found_by_index_and_uuid(sysfs):
    ids = ["0", "1", "2", "3", "GPU-bb", "GPU-aa11", "MIG-cc33", "GPU-", "GPU-ee"]
    expected = {"0": 0, "1": 1, "GPU-bb": 1, "GPU-aa11": 0, "MIG-cc33": 1}
    assert numa.gpu_nodes(ids, CARDS, False, sysfs) == expected
    assert numa.gpu_nodes(ids, CARDS, False, sysfs / "nothing") == {}


def test_an_index_among_different_models_needs_the_bus_order(sysfs):
    cards = [dataclasses.replace(CARDS[0], model="A100"), CARDS[1]]
    assert numa.gpu_nodes(["0", "GPU-bb22"], cards, False, sysfs) == {"GPU-bb22": 1}
    assert numa.gpu_nodes(["0", "1"], cards, True, sysfs) == {"0": 0, "1": 1}


def test_cards_are_read_from_the_driver(monkeypatch):
    def mig_slice(handle, number):
        if number != 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "MIG-b"

    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda _: "GPU-a",
        "DeviceGetUUID": str,
        "DeviceGetName": lambda _: "H100",
        "DeviceGetPciInfo": lambda _: types.SimpleNamespace(busId=b"00000000:3B:00.0"),
        "DeviceGetMaxMigDeviceCount": lambda _: 3,
        "DeviceGetMigDeviceHandleByIndex": mig_slice,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    assert numa.find_cards() == [Card(("GPU-a", "MIG-b"), "H100", "00000000:3B:00.0")]


def test_gpu_workers_keep_to_their_nodes_and_stage_within_them():
    topology = Topology({0: (0, 1, 2, 3), 1: tuple(range(4, 64))}, {"0": 0, "1": 0, "2": 1, "3": 7})
    specs = specs_for(topology, list("01234"), 0, cores=64)
    assert [x.cores[:1] for x in specs] == [(0,), (0,), (4,), (), ()]
    assert [x.staging_threads for x in specs] == [2, 2, 8, 8, 8]


def test_cpu_workers_are_spread_over_nodes_that_have_room():
    topology = Topology(TWO_NODES, {"0": 0})
    assert [x.cores[0] for x in specs_for(topology, ["0"])] == [0, 16, 0, 16, 0]
    assert [x.cores[:1] for x in specs_for(topology, [], 3)] == [(0,), (16,), ()]
    assert not specs_for(topology, [], 1)[0].cores
    assert not any(x.cores for x in specs_for(Topology(), ["0"]))


def test_a_profile_turns_pinning_off(tmp_path):
    topology = Topology(TWO_NODES, {"0": 0})
    (tmp_path / "gpu.yaml").write_text("pin_to_node: false")
    assert {x.kind for x in specs_for(topology, ["0"], folder=tmp_path) if x.cores} == {"cpu"}
    (tmp_path / "cpu.yaml").write_text("pin_to_node: No")
    assert not any(x.cores for x in specs_for(topology, ["0"], folder=tmp_path))
    (tmp_path / "cpu.yaml").write_text("pin_to_node: 2")
    with pytest.raises(hs.InputError, match="true or false"):
        read_profile("cpu", tmp_path)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins")
def test_every_thread_of_a_worker_is_pinned():
    def cores_of_threads():
        return set().union(*(os.sched_getaffinity(int(x)) for x in os.listdir("/proc/self/task")))

    core, workers = max(os.sched_getaffinity(0)), launcher.Workers(1, 0, None)
    workers.specs = [dataclasses.replace(workers.specs[0], cores=(core,))]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        try:
            workers.start(cluster.scheduler_address, "127.0.0.1")
            assert list(client.run(cores_of_threads).values()) == [{core}]
        finally:
            workers.stop()


def test_protocols(monkeypatch):
    monkeypatch.setattr(launcher, "find_spec", lambda _: None)
    launcher.check_protocol("tcp")
    for bad in ("udp", None, ["tcp"]):
        with pytest.raises(hs.InputError, match="'tcp' or 'ucx'"):
            launcher.check_protocol(bad)
    with pytest.raises(hs.InputError, match="install distributed-ucxx-cu12"):
        launcher.Workers(1, 0, None).start("ucx://127.0.0.1:1", "127.0.0.1")
    monkeypatch.setattr(launcher, "find_spec", lambda _: object())
    launcher.check_protocol("ucx")
