"""Agreement between the processes of `jax.distributed`. Each must make the same calls."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from ntkbatch._core import compat

_SLAB_BYTES = 2**24
Number = TypeVar("Number", int, float)


def gathered(values: np.ndarray) -> np.ndarray:
    """Every process's `values`, stacked. Sent as bytes, so that 64-bit types keep their width."""
    if jax.process_count() == 1:
        return values[None]
    from jax.experimental import multihost_utils

    with compat.outside_transforms():
        raw = multihost_utils.process_allgather(np.frombuffer(values.tobytes(), np.uint8))
    return np.ascontiguousarray(raw).view(values.dtype).reshape(-1, *values.shape)


def of_first(values: np.ndarray) -> np.ndarray:
    """Process 0's `values`, in every process. Processors of different kinds may round otherwise."""
    return gathered(values)[0]


def least(value: Number) -> Number:
    return gathered(np.asarray(value)).min().item()


def barrier() -> None:
    gathered(np.zeros(1, np.uint8))


@contextlib.contextmanager
def together(path: pathlib.Path) -> Iterator[None]:
    """A step that ends in every process at once, and fails in all if it fails in one."""
    try:
        yield
    except Exception:
        least(False)
        raise
    if not least(True):
        raise ValueError(f"Another process of this job could not use {path}. Its error says why.")


def merge_shares(array: np.ndarray) -> None:
    """Completes, in place, an array of which each process wrote its own entries over zeros."""
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, raw.size, _SLAB_BYTES):
        slab = raw[start : start + _SLAB_BYTES]
        slab[:] = np.bitwise_or.reduce(gathered(slab))
