"""The `kernel_fn` that a predictor is given: its options, and whether it takes a `get`."""

import inspect
import os
from collections.abc import Callable

import jax

from ntkbatch._engine.batch import batch, tiler_of
from ntkbatch._engine.tiler import Tiler


def tiler_with(
    kernel_fn: Callable[..., object],
    memory_limit: int | float | str | None,
    mesh: jax.sharding.Mesh | None,
    out: str | os.PathLike[str] | None,
    progress: bool | str,
) -> Tiler:
    """If `kernel_fn` is batched, its own options hold where these are the defaults."""
    given = tiler_of(kernel_fn)
    own = given.options
    batched = batch(
        given.kernel_fn,
        own.batch_size,
        own.device_count if mesh is None else -1,
        memory_limit=own.memory_limit if memory_limit is None else memory_limit,
        strategy=own.strategy,
        mesh=own.mesh if mesh is None else mesh,
        out=given.out if out is None else out,
        progress=own.progress if progress == "auto" and own.progress is not None else progress,
    )
    return tiler_of(batched)


def takes_get(function: Callable[..., object]) -> bool:
    """False if its signature shows that its third argument is not a kernel's name."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True
    try:
        name = list(signature.bind_partial(None, None, None).arguments)[-1]
    except TypeError:
        return False
    return name != "params" and not isinstance(signature.parameters[name].default, int | float)
