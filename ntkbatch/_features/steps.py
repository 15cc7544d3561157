"""The steps that a feature map is made of, and what each does to a block of examples.

Each position holds two vectors, with K = Phi Phi' and T = Psi Psi' between any two positions of any
two examples. A linear layer acts on them exactly. An activation is approximated (Williams and
Seeger, 2001): its kernel with some landmarks Z, times K'(Z, Z)^(-1/2), gives the new features.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ntkbatch._core.hints import at_run_time
from ntkbatch._core.node import Node
from ntkbatch._engine.batch import batch
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._program import angles, ops
from ntkbatch._program.pair import Pair


class Features(NamedTuple):
    """Those of some examples, each (examples, *spatial, width)."""

    nngp: Array
    ntk: Array | None = None
    lost: Array | None = None
    """The variance that `nngp` lacks, in one column. Without it every kernel would come out low."""

    @property
    def variance(self) -> Array:
        return _squares(self.nngp) if self.lost is None else _squares(self.nngp) + self.lost


class Step(Node):
    def __call__(self, state: Features) -> Features:
        raise NotImplementedError


Steps = tuple[Step, ...]


def run(steps: Sequence[Step], state: Features) -> Features:
    for step in steps:
        state = step(state)
    return state


class Read(Step):
    """From the examples, with their batch axis first: K = x1 . x2 / channels, and T = 0."""

    channel_axis: int
    ntk: bool

    def __init__(self, channel_axis: int, ntk: bool) -> None:
        self._set(channel_axis=channel_axis, ntk=ntk)

    def __call__(self, state: Features) -> Features:
        x = jnp.moveaxis(state.nngp, self.channel_axis, -1)
        return Features(x * x.shape[-1] ** -0.5, x[..., :0] if self.ntk else None)


class Scale(Step):
    """K' = w^2 K and T' = w^2 T + gain^2 K. None stands for a gain of zero."""

    _children = ("w", "gain")
    w: ArrayLike
    gain: ArrayLike | None

    def __init__(self, w: ArrayLike, gain: ArrayLike | None) -> None:
        self._set(w=w, gain=gain)

    def __call__(self, state: Features) -> Features:
        ntk = None if state.ntk is None else state.ntk * self.w
        if ntk is not None and self.gain is not None:
            ntk = jnp.concatenate([ntk, state.nngp * self.gain], -1)
        lost = None if state.lost is None else state.lost * self.w * self.w
        return Features(state.nngp * self.w, ntk, lost)


class Gather(Step):
    """Sums K and T over a window, by joining its features, and adds the squares of two biases."""

    _children = ("bias", "ntk_bias")
    window: ops.Window | None
    bias: ArrayLike | None
    ntk_bias: ArrayLike | None

    def __init__(
        self, window: ops.Window | None, bias: ArrayLike | None, ntk_bias: ArrayLike | None
    ) -> None:
        self._set(window=window, bias=bias, ntk_bias=ntk_bias)

    def __call__(self, state: Features) -> Features:
        def joined(array: Array, bias: ArrayLike | None) -> Array:
            parts = list(_taps(array, self.window))
            if bias is not None:
                parts.append(jnp.full((*parts[0].shape[:-1], 1), bias, array.dtype))
            return jnp.concatenate(parts, -1)

        return Features(
            joined(state.nngp, self.bias),
            None if state.ntk is None else joined(state.ntk, self.ntk_bias),
            None if state.lost is None else _total(_taps(state.lost, self.window)),
        )


class Pool(Step):
    """The mean over a window, or over all positions if there is none."""

    window: ops.Window | None
    normalize_edges: bool

    def __init__(self, window: ops.Window | None, normalize_edges: bool = False) -> None:
        self._set(window=window, normalize_edges=normalize_edges)

    def __call__(self, state: Features) -> Features:
        spatial, window = state.nngp.shape[1:-1], self.window
        counts = np.array(math.prod(window.shape if window else spatial))
        if window and self.normalize_edges and window.padding == "SAME":
            inside = map(window.taps_inside, range(len(spatial)), spatial)
            counts = functools.reduce(np.multiply.outer, inside)[None, ..., None]
        share = (1 / counts).astype(state.nngp.dtype)

        def mean(array: Array) -> Array:
            # XLA does not vectorize an activation that it has joined to a sum.
            array = at_run_time(array)
            if window is None:
                return array.sum(tuple(range(1, array.ndim - 1))) * share
            return _total(_taps(array, window)) * share

        state = jax.tree.map(mean, state)
        # What is lost at different positions is taken to be independent.
        return state._replace(lost=None if state.lost is None else state.lost * share)


class Flatten(Step):
    def __init__(self) -> None: ...

    def __call__(self, state: Features) -> Features:
        count, *spatial, _ = state.nngp.shape
        size = math.prod(spatial)
        nngp, ntk, lost = jax.tree.map(lambda a: a.reshape(count, size * a.shape[-1]), state)
        nngp, ntk = jax.tree.map(lambda a: a * size**-0.5, (nngp, ntk))
        return Features(nngp, ntk, None if lost is None else lost.mean(-1, keepdims=True))


class Normalize(Step):
    """As `ops.Normalize`, with `eps` for the square of its floor."""

    _children = ("eps",)
    eps: Array
    over_positions: bool

    def __init__(self, eps: Array, over_positions: bool) -> None:
        self._set(eps=eps, over_positions=over_positions)

    def __call__(self, state: Features) -> Features:
        q = state.variance
        q = self.eps + (q.mean(range(1, q.ndim), keepdims=True) if self.over_positions else q)
        return Scale(jnp.where(q <= 0, 0, lax.rsqrt(jnp.where(q <= 0, 1, q))), None)(state)


class Sum(Step):
    """Independent branches, whose features are joined."""

    _children = ("branches",)
    branches: tuple[Steps, ...]

    def __init__(self, branches: tuple[Steps, ...]) -> None:
        self._set(branches=branches)

    def __call__(self, state: Features) -> Features:
        return joined([run(branch, state) for branch in self.branches])


def joined(states: Sequence[Features]) -> Features:
    """The features of a sum."""
    nngp, ntk = jax.tree.map(lambda *a: jnp.concatenate(a, -1), *(s[:2] for s in states))
    lost = [s.lost for s in states if s.lost is not None]
    return Features(nngp, ntk, _total(lost) if lost else None)


class Mix(Step):
    """Leaves one set of features, in the place of K's: those of `weights` . (K, T)."""

    _children = ("weights",)
    weights: Array

    def __init__(self, weights: Array) -> None:
        self._set(weights=weights)

    def __call__(self, state: Features) -> Features:
        roots = jnp.sqrt(self.weights)
        parts = [part * roots[i] for i, part in enumerate(state[:2]) if part is not None]
        return Features(jnp.concatenate(parts, -1))


