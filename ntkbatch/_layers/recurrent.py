"""A recurrent layer (Alemohammad et al., arXiv:2006.10246; Yang, arXiv:2006.14548).

From h_0 = 0 the state is h_t = f(g_t), with g_t = W h_(t-1) + U x_t + b. Let X and T_X be the NNGP
and the NTK of the inputs, and V and V' the activation's two expectations. Between the step t of
one sequence and the step s of another, the NNGP K and the NTK T of the states are

    S[t, s] = W_std^2 K[t-1, s-1] + U_std^2 X[t, s] + b_std^2
    K[t, s] = V(S[t, s])
    T[t, s] = V'(S[t, s]) (S[t, s] + W_std^2 T[t-1, s-1] + U_std^2 T_X[t, s])

and both are zero if t or s is 0. All steps share their weights, so unequal times are correlated,
and a gradient meets another only after as many steps back. So two last states pair the steps
counted from the end, until the shorter sequence begins. A hidden step is as if it were not there.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments, compat, covariance, sameness
from ntkbatch._core.sameness import pin
from ntkbatch._core.types import Scalar, Shape
from ntkbatch._layers.activations.activation import Activation
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import Bool, Diagonal, Requirements
from ntkbatch._network.rule import log_variance
from ntkbatch._network.state import Changes, Draw, KernelState, Keywords, spatial_diagonal
from ntkbatch._network.unary import Unary
from ntkbatch._program import angles

_Tree = TypeVar("_Tree")


class _Steps(NamedTuple):
    """What belongs to one sequence at each step, as (time, examples). Hidden steps come first."""

    time: Array
    """Where the step stood in the input."""
    shown: Array
    x: Array
    """The variance of the input."""
    g: Array
    """That of the activation's argument."""
    h: Array
    """That of the state."""
    inverse_x: Array
    """1 / sqrt(x)."""
    shares: tuple[Array, ...]
    """The square roots of the parts of `g` that the last state, the input and the bias give."""


class _Entries(NamedTuple):
    """The kernel between two steps."""

    nngp: Array
    ntk: Array | None
    gap: Array
    """1 - cos of their angle, which a rounded NNGP would lose. See docs/fusion.md."""


