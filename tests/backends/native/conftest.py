import jax
import pytest

from ntkbatch._backends.native import library


@pytest.fixture(autouse=True)
def on_cpu():
    loaded = library.load()
    if isinstance(loaded, str):
        pytest.fail(loaded)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


@pytest.fixture
def instruction_sets(monkeypatch):
    """Forces, in turn, each instruction set that this processor runs."""

    def each():
        for name in library.require().instruction_sets:
            monkeypatch.setenv("NTKBATCH_INSTRUCTION_SET", name)
            yield name

    return each