class Project(Step):
    """Multiplies the features by a matrix each, where it is not None."""

    _children: ClassVar[tuple[str, ...]] = ("nngp", "ntk")
    nngp: Array | None
    ntk: Array | None
    keeps_variance: bool
    """Whether `lost` takes up what the projection leaves out."""

    def __init__(self, nngp: Array | None, ntk: Array | None, keeps_variance: bool) -> None:
        self._set(nngp=nngp, ntk=ntk, keeps_variance=keeps_variance)

    def __call__(self, state: Features) -> Features:
        if self.ntk is not None and state.ntk is not None:
            state = state._replace(ntk=_product(state.ntk, self.ntk))
        if self.nngp is None:
            return state
        nngp = _product(state.nngp, self.nngp)
        return Features(nngp, state.ntk, _rest(state.variance, nngp, self.keeps_variance))


class Whiten(Project):
    """The `Project` after an `Activate`, whose `lost` holds the whole variance, if anything.

    An example's kernels with all landmarks are much alike, and the last features are the small
    differences of their large multiples. Rounding in that sum would drown them, so the part that
    is `common` to all examples goes around the product.
    """

    _children = ("nngp", "ntk", "common", "common_features")
    common: Array | None
    """A unit vector, as a column."""
    common_features: Array | None
    """Its product with `nngp`, as a row."""

    def __init__(
        self,
        nngp: Array,
        ntk: Array | None,
        keeps_variance: bool,
        common: Array | None = None,
        common_features: Array | None = None,
    ) -> None:
        super().__init__(nngp, ntk, keeps_variance)
        self._set(common=common, common_features=common_features)

    def __call__(self, state: Features) -> Features:
        nngp = self._whitened(state.nngp)
        ntk = jax.tree.map(_product, state.ntk, self.ntk)
        return Features(nngp, ntk, _rest(state.lost, nngp, self.keeps_variance))

    def _whitened(self, kernels: Array) -> Array:
        assert self.nngp is not None
        if self.common is None or self.common_features is None:
            return _product(kernels, self.nngp)
        share = _product(kernels, self.common)
        rest = kernels - _product(share, self.common.T)
        return _product(rest, self.nngp) + _product(share, self.common_features)


