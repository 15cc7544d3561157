import pytest
from support import emulator


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with emulator.a_gpu():
        yield