class RNN(Unary):
    """h_t = activation(W h_(t-1) + U x_t + b) from h_0 = 0, on inputs (batch, time, features).

    A step whose features are all hidden leaves the state as it is.

    Args:
        out_dim: The width of the finite network's state.
        activation: An activation layer, such as `stax.Relu()`.
        W_std: Standard deviation of the weights on the state, before the division by its width's
            square root.
        U_std: That of the weights on the input, likewise.
        b_std: That of the biases, or None for no biases.
        return_sequences: Whether to give every state, (batch, time, out_dim), or the last alone.

    Returns:
        A layer whose params are `(W, U, b)`, with None for `b` if `b_std` is.

    Example:
        >>> rnn = stax.RNN(64, stax.Relu(), W_std=2**0.5, U_std=2**0.5)
        >>> print(rnn.kernel_fn(np.ones((1, 5, 3)), None, "nngp").round(3))
        [[5.]]
    """

    _children = ("activation", "W_std", "U_std", "b_std")
    out_dim: int
    activation: Activation
    W_std: Scalar
    U_std: Scalar
    b_std: Scalar | None
    return_sequences: bool

    def __init__(
        self,
        out_dim: int,
        activation: Activation,
        W_std: Scalar = 1.0,
        U_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        *,
        return_sequences: bool = False,
    ) -> None:
        if not isinstance(activation, Activation):
            raise TypeError(
                f"`activation` must be one activation layer, such as stax.Relu(), but is "
                f"{activation!r}. For a function of your own, use stax.ElementwiseNumerical."
            )
        self._set(
            out_dim=arguments.positive("out_dim", out_dim),
            activation=activation,
            W_std=arguments.scalar("W_std", W_std),
            U_std=arguments.scalar("U_std", U_std),
            b_std=None if b_std is None else arguments.scalar("b_std", b_std),
            return_sequences=arguments.flag("return_sequences", return_sequences),
        )

    def _requirements(self) -> Requirements:
        diagonal = Diagonal(Bool.YES, Bool.NO if self.return_sequences else Bool.YES)
        opaque, centres = self.activation._opaque, not self.return_sequences
        return Requirements(0, -1, diagonal, opaque=opaque, centres=centres, skips_hidden=True)

    def _shape(self, shape: Shape, who: str) -> Shape:
        if len(shape) != 3:
            raise ValueError(
                f"{who} reads (batch, time, features), but its input has the shape {shape}. Give "
                "the data one axis of time, and an earlier RNN `return_sequences=True`."
            )
        return *shape[: 1 + self.return_sequences], self.out_dim

    def _mask(self, mask: Array, shape: Shape) -> Array:
        mask = mask.all(-1, keepdims=True)
        return mask if self.return_sequences else mask.all(1)

    def _params(self, rng: Array, shape: Shape) -> Params:
        keys, normal, width = jax.random.split(rng, 3), jax.random.normal, self.out_dim
        b = None if self.b_std is None else normal(keys[2], (1, width))
        return normal(keys[0], (width, width)), normal(keys[1], (shape[-1], width)), b

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        self._shape(x.shape, who)
        W, U, b = params
        assert W is not None and U is not None
        W = self.W_std * self.out_dim**-0.5 * W
        drive = jnp.swapaxes(x, 0, 1) @ (self.U_std * x.shape[-1] ** -0.5 * U)
        if b is not None and self.b_std is not None:
            drive += self.b_std * b[None]
        hidden = None if mask is None else jnp.broadcast_to(mask, x.shape).all(-1).T[..., None]

        def step(h: Array, each: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            new = self.activation._function(h @ W + each[0])
            h = new if each[1] is None else jnp.where(each[1], h, new)
            return h, h if self.return_sequences else None

        start = jnp.zeros(drive.shape[1:], jnp.result_type(drive, W))
        last, states = _scan(step, start, (drive, hidden), (self, W))
        return jnp.swapaxes(states, 0, 1) if self.return_sequences else last

    def _describe(self, k: KernelState, who: str) -> Changes:
        changes = self.activation._describe(k.replace(is_gaussian=True), who)
        k.context.needs_means |= self._reads_data(k)
        changes |= {"weights": frozenset([Draw(who)])}
        if self.return_sequences:
            return changes
        return changes | {"channel_axis": 1, "diagonal_spatial": False}

    def _gains(self) -> Iterator[float]:
        yield from (log_variance(self.b_std), -log_variance(self.b_std), log_variance(self.U_std))
        yield from self.activation._gains()

    def _reads_data(self, k: KernelState) -> bool:
        """Whether each step multiplies the data, so that no kernel with a time axis is held."""
        return k.is_fixed and not self.return_sequences

    def _rule(self, k: KernelState) -> KernelState:
        if k.mask1 is not None and k.diagonal_spatial and not self._reads_data(k):
            raise ValueError(
                f"{k.who} skips hidden steps, and so pairs unequal times, but its input has "
                "diagonal_spatial=True. Compute the input with `diagonal_spatial=False`."
            )
        k, sets = k.pinned(), self._each_set(k)
        changes: Changes = {}
        for m in covariance.matrices(k.replace(ntk=None)):
            ntk = k.ntk if m.name == "nngp" else None
            if self.return_sequences and not k.diagonal_spatial:
                kernels = self._all_times(k, m, ntk, sets)
            elif m.name != "nngp" and k.diagonal_batch:
                kernels = self._output(sets[m.sets[0]].h, sets[m.sets[0]]), None
            else:
                kernels = self._equal_times(k, m, ntk, sets)
            changes |= {m.name: kernels[0]} | ({} if ntk is None else {"ntk": kernels[1]})
        return k.replace(**changes)

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        first, second = (self._output(steps.g, steps) for steps in self._each_set(k))
        layout = {"diagonal_batch": True, "diagonal_spatial": True, "channel_axis": first.ndim}
        return self.activation._means(k.replace(cov1=first, cov2=second, **layout))

    def _output(self, values: Array, steps: _Steps) -> Array:
        """Values for each step and example, laid out as the outputs are."""
        if not self.return_sequences:
            return values[-1]
        return jnp.take_along_axis(values, jnp.argsort(steps.time, 0), 0).T

    def _each_set(self, k: KernelState) -> tuple[_Steps, _Steps]:
        def steps(which: int, cov: Array, mask: Array | None) -> _Steps:
            x = (k.means[which] ** 2).mean(-1) if self._reads_data(k) else k.variances(cov)
            if mask is None:
                time = lax.broadcasted_iota(jnp.int32, x.shape[::-1], 0)
                return self._steps(time, jnp.ones(time.shape, bool), x.T)
            shown = jnp.broadcast_to(~mask.all(-1), x.shape).T
            time = jnp.argsort(shown, 0, stable=True)
            return self._steps(time, *(jnp.take_along_axis(a, time, 0) for a in (shown, x.T)))

        first = steps(0, k.cov1, k.mask1)
        return first, first if k.cov2 is None else steps(1, k.cov2, k.mask2)

    def _variances(self) -> tuple[Scalar, Scalar, Scalar]:
        return self.W_std**2, self.U_std**2, 0.0 if self.b_std is None else self.b_std**2

    def _steps(self, time: Array, shown: Array, x: Array) -> _Steps:
        w_var, u_var, b_var = self._variances()

        def step(last: Array, each: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
            g = w_var * last + u_var * each[1] + b_var
            h = jnp.where(each[0], self.activation._moments(g, g, g)[0], 0)
            return h, (last, g, h)

        last, g, h = _scan(step, jnp.zeros_like(x[0]), (shown, x), self)[1]
        parts = lax.stop_gradient((w_var * last, u_var * x, jnp.full_like(x, b_var)))
        shares = tuple(angles.root(part) * angles.inverse_root(g) for part in parts)
        return _Steps(time, shown, x, g, h, angles.inverse_root(x), shares)

    def _advance(self, last: _Entries, x: _Entries, a: _Steps, b: _Steps) -> _Entries:
        """The module's formulas. All the arrays broadcast against each other."""
        w_var, u_var, b_var = self._variances()
        cov = w_var * last.nngp + u_var * x.nngp + b_var
        gap = a.shares[0] * b.shares[0] * last.gap + a.shares[1] * b.shares[1] * x.gap
        gap += 0.5 * sum(lax.square(e1 - e2) for e1, e2 in zip(a.shares, b.shares, strict=True))
        nngp, slope, gap = self.activation._moments_by_gap(cov, gap, (a.g, b.g), (a.h, b.h))
        shown, ntk = a.shown & b.shown, None
        if last.ntk is not None and x.ntk is not None:
            ntk = jnp.where(shown, slope * (cov + w_var * last.ntk + u_var * x.ntk), 0)
        return _Entries(jnp.where(shown, nngp, 0), ntk, gap)

    def _equal_times(
        self, k: KernelState, m: covariance.Matrix, ntk: Array | None, sets: tuple[_Steps, _Steps]
    ) -> tuple[Array, Array | None]:
        """The kernels of steps that are equally far from the end: the last ones, or all."""
        length = min(len(steps.time) for steps in sets)
        a, b = (_side(m, side, sets) for side in (0, 1))
        read: Callable[[Any, _Steps, _Steps], _Entries]
        if self._reads_data(k):
            inputs: object = tuple(_data(k.means[which], sets[which], k) for which in m.sets)
            read = functools.partial(_of_data, ntk=ntk)
        else:
            kernels = _in_order(k, m, ntk, sets)
            if not k.diagonal_spatial:
                ends = jax.tree.map(lambda x: x[..., -length:, -length:], kernels)
                kernels = jax.tree.map(lambda x: spatial_diagonal(x, 1), ends)
            inputs, read = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), kernels), _of_kernels

        def step(last: _Entries, each: tuple[Any, _Steps, _Steps]) -> tuple[_Entries, object]:
            new = self._advance(last, read(*each), *each[1:])
            return new, new[:2] if self.return_sequences else None

        steps = jax.tree.map(lambda x: x[-length:], (inputs, a, b))
        last, every = _scan(step, _zeros(m.value.shape[:2], m.value, ntk), steps, (self, ntk))
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), every) if every else last[:2]

    def _all_times(
        self, k: KernelState, m: covariance.Matrix, ntk: Array | None, sets: tuple[_Steps, _Steps]
    ) -> tuple[Array, Array | None]:
        """The kernels of all pairs of steps. Each pass pairs one t with every s."""
        a = jax.tree.map(lambda x: x[..., None], _side(m, 0, sets))
        b = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), _side(m, 1, sets))
        rows = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), _in_order(k, m, ntk, sets))

        def delayed(x: Array) -> Array:
            return jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], -1)

        def step(last: _Entries, each: tuple[Any, _Steps]) -> tuple[_Entries, object]:
            new = self._advance(jax.tree.map(delayed, last), _of_kernels(*each, b), each[1], b)
            return new, new[:2]

        every = _scan(step, _zeros(rows[0].shape[1:], m.value, ntk), (rows, a), (self, b))[1]
        every = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2), every)
        if k.mask1 is None:
            return every
        return _permuted(every, m, [jnp.argsort(steps.time, 0) for steps in sets])