class Activate(Step):
    """An activation's kernels between each position and each landmark, which is a column.

    With `weights` it gives `weights` . (K', T') alone, as `Mix` does.
    """

    _children = ("op", "nngp", "ntk", "weights")
    op: ops.Op
    nngp: Array
    ntk: Array | None
    weights: Array | None

    def __init__(self, op: ops.Op, nngp: Array, ntk: Array | None, weights: Array | None) -> None:
        self._set(op=op, nngp=nngp, ntk=ntk, weights=weights)

    def __call__(self, state: Features) -> Features:
        shape = state.nngp.shape[:-1]
        state = jax.tree.map(lambda a: a.reshape(math.prod(shape), a.shape[-1]), state)
        q, own = at_run_time(state.variance), jnp.sum(self.nngp * self.nngp, 0, keepdims=True)
        cov, tangent = jax.tree.map(_product, state[:2], (self.nngp, self.ntk))
        nngp, ntk = self._kernels(cov, tangent, q, at_run_time(own))
        result = Features(nngp, ntk, _moments(self.op, q, q, q)[0])
        return jax.tree.map(lambda a: a.reshape(*shape, a.shape[-1]), result)

    def diagonal(self, state: Features) -> Features:
        """What it would give for each position if that were the only landmark."""
        q = _squares(state.nngp)
        return Features(*self._kernels(q, jax.tree.map(_squares, state.ntk), q, q))

    def _kernels(
        self, cov: Array, tangent: Array | None, q1: Array, q2: Array
    ) -> tuple[Array, Array | None]:
        nngp, slope = _moments(self.op, cov, q1, q2)
        ntk = None if tangent is None else tangent * slope
        if self.weights is None:
            return nngp, ntk
        return self.weights[0] * nngp + (0 if ntk is None else self.weights[1] * ntk), None


class Compare(Step):
    """The exact kernel between each example and each landmark, which is a whole example."""

    _children = ("kernel_fn", "landmarks")
    kernel_fn: KernelFn
    landmarks: Array
    get: str
    batch_axis: int
    memory_limit: int | None

    def __init__(self, kernel_fn: KernelFn, landmarks: Array, get: str, batch_axis: int) -> None:
        self._set(kernel_fn=kernel_fn, landmarks=landmarks, get=get, batch_axis=batch_axis)
        self._set(memory_limit=None)

    def __call__(self, state: Features) -> Features:
        x, z = (jnp.moveaxis(a, 0, self.batch_axis) for a in (state.nngp, self.landmarks))
        tiled = batch(self.kernel_fn, device_count=1, memory_limit=self.memory_limit)
        return Features(tiled(x, z, self.get, compute_dtype=x.dtype).astype(x.dtype))


def _moments(op: ops.Op, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
    """E[f(u) f(v)] and E[f'(u) f'(v)]."""
    if isinstance(op, ops.Pointwise):
        return op.rule._expectations(Pair.of(cov, q1, q2))
    assert isinstance(op, ops.ABRelu)
    a, b = jnp.asarray(op.a, cov.dtype), jnp.asarray(op.b, cov.dtype)
    mean, bend = (a * a + b * b) / 2, (a - b) ** 2 / (2 * np.pi)
    s1, s2, r1, r2 = (
        at_run_time(f(q)) for f in (angles.root, angles.inverse_root) for q in (q1, q2)
    )
    gap = jnp.minimum(angles.gap_from_cosine(cov * r1 * r2), 2)
    nngp, t, excess = angles.arc(cov, s1 * s2, gap, angles.angle(gap))
    return mean * nngp + bend * excess, mean - bend * t


def _taps(array: Array, window: ops.Window | None) -> Iterator[Array]:
    """For each entry of the window, what it covers at each of the window's stops."""
    if window is None:
        yield array
        return
    spatial = array.shape[1:-1]
    if window.padding != "VALID":
        margins = [(0, 0), *map(window.margins, range(len(spatial)), spatial), (0, 0)]
        mode = "wrap" if window.padding == "CIRCULAR" and array.size else "constant"
        array = at_run_time(jnp.pad(array, margins, mode))
    spans = [(window.places(i, n) - 1) * window.strides[i] + 1 for i, n in enumerate(spatial)]
    for start in itertools.product(*map(window.taps, range(len(spatial)))):
        end = len(array), *map(sum, zip(start, spans, strict=True)), array.shape[-1]
        yield lax.slice(array, (0, *start, 0), end, (1, *window.strides, 1))


def _total(terms: Iterator[Array] | Sequence[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def _squares(array: Array) -> Array:
    return jnp.sum(array * array, -1, keepdims=True)


def _product(array: Array, matrix: Array) -> Array:
    rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    product = lax.dot(rows, matrix, precision=lax.Precision.HIGHEST)
    return product.reshape(*array.shape[:-1], matrix.shape[1])


def _rest(variance: Array | None, features: Array, is_wanted: bool) -> Array | None:
    if variance is None or not is_wanted:
        return None
    return jnp.maximum(variance - _squares(features), 0)
