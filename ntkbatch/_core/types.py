"""Names for the types that many parts of the package pass around."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
AnyArray: TypeAlias = jax.Array | np.ndarray
"""An array on a device or on the host."""
Scalar: TypeAlias = float | jax.Array
"""A hyperparameter, which may be traced."""
PyTree: TypeAlias = Any
"""Nested containers of any kind, for which Python has no closer type."""


# JAX defines the next two in C++, where a type checker cannot see them.


class Device(Protocol):
    """A `jax.Device`."""

    id: int
    platform: str
    device_kind: str

    def memory_stats(self) -> dict[str, int] | None: ...


class TreeDef(Protocol):
    """A `jax.tree_util.PyTreeDef`."""

    num_leaves: int

    def __hash__(self) -> int: ...

    def unflatten(self, leaves: Iterable[object]) -> PyTree: ...

    def flatten_up_to(self, tree: object) -> list[PyTree]: ...

    def children(self) -> list["TreeDef"]: ...
