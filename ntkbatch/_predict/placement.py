"""Where a predictor's arrays lie, and whose they are."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._engine.jobs import transfer
from ntkbatch._predict import reports
from ntkbatch._runtime.devices import default_device

_Tree = TypeVar("_Tree")


def on_one_device(array: _Tree) -> _Tree | jax.Array:
    """A result that was left spread over a mesh, whole on this process's default device."""
    if not isinstance(array, jax.Array) or reports.is_traced(array) or compat.has_ambient_mesh():
        return array
    if len(array.sharding.device_set) == 1 and not array.committed:
        return array
    if array.devices() == {default_device()}:
        return array
    return jnp.asarray(np.asarray(transfer.to_host(array)))
