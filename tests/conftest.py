import gc
import itertools
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import hybridsched as hs
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.runtime.machine import CPU, this_machine

sys.path.append(str(Path(__file__).parents[1]))  # for benchmarks; last, so the installed copy wins

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))

# Long files start first, so that no process ends alone. The very first has Numba compile the
# block kernels while the next ones need none; the others then find them on disk. Likewise
# the kernels of triples and of batches are compiled once, and not by two workers at a time.
FIRST = "block_contract service_faults dashboard deploy service_order cluster service_state"
FIRST += " block_kernels service lattice_solvers lattice_cuda_on_host dmrg cli contract"
FIRST += " triples batched_solves torch_and_jax backends_of_others gradients"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("HYBRIDSCHED_TEST_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """Named tests run in one process, as do those that may measure or fill a GPU's memory."""
    if config.args_source is pytest.Config.ArgsSource.ARGS or find_spec("cupy"):
        return 0
    # One BLAS thread each would leave the threaded kernels untested; idle ones sleep instead.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    return 3  # on two cores, since many tests wait for other processes


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {f"test_{name}": rank for rank, name in enumerate(FIRST.split())}
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_collection_finish():
    """Modules and tests live to the end, so no later collection of garbage needs to visit them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(request, tmp_path_factory):
    """One for all of a run's processes, so that they calibrate once."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if hasattr(request.config, "workerinput") else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRIDSCHED_CACHE", str(folder / "cache"))
        yield


@pytest.fixture
def one_thread():
    """For thousands of short launches: on busy cores, threads spin for each other at every one."""
    with limited_blas(1):
        yield


@pytest.fixture(params=["annealer", "cotengra"])
def steady_search(request, monkeypatch, tmp_path):
    """For tests of how good a path is, which else depends on the load and on earlier tests.

    The searches' clock ticks as it is read, the CPU has nominal speeds, and no path is known.
    """
    anneals = request.param == "annealer"
    clock = SimpleNamespace(perf_counter=itertools.count(0.0, 1e-3 if anneals else 0.05).__next__)
    for module in ("paths", "slicing", "annealing"):
        monkeypatch.setattr(f"hybridsched.planning.{module}.time", clock)
    for module in ("paths", "slicing"):
        monkeypatch.setattr(f"hybridsched.planning.{module}.annealing_pays", lambda *_: anneals)
    monkeypatch.setitem(this_machine()._profiles, CPU, NOMINAL_CPU)
    monkeypatch.setattr("hybridsched.runtime.path_cache._found", {})
    monkeypatch.setenv("HYBRIDSCHED_CACHE", str(tmp_path))


@pytest.fixture(scope="session")
def gpu_problem():
    """Why no GPU is usable, or None."""
    try:
        hs.put(0.0, device="gpu")
    except hs.DeviceError as error:
        return str(error)
    return None


@pytest.fixture(autouse=True)
def _skip_without_gpu(request):
    if request.node.get_closest_marker("gpu") and (why := request.getfixturevalue("gpu_problem")):
        pytest.skip(why)


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def cpus():
    with hs.Cluster(cpu_workers=2, gpus=0) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(kind, gpu_problem):
    """The two GPU workers share one GPU. Graphs use it only where it is named."""
    if kind == "gpu" and gpu_problem:
        pytest.skip(gpu_problem)
    with hs.Cluster(2, 0) if kind == "cpu" else hs.Cluster(1, [0, 0]) as cluster:
        yield cluster
