import gc
import pathlib

import hypothesis
import jax
import pytest
from hypothesis.internal.conjecture import providers
from support import compiling

from ntkbatch._core import compat

compiling.prepare(device_count=8)  # The mesh tests need several devices.
gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# It would also draw the literals of our imported modules, which depend on the order of the tests.
providers.is_local_module_file = lambda path: False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The cases in slow.txt take several seconds each, and run with the thorough ones."""
    slow = set(pathlib.Path(__file__).with_name("slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """What earlier tests left in JAX's caches is most of the heap, and need not be walked again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def x64():
    with compat.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs the test in both precisions."""
    with compat.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def at_any_age():
    """Newer JAX refuses a program that is over six months old, unless it is told not to."""
    flag = "jax_export_deserialize_expired_versions"
    known = flag in jax.config.values
    if known:
        jax.config.update(flag, True)
    yield
    if known:
        jax.config.update(flag, False)
