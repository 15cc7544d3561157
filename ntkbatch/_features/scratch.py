"""What compiled steps hold while they run. Their shapes don't tell: a formula may be a series."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ntkbatch._core import compat
from ntkbatch._core.types import PyTree
from ntkbatch._engine.planning.library_scratch import library_scratch
from ntkbatch._runtime import devices


def measured(jitted: Any, arguments: tuple[PyTree, ...], static: Hashable) -> int:
    """The bytes of `jitted(*arguments, static)`, beside its arguments and results."""
    leaves, tree = jax.tree.flatten(arguments)
    outlines = tuple(map(_outline, leaves))
    return _measured(jitted, tree, outlines, static, devices.default_device().platform)


def smaller(size: int, needed: int, room: int) -> int:
    """The next size to try, if this one needs too much."""
    return max(min(size * room // needed, 3 * size // 4), 1)


def _outline(leaf: Any) -> jax.ShapeDtypeStruct:
    is_weak = getattr(leaf, "weak_type", not hasattr(leaf, "dtype"))
    return jax.ShapeDtypeStruct(np.shape(leaf), jax.dtypes.result_type(leaf), weak_type=is_weak)


@functools.lru_cache(64)
def _measured(jitted: Any, tree: Any, outlines: Any, static: Hashable, platform: str) -> int:
    with compat.outside_transforms():
        program = jitted.lower(*jax.tree.unflatten(tree, outlines), static).compile()
    if (analysis := program.memory_analysis()) is None:
        return 0
    unseen = library_scratch(program.as_text() or "") if platform == "cpu" else 0
    return int(analysis.temp_size_in_bytes + unseen)
