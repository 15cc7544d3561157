"""LayerNorm and Dropout."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments, covariance, symbolic
from ntkbatch._core.sameness import pin
from ntkbatch._core.spelling import suggestion
from ntkbatch._core.types import Scalar, Shape
from ntkbatch._network import input_state, masks
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import (
    Changes,
    KernelState,
    Keywords,
    Scaled,
    at_equal_positions,
)
from ntkbatch._network.unary import Axial, Unary
from ntkbatch._program import ops, units

_MODES = ("train", "test")
# How far rounding can take a constant's kernel from the product of its means, in units of eps.
_ROUNDING = 8


class LayerNorm(Axial):
    """Gives the visible entries along `axis` mean 0 and variance 1.

    With q the variance averaged over those axes, K and T are divided by
    sqrt((q1 + eps) (q2 + eps)). If the input's mean m along them doesn't vanish, as that of the
    data or of an activation doesn't, K and q are first those of the input less m.

    Args:
        axis: One axis or several. A kernel needs the channel axis among them.
        eps: Added to the variance.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that counts channels.

    Returns:
        A layer with no params.

    Example:
        >>> print(stax.LayerNorm().apply_fn((), np.array([[1.0, 5.0]])))
        [[-1.  1.]]
    """

    _forgets_scale = _keeps_means = True
    axis: tuple[int, ...]
    eps: float

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        eps: float = 1e-12,
        batch_axis: int = 0,
        channel_axis: int = -1,
    ) -> None:
        self._set(axis=arguments.integers("axis", axis), eps=float(arguments.scalar("eps", eps)))
        if self.eps < 0:
            raise ValueError(f"`eps` must not be negative, but is {eps}.")
        self._set_axes(batch_axis, channel_axis)

    def _requirements(self) -> Requirements:
        return Requirements(self.batch_axis, self.channel_axis, None, centres=True)

    def _axes(self, ndim: int, who: str) -> list[int]:
        if not all(-ndim <= axis < ndim for axis in self.axis):
            raise ValueError(f"{who} has axis={self.axis}, but its input has {ndim} axes.")
        return sorted({axis % ndim for axis in self.axis})

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        axes = self._axes(x.ndim, who)
        centred = x - masks.visible_mean(x, mask, axes, keepdims=True)
        squares = centred**2 if mask is None else jnp.where(mask, 0, centred**2)
        return centred / jnp.sqrt(self.eps + masks.visible_mean(squares, mask, axes, keepdims=True))

    def _describe(self, k: KernelState, who: str) -> Changes:
        axes = self._axes(len(k.shape1), who)
        if not (k.has_mean_zero or k.has_means):
            raise NotImplementedError(
                f"{who} needs the mean of its input, which no kernel holds, and which is unknown "
                f"after the layers since {k.origin}. Put a Dense or Conv before it."
            )
        if k.channel_axis not in axes:
            raise ValueError(
                f"{who} has axis={self.axis}, but has a kernel only if it normalizes over the "
                f"channels. Add {k.channel_axis} to `axis`."
            )
        if k.batch_axis in axes:
            k.context.obstacle = f"{who} normalizes over the batch axis"
        if not k.has_mean_zero:
            k.context.needs_means = True
        return {}

    def _centred(self, k: KernelState) -> KernelState:
        """The state once the mean along the axes is subtracted.

        K is the kernel of the outputs' expected values plus that of their deviations from those.
        In the limit the deviations average to zero, so only the first part changes, and T doesn't.
        """
        if k.has_mean_zero:
            return k
        axes = self._axes(len(k.shape1), k.who)

        def shifted(mean: Array, mask: Array | None) -> Array:
            # The second pass leaves exact zeros of equal values, where the first leaves rounding.
            for _ in range(2):
                mean = mean - masks.visible_mean(mean, mask, axes, keepdims=True)
                mean = mean if mask is None else jnp.where(mask, 0, mean)
            return mean

        def kernel_of(first: Array, second: Array) -> KernelState:
            x1, x2 = (input_state.channels_last(x, k) for x in (first, second))
            return input_state.from_arrays(k, x1, x2, ntk=False)

        means = tuple(shifted(*each) for each in k.each_set())
        before, after, changes = kernel_of(*k.means), kernel_of(*means), {}
        for name in ("nngp", "cov1", "cov2")[: 2 if k.cov2 is None else 3]:
            total, known, changes[name] = (getattr(state, name) for state in (k, before, after))
            if not k.is_fixed:
                rest, rounding = total - known, _ROUNDING * jnp.finfo(total.dtype).eps
                changes[name] += pin(rest, jnp.where(abs(rest) < rounding * abs(known), 0, rest))
        return k.replace(**changes, means=means)

    def _factors(self, k: KernelState) -> list[Array]:
        """For each set of a centred state, 1 / sqrt(q + eps), with one channel."""
        axes = self._axes(len(k.shape1), k.who)

        def factor(cov: Array, mask: Array | None, shape: Shape) -> Array:
            q = jnp.moveaxis(k.variances(cov)[..., None], (0, -1), (k.batch_axis, k.channel_axis))
            q = q.mean(axes, keepdims=True)
            if mask is not None:
                shown = ~covariance.full_mask(mask, shape, k.channel_axis)
                share = shown.mean(axes, q.dtype, keepdims=True)
                q /= jnp.where(share > 0, share, 1)
            q += self.eps
            return jnp.where(q > 0, lax.rsqrt(jnp.where(q > 0, q, 1)), 0)

        first = factor(k.cov1, k.mask1, k.shape1)
        return [first, first if k.cov2 is None else factor(k.cov2, k.mask2, k.shape2)]

    def _rule(self, k: KernelState) -> KernelState:
        k = self._centred(k)
        factors, changes = self._factors(k), {}
        for m in covariance.matrices(k):
            left, right = (
                covariance.on_side(m, side, factors[which], k.channel_axis)
                for side, which in enumerate(m.sets)
            )
            changes[m.name] = m.value * left * right
        result = k.replace(**changes)
        mixes = k.batch_axis in self._axes(len(k.shape1), k.who)
        return result.with_examples_mixed() if mixes else result

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        k = self._centred(k)
        return tuple(map(jnp.multiply, k.means, self._factors(k)))

    def _lower(self, k: KernelState) -> ops.Op | str:
        others = {*self._axes(len(k.shape1), k.who)} - {k.channel_axis}
        if not k.has_mean_zero:
            return "has a fused form only for an input of mean zero, as after Dense or Conv"
        if others and others != {*covariance.spatial_axes(k)}:
            return "has a fused form only over the channels, alone or with all positions"
        return ops.Normalize(math.sqrt(self.eps), over_positions=bool(others))

    def _rescaled(self, item: Scaled, place: str) -> Scaled:
        if item.k.is_dry:
            return item.holding(self._kernel(item.k, place))
        eps = jnp.asarray(self.eps, item.k.nngp.dtype)
        unit = jnp.maximum(item.unit, jnp.zeros_like(eps))
        eps = jnp.maximum(units.times(eps, -2 * unit), jnp.minimum(eps, jnp.finfo(eps.dtype).tiny))
        return item.holding(self._replace(eps=eps)._kernel(item.in_unit(unit), place))


class Dropout(Unary):
    """Keeps each entry with probability `rate`, and divides those it keeps by `rate`.

    The covariance of an output with itself is divided by `rate`, and no other changes. Example i
    of x1 and example i of x2 have the same output only if the two sets are equal as a whole.

    Args:
        rate: The probability of keeping an entry, in (0, 1].
        mode: "train", or "test" for the identity.

    Returns:
        A layer with no params, whose `apply_fn` needs `rng=` to train.

    Example:
        >>> net = stax.serial(stax.Dense(1), stax.Dropout(0.5))
        >>> print(net.kernel_fn(np.ones((2, 1)), None, "nngp"))
        [[2. 1.]
         [1. 2.]]
    """

    _is_homogeneous = _keeps_means = True
    _children = ("rate",)
    rate: Scalar
    mode: str

    def __init__(self, rate: Scalar, mode: str = "train") -> None:
        if mode not in _MODES:
            raise ValueError(f"{mode!r} is not a mode. {suggestion(str(mode), _MODES)}")
        self._set(rate=arguments.scalar("rate", rate), mode=mode)
        if not isinstance(self.rate, jax.core.Tracer) and not 0 < self.rate <= 1:
            raise ValueError(
                f"`rate` is the probability of keeping an entry, so it must be in (0, 1], but is "
                f"{rate}."
            )

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        if self.mode == "test":
            return x
        if options.get("rng") is None:
            raise ValueError(f"{who} needs a random key. Call `apply_fn(params, x, rng=key)`.")
        return jnp.where(jax.random.bernoulli(options["rng"], self.rate, x.shape), x / self.rate, 0)

    def _describe(self, k: KernelState, who: str) -> Changes:
        if self.mode == "test":
            return {}
        k.context.compares_sets = True
        return {"is_gaussian": False, "centred": k.has_mean_zero, "is_fixed": False, "origin": who}

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        return k.means

    def _rule(self, k: KernelState) -> KernelState:
        if self.mode == "test":
            return k
        n1, n2 = k.nngp.shape[:2]
        equal_sets = k.x1_is_x2 if symbolic.may_equal([n1], [n2]) and k.is_square else None
        changes = {}
        for m in covariance.matrices(k):
            between = m.sets == (0, 1)
            if between and equal_sets is None:
                continue
            lead = 2 if between or not k.diagonal_batch else 1
            own = at_equal_positions(
                m.value, 0 if k.diagonal_spatial else (m.value.ndim - lead) // 2
            )
            if lead == 2:
                rows, columns = (lax.broadcasted_iota(int, m.value.shape, i) for i in (0, 1))
                own &= rows == columns
            own = own & equal_sets if between and equal_sets is not None else own
            changes[m.name] = jnp.where(own, m.value / self.rate, m.value)
        # Two copies of an example lose different entries, and so are identical no more.
        same = k.same & jnp.eye(n1, n2, dtype=bool) & (False if equal_sets is None else equal_sets)
        return k.replace(**changes, same=same)

    def _lower(self, k: KernelState) -> ops.Program | str:
        return () if self.mode == "test" else (ops.Dropout(self.rate),)