def _scan(
    step: Callable[..., tuple[_Tree, Any]], start: _Tree, steps: object, read: object
) -> tuple[_Tree, Any]:
    """`lax.scan`, whose gradient keeps only the carries. `read` is what `step` closes over."""
    # Inside `shard_map`, a loop's carry must differ between devices wherever its inputs do.
    start = compat.vary_together(start, (steps, read))

    def body(carry: _Tree, each: object) -> tuple[_Tree, Any]:
        carry, output = step(carry, each)
        return compat.vary_together(carry, start), output

    return lax.scan(jax.checkpoint(body, prevent_cse=False), start, steps)


def _zeros(shape: Shape, like: Array, ntk: Array | None) -> _Entries:
    zeros = jnp.zeros(shape, like.dtype)
    return _Entries(zeros, None if ntk is None else zeros, zeros)


def _side(m: covariance.Matrix, side: int, sets: tuple[_Steps, _Steps]) -> _Steps:
    """The steps of one side of `m`, with its one or two batch axes after the time."""
    steps, (rows, columns) = sets[m.sets[side]], m.where[0]
    return steps if rows == columns else jax.tree.map(lambda x: jnp.expand_dims(x, 2 - side), steps)


def _in_order(
    k: KernelState, m: covariance.Matrix, ntk: Array | None, sets: tuple[_Steps, _Steps]
) -> tuple[Array, Array | None]:
    """`m` and `ntk`, with each sequence's hidden steps moved to its start."""
    kernels = m.value, None if ntk is None else jnp.broadcast_to(ntk, m.value.shape)
    return kernels if k.mask1 is None else _permuted(kernels, m, [steps.time for steps in sets])


