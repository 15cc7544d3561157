"""The kernel of a block of pairs, between two operations."""

from collections.abc import Callable

import jax
from jax import lax

from ntkbatch._core.node import Node
from ntkbatch._core.types import Shape
from ntkbatch._program import angles


class BlockState(Node):
    """Arrays over pairs are (n1, n2, P, P) for P positions if "full", and else (n1, n2, P)."""

    _children = ("nngp", "ntk", "gap", "q", "same", "masks", "diagonal")
    nngp: jax.Array
    ntk: jax.Array | None
    gap: jax.Array
    """1 - nngp / sqrt(q1 q2), with a small relative error. It carries no derivative."""
    q: jax.Array
    """The variances of the first and then the second examples, (n1 + n2, P).

    For one example paired with itself they are (1, P).
    """
    same: jax.Array | None
    """Whether the examples are equal, (n1, n2). None unless an activation follows a pool."""
    masks: jax.Array | None
    """The channels that `ops.Mask` reads, (n1 + n2, channels, P), if the program has one."""
    diagonal: jax.Array | None
    """Which pairs are (i, i), (n1, n2). None for a lone example, and without Dropout."""
    spatial: Shape
    on_cpu: bool

    def __init__(self, **fields: object) -> None:
        self._set(**{"masks": None, "diagonal": None, **fields})

    def replace(self, **fields: object) -> "BlockState":
        return BlockState(**{**self.__dict__, **fields})

    @property
    def axes(self) -> int:
        """The number of axes of positions in an array over pairs."""
        return self.nngp.ndim - 2

    def spread(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An array shaped like `q`, as values of the first and of the second of each pair."""
        return spread(values, self.nngp.shape)

    def moved(self, move: Callable[[jax.Array, int], jax.Array], spatial: Shape) -> "BlockState":
        """Applies `move(array, its number of axes of positions)` to every array."""
        nngp, ntk, gap = jax.tree.map(lambda a: move(a, self.axes), (self.nngp, self.ntk, self.gap))
        return self.replace(nngp=nngp, ntk=ntk, gap=gap, q=move(self.q, 1), spatial=spatial)

    def with_fresh_gap(self) -> "BlockState":
        """This state with the gap read off the NNGP, after a step that has no rule for it."""
        r1, r2 = self.spread(angles.inverse_root(self.q))
        return self.replace(gap=angles.gap_from_cosine(self.nngp * r1 * r2))

    def at_equal_positions(self) -> "BlockState":
        """This state without the covariances of different positions."""
        return self.moved(lambda a, axes: diagonal(a) if axes == 2 else a, self.spatial)


def spread(values: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Broadcasts (n1 + n2, P) to an array over pairs, once for each side."""
    first = lax.slice_in_dim(values, 0, shape[0])
    second = lax.slice_in_dim(values, values.shape[0] - shape[1], values.shape[0])
    return (
        lax.broadcast_in_dim(first, shape, (0, 2)),
        lax.broadcast_in_dim(second, shape, (1, len(shape) - 1)),
    )


def diagonal(array: jax.Array) -> jax.Array:
    """(n1, n2, P, P) to (n1, n2, P)."""
    n1, n2, positions, _ = array.shape
    return lax.slice_in_dim(array.reshape(n1, n2, -1), 0, positions**2, positions + 1, axis=2)
