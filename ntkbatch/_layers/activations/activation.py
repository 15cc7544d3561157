"""Functions f applied to each entry of a Gaussian input.

For (u, v) jointly Gaussian with variances q1, q2 and covariance K, the NNGP and the NTK become

    K' = E[f(u) f(v)]        T' = T E[f'(u) f'(v)]
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments
from ntkbatch._core.arguments import Scalar
from ntkbatch._core.hints import stored
from ntkbatch._core.sameness import pin
from ntkbatch._layers.activations import arccosine
from ntkbatch._network.layer import Unary
from ntkbatch._network.state import KernelState, spread
from ntkbatch._program import ops
from ntkbatch._program.pair import Pair


class Activation(Unary):
    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        """E[f(u) f(v)] and E[f'(u) f'(v)]. The variances broadcast against `cov`."""
        raise NotImplementedError

    def _describe(self, k: KernelState, who: str) -> dict[str, Any]:
        if not k.is_gaussian:
            fix = "before it" if k.origin == "the input" else "between them"
            raise ValueError(
                f"{who} needs Gaussian input, but follows {k.origin}. Put a Dense or Conv {fix}."
            )
        return {"is_gaussian": False, "origin": who}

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


class Pointwise(Activation):
    """An activation whose one formula serves the reference rules and the fused stages alike."""

    @property
    def _power(self) -> int | None:
        """If there is one, the n with which scaling the input's kernel by s scales K' by s^n."""
        return None

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        """E[f(u) f(v)] and E[f'(u) f'(v)], shaped like `pair.cov`."""
        raise NotImplementedError

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        return self._expectations(Pair.of(cov, q1, q2))

    def _lower(self, k: KernelState) -> ops.Op | str:
        return ops.Pointwise(self)


class Rectifier(Activation):
    """f(x) = a min(x, 0) + b max(x, 0) = a x + (b - a) relu(x).

    With t the angle between u and v (Cho and Saul, 2009),

        E[f(u) f(v)]   = a b K + (a - b)^2 sqrt(q1 q2) (sin t + (pi - t) cos t) / (2 pi)
        E[f'(u) f'(v)] = a b   + (a - b)^2 (pi - t) / (2 pi)

    `do_stabilize` changes nothing: the product q1 q2, which could overflow, is never formed.
    """

    do_stabilize: bool

    def _slopes(self) -> tuple[Scalar, Scalar]:
        raise NotImplementedError

    def _forward(self, params: Any, x: Array) -> Array:
        a, b = self._slopes()
        return a * jnp.minimum(x, 0) + b * jnp.maximum(x, 0)

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        a, b = self._slopes()
        value, slope = arccosine.relu_moments(cov, q1, q2)
        return a * b * cov + (a - b) ** 2 * value, a * b + (a - b) ** 2 * slope

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.ABRelu(*self._slopes())


class ABRelu(Rectifier):
    """a min(x, 0) + b max(x, 0)."""

    _children = ("a", "b")
    a: Scalar
    b: Scalar

    def __init__(self, a: Scalar, b: Scalar, do_stabilize: bool = False) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.a, self.b


class Relu(Rectifier):
    """max(x, 0)."""

    def __init__(self, do_stabilize: bool = False) -> None:
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return 0.0, 1.0


class LeakyRelu(Rectifier):
    """alpha min(x, 0) + max(x, 0)."""

    _children = ("alpha",)
    alpha: Scalar

    def __init__(self, alpha: Scalar, do_stabilize: bool = False) -> None:
        self._set(alpha=arguments.scalar("alpha", alpha), do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.alpha, 1.0


class Abs(Rectifier):
    """The absolute value."""

    def __init__(self, do_stabilize: bool = False) -> None:
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return -1.0, 1.0


class Erf(Activation):
    """a erf(b x) + c.

    With s = sqrt((1 + 2 b^2 q1) (1 + 2 b^2 q2)) and z = 2 b^2 K / s (Williams, 1997),

        E[f(u) f(v)]   = (2 / pi) a^2 arcsin z + c^2
        E[f'(u) f'(v)] = (4 / pi) a^2 b^2 / (s sqrt(1 - z^2))
    """

    _children: ClassVar[tuple[str, ...]] = ("a", "b", "c")
    a: Scalar
    b: Scalar
    c: Scalar

    def __init__(self, a: Scalar = 1.0, b: Scalar = 1.0, c: Scalar = 0.0) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))
        self._set(c=arguments.scalar("c", c))

    def _forward(self, params: Any, x: Array) -> Array:
        return self.a * jax.scipy.special.erf(self.b * x) + self.c

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        gain = 2 * self.b**2
        e1, e2 = 1 / (1 + gain * q1), 1 / (1 + gain * q2)
        inverse = lax.rsqrt(1 + gain * q1) * lax.rsqrt(1 + gain * q2)  # 1 / s
        z = gain * cov * inverse
        # 1 - z^2 = (e1 + e2 - e1 e2) + gap. The gap is 0 for parallel inputs, where its rounding
        # error would swamp the first term if the variances are large.
        bound = (gain * q1 * e1) * (gain * q2 * e2)
        gap = bound - z * z
        gap = pin(gap, jnp.where(gap <= 2 * arccosine.tolerance(cov) * bound, 0, gap))
        root = jnp.sqrt(e1 + e2 - e1 * e2 + gap)
        scale = 2 / math.pi * self.a**2
        return scale * jnp.arctan2(z, root) + self.c**2, scale * gain * inverse / root

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.Erf(self.a, self.b, self.c)


class Sigmoid_like(Erf):
    """erf(x / 2.4020563531719796) / 2 + 1 / 2, which is near the logistic function."""

    _children = ()
    a, b, c = 0.5, 1 / 2.4020563531719796, 0.5

    def __init__(self) -> None:
        pass
