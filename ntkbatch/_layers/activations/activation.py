"""Functions f applied to each entry of a Gaussian input.

For (u, v) jointly Gaussian with variances q1, q2 and covariance K, the NNGP and the NTK become

    K' = E[f(u) f(v)]        T' = T E[f'(u) f'(v)]
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arrays
from ntkbatch._core.hints import stored
from ntkbatch._core.sameness import pin
from ntkbatch._network.layer import Params
from ntkbatch._network.state import Changes, KernelState, Scaled, spread
from ntkbatch._network.unary import Unary
from ntkbatch._program import angles, ops
from ntkbatch._program.pair import Pair


class Activation(Unary):
    _retired = ("do_backprop",)

    def _function(self, x: Array) -> Array:
        raise NotImplementedError

    def _forward(self, params: Params, x: Array) -> Array:
        return self._function(arrays.as_inexact(x))

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        """E[f(u) f(v)] and E[f'(u) f'(v)]. The variances broadcast against `cov`."""
        raise NotImplementedError

    def _moments_by_gap(
        self, cov: Array, gap: Array, before: tuple[Array, Array], after: tuple[Array, Array]
    ) -> tuple[Array, Array, Array]:
        """The same at the angle of `gap`, and the outputs' gap. It is given the two variances
        `before` and `after` it."""
        raise NotImplementedError

    def _describe(self, k: KernelState, who: str) -> Changes:
        if not k.is_gaussian:
            fix = "before it" if k.origin == "the input" else "between them"
            raise ValueError(
                f"{who} needs Gaussian input, but follows {k.origin}. Put a Dense or Conv {fix}."
            )
        return {"is_gaussian": False, "origin": who, "has_means": True}

    def _rule(self, k: KernelState) -> KernelState:
        def moments(cov: Array, first: Array, second: Array, batch: bool) -> tuple[Array, Array]:
            sides = spread(first, second, batch=batch, spatial=not k.diagonal_spatial)
            # Unless they are stored, XLA repeats each layer's steps inside every later layer's.
            return jax.tree.map(stored, self._moments(cov, *sides))

        q1 = k.variances(k.cov1)
        q2 = q1 if k.cov2 is None else k.variances(k.cov2)
        nngp, slope = moments(k.pinned().nngp, q1, q2, True)
        return k.replace(
            nngp=nngp,
            ntk=None if k.ntk is None else k.ntk * slope,
            cov1=moments(k.cov1, q1, q1, not k.diagonal_batch)[0],
            cov2=None if k.cov2 is None else moments(k.cov2, q2, q2, not k.diagonal_batch)[0],
        )

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        """m(q) = E[f(u)], up to one sign for all, which no kernel shows.

        At covariance 0 the formula gives m(q1) m(q2). The q2 is the one whose m is largest.
        """

        def product(q1: Array, q2: Array) -> Array:
            return self._moments(jnp.zeros_like(q1), q1, jnp.broadcast_to(q2, q1.shape))[0]

        variances = [k.variances(k.cov1 if cov is None else cov) for cov in (k.cov1, k.cov2)]
        every = jnp.concatenate([jnp.zeros(1, k.nngp.dtype), *(q.ravel() for q in variances)])
        every = lax.stop_gradient(every)
        squares = product(every, every)
        chosen = every[jnp.argmax(jnp.where(jnp.isfinite(squares), squares, -1))][None]
        square = product(chosen, chosen)[0]
        largest = jnp.sqrt(jnp.where(square > 0, square, 1))

        def mean(q: Array) -> Array:
            m = product(q, chosen[0]) / largest
            # If f is odd, all of this is rounding error.
            m = jnp.where((square > 0) & (jnp.abs(m) <= 2 * largest), m, 0)
            return jnp.moveaxis(m[..., None], (0, -1), (k.batch_axis, k.channel_axis))

        return tuple(map(mean, variances))


class Pointwise(Activation):
    """An activation whose one formula serves the reference rules and the XLA backend alike."""

    @property
    def _power(self) -> int | None:
        """If there is one, the n with which scaling the input's kernel by s scales K' by s^n."""
        return None

    @property
    def _compiled(self) -> ops.Compiled | str:
        """Its form in the C++, if the library lists one of that name."""
        return ops.Compiled(type(self).__name__)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        """E[f(u) f(v)] and E[f'(u) f'(v)], shaped like `pair.cov`."""
        raise NotImplementedError

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        return self._expectations(Pair.of(cov, q1, q2))

    def _moments_by_gap(
        self, cov: Array, gap: Array, before: tuple[Array, Array], after: tuple[Array, Array]
    ) -> tuple[Array, Array, Array]:
        # A steep formula magnifies rounding, which would leave equal variables with a gap.
        same = angles.coincide(jnp.where(gap < jnp.finfo(gap.dtype).eps ** 2, 0, gap), *before)
        value, slope = self._expectations(Pair.of(cov, *before, jnp.where(same, 0, gap)))
        value = pin(value, jnp.where(same, jnp.maximum(*after), value))
        r1, r2 = map(angles.inverse_root, after)
        return value, slope, jnp.where(same, 0, angles.gap_from_cosine(value * r1 * r2))

    def _lower(self, k: KernelState) -> ops.Op | str:
        return ops.Pointwise(self)

    def _rescaled(self, item: Scaled, place: str) -> Scaled | None:
        if self._power is None:
            return None
        return item.holding(self._kernel(item.k, place), item.through(ops.Pointwise(self))[1])
