"""Two jointly Gaussian variables, and the quantities that activations' formulas are written in."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ntkbatch._core.sameness import pin
from ntkbatch._program import angles


class Damped(NamedTuple):
    """For a gain g, the parts of det(I + g Cov) = (cosine / r)^2. None exceeds 1 if g > 0."""

    u1: Array
    """1 / (1 + g q1)."""
    u2: Array
    v1: Array
    """1 - u1."""
    v2: Array
    r: Array
    """sqrt(u1 u2)."""
    z: Array
    """g K r."""
    cosine: Array
    """sqrt(1 - z^2)."""

    @property
    def arcsine(self) -> Array:
        return angles.arcsine(self.z, self.cosine)


class Pair(NamedTuple):
    """Centred (u, v) with covariance K, variances q1 and q2 that broadcast against it, and angle t.

    Values come from the gap, so nothing cancels at parallel inputs; derivatives come from the
    covariance. Where t is 0 or pi it has derivative 0. If a variance is zero, t is pi / 2.
    """

    cov: Array
    q1: Array
    q2: Array
    gap: Array
    """1 - cos t. It carries no derivative."""

    @classmethod
    def of(cls, cov: Array, q1: Array, q2: Array, gap: Array | None = None) -> "Pair":
        """`gap` may be a more exact value than the covariance gives."""
        r1, r2 = angles.inverse_root(q1), angles.inverse_root(q2)
        if gap is None:
            gap = jnp.where((cov == q1) & (cov == q2), 0, angles.gap_from_cosine(cov * r1 * r2))
        gap = jnp.where(angles.snapped(2 - gap, 2) == 0, 2, jnp.maximum(gap, 0))
        return cls(cov, q1, q2, jnp.where((r1 == 0) | (r2 == 0), 1, gap))

    @property
    def scale(self) -> Array:
        """sqrt(q1 q2)."""
        return angles.root(self.q1) * angles.root(self.q2)

    @property
    def cosine(self) -> Array:
        cosine = self.cov * _inverse_root(self.q1) * _inverse_root(self.q2)
        return pin(cosine, jnp.where(jnp.abs(cosine) < 0.5, cosine, 1 - self.gap))

    @property
    def sine(self) -> Array:
        square = self._sine_squared
        # Below this the rounding error of the tangents, divided by the sine, outweighs the slope.
        cusp = square < jnp.finfo(square.dtype).eps
        moving = jnp.where(cusp, 1, pin(1 - self.cosine**2, square))
        return pin(jnp.sqrt(moving), jnp.sqrt(square))

    @property
    def complement(self) -> Array:
        """pi / 2 - t, the arcsine of the correlation."""
        cosine, sine = self.cosine, self.sine
        cusp = sine * sine < jnp.finfo(sine.dtype).eps
        return angles.arcsine(jnp.where(cusp, lax.stop_gradient(cosine), cosine), sine)

    @property
    def determinant(self) -> Array:
        """q1 q2 - K^2."""
        product = self.q1 * self.q2
        return pin(product - self.cov**2, product * self._sine_squared)

    def distance(self, sign: int) -> Array:
        """E[(u - sign v)^2]."""
        s1, s2 = angles.root(self.q1), angles.root(self.q2)
        gap = self.gap if sign > 0 else 2 - self.gap
        return pin(self.q1 + self.q2 - 2 * sign * self.cov, (s1 - s2) ** 2 + 2 * s1 * s2 * gap)

    def damped(self, gain1: ArrayLike, gain2: ArrayLike | None = None) -> Damped:
        """With two positive gains, each variable has its own, and g is their geometric mean."""
        gain = gain1 if gain2 is None else jnp.sqrt(gain1 * gain2)
        h1, h2 = gain1 * self.q1, (gain1 if gain2 is None else gain2) * self.q2
        u1, u2 = 1 / (1 + h1), 1 / (1 + h2)
        v1, v2, r = h1 * u1, h2 * u2, jnp.sqrt(u1) * jnp.sqrt(u2)
        z = gain * self.cov * r
        square = pin(1 - z * z, u1 + v1 * (u2 + v2 * self._sine_squared))
        return Damped(u1, u2, v1, v2, r, z, jnp.sqrt(square))

    @property
    def _sine_squared(self) -> Array:
        return self.gap * (2 - self.gap)


def _inverse_root(q: Array) -> Array:
    return jnp.where(q <= 0, 0, lax.rsqrt(jnp.where(q <= 0, 1, q)))
