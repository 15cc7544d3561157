"""How many threads BLAS gets."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_LEAST_SHARED = 2e8
"""Products that take one core a few milliseconds."""
_lock = threading.RLock()


@contextlib.contextmanager
def for_work(products: float) -> Iterator[None]:
    """One, for little work. On a busy machine, threads wait for each other longer than it takes."""
    if products >= _LEAST_SHARED:
        yield
        return
    with _lock, _pools().limit(limits=1):  # The setting is the whole process's.
        yield


@functools.cache
def _pools() -> Any:
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController().select(user_api="blas")
