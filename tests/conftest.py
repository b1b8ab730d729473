import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hybridsched as hs

sys.path.append(str(Path(__file__).parents[1]))  # for benchmarks; last, so the installed copy wins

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
    return 2


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRIDSCHED_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
