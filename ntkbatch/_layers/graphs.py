"""Sums over a graph's edges (Du et al., arXiv:1905.13192)."""

import enum
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments, covariance
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._network import input_state
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import ALL_PAIRS, Requirements
from ntkbatch._network.state import Changes, KernelState, Keywords
from ntkbatch._network.static_function import StaticFunction
from ntkbatch._network.unary import Axial


class AggregateImplementation(enum.Enum):
    """How `Aggregate` reads its pattern: as an adjacency array, or as a list of edges.

    Example:
        >>> stax.Aggregate(implementation=stax.AggregateImplementation.SPARSE)
        Aggregate(implementation='SPARSE')
    """

    DENSE = "DENSE"
    SPARSE = "SPARSE"


def _as_given(pattern: AnyArray) -> AnyArray:
    return pattern


class Aggregate(Axial):
    """Gives each node the sum of the nodes that have an edge to it: K' = A1^T K A2.

    Each example has its own graph. `apply_fn` takes them as `pattern=A`, and `kernel_fn` as
    `pattern=(A1, A2)`. Without a pattern this is the identity.

    Args:
        aggregate_axis: The spatial axes that count nodes. None means all. The pattern has them in
            the input's order.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that counts channels.
        to_dense: Under "DENSE", turns a pattern that is stored in another form into A.
        implementation: "DENSE": A is `(n, *nodes, *nodes)`, the weight of the edge from the first
            node to the second. "SPARSE": A holds integers, (n, edges, node axes, 2), with a source
            and a target on the last axis; one node axis may be left out; an edge with a negative
            entry is padding.

    Returns:
        A layer with no params, whose output has the shape of its input.

    Example:
        >>> nodes, edges = np.array([[[1.0], [2.0]]]), np.array([[[1.0, 1.0], [0.0, 1.0]]])
        >>> print(stax.Aggregate().apply_fn((), nodes, pattern=edges).ravel())
        [1. 3.]
    """

    _reads_mask = True
    aggregate_axis: tuple[int, ...] | None
    to_dense: Callable[..., AnyArray]
    implementation: str

    def __init__(
        self,
        aggregate_axis: int | Sequence[int] | None = None,
        batch_axis: int = 0,
        channel_axis: int = -1,
        to_dense: Callable[..., AnyArray] | None = _as_given,
        implementation: str | AggregateImplementation = "DENSE",
    ) -> None:
        name = arguments.choice("implementation", implementation, AggregateImplementation)
        axes = aggregate_axis
        self._set(
            aggregate_axis=None if axes is None else arguments.integers("aggregate_axis", axes),
            to_dense=_as_given
            if to_dense in (None, _as_given) or name == "SPARSE"
            else StaticFunction(to_dense),
            implementation=name,
        )
        self._set_axes(batch_axis, channel_axis)

    def _requirements(self) -> Requirements:
        opaque = self.to_dense is not _as_given
        return Requirements(self.batch_axis, self.channel_axis, ALL_PAIRS, opaque=opaque)

    def _node_axes(self, ndim: int, who: str) -> list[int]:
        spatial = self._spatial_axes(ndim)
        if self.aggregate_axis is None:
            return spatial
        axes = [axis + ndim if axis < 0 else axis for axis in self.aggregate_axis]
        if len(set(axes) & set(spatial)) < len(axes):
            raise ValueError(
                f"{who} has aggregate_axis={self.aggregate_axis}, but its input's spatial axes are "
                f"{tuple(spatial)}. Name some of those, each once."
            )
        return sorted(axes)

    def _shape(self, shape: Shape, who: str) -> Shape:
        self._node_axes(len(shape), who)
        return shape

    def _graphs(self, pattern: object, shape: Shape, dtype: np.dtype, who: str) -> Array:
        """Weights, (n, nodes, nodes), or edges, (n, edges, 2), with the nodes numbered in a row."""
        n, nodes = shape[self.batch_axis], [shape[a] for a in self._node_axes(len(shape), who)]
        graphs, count = jnp.asarray(self.to_dense(pattern)), math.prod(nodes)
        if self.implementation == "DENSE":
            if graphs.shape != (n, *nodes, *nodes):
                raise ValueError(
                    f"{who} needs a pattern of shape {(n, *nodes, *nodes)}, but got "
                    f"{graphs.shape}. For a list of edges, use `implementation='SPARSE'`."
                )
            return graphs.reshape(n, count, count).astype(dtype)
        edges = graphs[:, :, None] if graphs.ndim == 3 else graphs
        if edges.shape[:1] + edges.shape[2:] != (n, len(nodes), 2) or edges.dtype.kind not in "iu":
            raise ValueError(
                f"{who} needs a pattern of integers, of shape ({n}, edges, {len(nodes)}, 2), but "
                f"got {graphs.dtype} of shape {graphs.shape}."
            )
        edges = edges.astype(jnp.int32)
        number = jnp.zeros((*edges.shape[:2], 2), jnp.int32)
        for i, size in enumerate(nodes):
            number = number * size + edges[:, :, i]
        sizes = jnp.array(nodes, jnp.int32).reshape(1, 1, -1, 1)
        padding, stray = (edges < 0).any((2, 3)), (edges >= sizes).any((2, 3))
        # Padding leads nowhere. An edge to a node that isn't there is marked, to give NaN.
        number = jnp.where(stray[..., None], jnp.array([[[count, 0]]], jnp.int32), number)
        return jnp.where(padding[..., None], jnp.array([[[0, count]]], jnp.int32), number)

    def _send(self, x: Array, graphs: Array, examples: int, nodes: list[int]) -> Array:
        """Sums along the edges, on the given axes of `x`."""
        front = range(1 + len(nodes))
        moved = jnp.moveaxis(x, [examples, *nodes], front)
        count = math.prod(moved.shape[1 : len(front)])
        flat = moved.reshape(moved.shape[0], count, math.prod(moved.shape[len(front) :]))
        if self.implementation == "DENSE":
            sums = jnp.einsum("nst,nsr->ntr", graphs, flat, precision=lax.Precision.HIGHEST)
        else:
            sums = jax.vmap(_along_edges)(flat, graphs)
        return jnp.moveaxis(sums.reshape(moved.shape), front, [examples, *nodes])

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        if options.get("pattern") is None:
            return x
        x = x.astype(jnp.result_type(x, 1.0))
        graphs = self._graphs(options["pattern"], x.shape, x.dtype, who)
        return self._send(x, graphs, self.batch_axis, self._node_axes(x.ndim, who))

    def _describe(self, k: KernelState, who: str) -> Changes:
        if _pair(k, who) and k.batch_axis:
            k.context.obstacle = f"the pattern and the input of {who} count examples on other axes"
        return {}

    def _rule(self, k: KernelState) -> KernelState:
        pair = _pair(k, k.who)
        if not pair:
            return k
        shapes, axes = (k.shape1, k.shape2), self._node_axes(len(k.shape1), k.who)
        graphs = [self._graphs(*one, k.nngp.dtype, k.who) for one in zip(pair, shapes, strict=True)]
        changes = {}
        for m in covariance.matrices(k):
            value = m.value
            for side, which in enumerate(m.sets):
                nodes = [m.where[axis][side] for axis in axes]
                value = self._send(value, graphs[which], m.where[k.batch_axis][side], nodes)
            changes[m.name] = value
        return k.replace(**changes, same=k.same & input_state.alike(*graphs))


def _along_edges(values: Array, edges: Array) -> Array:
    sent = values.at[edges[:, 0]].get(mode="fill", fill_value=jnp.nan)
    return jnp.zeros_like(values).at[edges[:, 1]].add(sent, mode="drop")


def _pair(k: KernelState, who: str) -> tuple[object, ...]:
    """The patterns for x1 and x2, or nothing."""
    pattern = k.context.keywords.get("pattern")
    if pattern is None:
        return ()
    if not isinstance(pattern, list | tuple) or len(pattern) != 2:
        raise ValueError(
            f"{who} needs the graphs of both sets. Pass `pattern=(A1, A2)`, or `pattern=(A, A)` "
            "if x2 is None."
        )
    if (pattern[0] is None) != (pattern[1] is None):
        raise NotImplementedError(
            f"{who} got a pattern for only one of x1 and x2. Pass `pattern=(A, A)` if x2 is None."
        )
    return () if pattern[0] is None else tuple(pattern)