def _permuted(kernels: _Tree, m: covariance.Matrix, orders: list[Array]) -> _Tree:
    """Arrays shaped like `m`, with the times of each set's examples taken in these orders."""

    def permuted(x: Array) -> Array:
        for side, which in enumerate(m.sets):
            order = covariance.on_side(m, side, orders[which].T[..., None], -1)
            x = jnp.take_along_axis(x, order, m.where[1][side])
        return x

    return jax.tree.map(permuted, kernels)


def _data(x: Array, steps: _Steps, k: KernelState) -> tuple[Array, ...]:
    """The features of each step and their hash, with the time first."""
    x = jnp.swapaxes(x, 0, 1)
    x = x if k.mask1 is None else jnp.take_along_axis(x, steps.time[..., None], 0)
    return x, *sameness.fingerprint(x)


def _of_data(data: Any, a: _Steps, b: _Steps, ntk: Array | None) -> _Entries:
    (x1, low1, high1), (x2, low2, high2) = data
    nngp = jnp.matmul(x1, x2.T, precision=lax.Precision.HIGHEST) / x1.shape[-1]
    # A matrix product rounds differently from place to place, so equal vectors copy their norm.
    equal = (low1[:, None] == low2[None]) & (high1[:, None] == high2[None])
    nngp = pin(nngp, jnp.where(equal, jnp.maximum(a.x, b.x), nngp))
    return _of_kernels((nngp, None if ntk is None else jnp.zeros((), nngp.dtype)), a, b)


def _of_kernels(kernels: tuple[Array, Array | None], a: _Steps, b: _Steps) -> _Entries:
    return _Entries(*kernels, angles.gap_from_cosine(kernels[0] * a.inverse_x * b.inverse_x))
