import pytest
from support.compiling import unoptimized


@pytest.fixture(autouse=True)
def compile_quickly():
    with unoptimized():
        yield
