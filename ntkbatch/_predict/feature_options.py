"""The arguments of `fit` and `search` that go with solver="features", checked."""

import operator
from typing import Any

import jax
import numpy as np

from ntkbatch._engine.tiler import Tiler
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._predict.kernels.feature_stream import FeatureOptions
from ntkbatch._predict.ridge import UNSET_DIAG_REG
from ntkbatch._predict.solvers.features import Features
from ntkbatch._predict.solvers.protocol import Solver

_DEFAULT_RANK = 2048
_EXACT = 'Leave it out, or use solver="auto".'


def checked(
    allowed: list[type[Solver]],
    tiler: Tiler,
    rank: Any,
    key: Any,
    diag_reg: object,
    keywords: dict[str, object],
) -> tuple[FeatureOptions | None, dict[str, object]]:
    """The options, if that is the solver, and the keywords for the kernel function.

    With another solver, a function that is not a network's gets `rank` and `key` as its own.
    """
    is_network = isinstance(tiler.function, KernelFn)
    if Features not in allowed:
        given = {name: x for name, x in (("rank", rank), ("key", key)) if x is not None}
        if given and is_network:
            raise ValueError(
                f'`{next(iter(given))}` goes with solver="features", which is an approximation '
                "and so is never chosen for you. Ask for it, or leave this out."
            )
        return None, keywords | given
    if not is_network:
        raise TypeError(
            'solver="features" needs the `kernel_fn` of a `stax` network, whose layers it reads. '
            'For any other function, use solver="auto".'
        )
    if tiler.out is not None:
        raise ValueError(f'solver="features" computes no kernel that `out` could keep. {_EXACT}')
    if unknown := sorted((tiler.keywords | keywords).keys() - {"get"}):
        raise ValueError(f'solver="features" does not take `{unknown[0]}`. {_EXACT}')
    return FeatureOptions(_checked_rank(rank), _key_data(key), diag_reg is UNSET_DIAG_REG), keywords


def _checked_rank(rank: Any) -> int:
    try:
        count = _DEFAULT_RANK if rank is None else operator.index(rank)
    except TypeError:
        raise TypeError(f"`rank` must be an integer, such as 2048, not {rank!r}.") from None
    if count < 1:
        raise ValueError(f"`rank` must be at least 1, but is {count}.")
    return count


def _key_data(key: Any) -> int | tuple[int, ...]:
    if key is None or isinstance(key, int | np.integer):
        return int(key or 0)
    try:
        data = np.asarray(jax.random.key_data(key))
    except TypeError:
        data = np.zeros(())
    if data.ndim != 1:
        raise TypeError("`key` must be one random key, such as `jax.random.key(0)`, or an integer.")
    return tuple(data.tolist())
