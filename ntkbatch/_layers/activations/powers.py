"""Polynomials, and the activations whose kernels depend on the angle and a power of the scale."""

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments
from ntkbatch._core.types import Scalar
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._network.state import KernelState
from ntkbatch._program import ops
from ntkbatch._program.pair import Pair


class Sign(Pointwise):
    """sign(x), whose kernel is 1 - 2 t / pi for an angle t. Its slope is 0, and so is its NTK.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Sign().apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [-1.  0.  1.]
    """

    _forgets_scale = True

    def __init__(self) -> None:
        pass

    @property
    def _power(self) -> int:
        return 0

    def _function(self, x: Array) -> Array:
        return jnp.sign(x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        return 2 / math.pi * pair.complement, jnp.zeros_like(pair.cov)


class OfDegree(Pointwise):
    """An activation whose kernel is homogeneous, of the degree that it is given."""

    degree: int

    def __init__(self, degree: int) -> None:
        self._set(degree=_degree(degree))

    @property
    def _power(self) -> int:
        return self.degree

    @property
    def _compiled(self) -> ops.Compiled:
        return ops.Compiled(type(self).__name__, self.degree)


class RectifiedMonomial(OfDegree):
    """x^degree where x >= 0, and 0 elsewhere.

    With E_n the kernel of degree n and t the angle (Cho and Saul, 2009), E_0 = (pi - t) / (2 pi),
    E_1 = K E_0 + sqrt(q1 q2) sin t / (2 pi), and

        E_(n+1) = (2 n + 1) K E_n + n^2 (q1 q2 - K^2) E_(n-1)
        E[f'(u) f'(v)] = n^2 E_(n-1)

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.RectifiedMonomial(2).apply_fn((), np.array([-2.0, 0.0, 3.0])).round(2))
        [0. 0. 9.]
    """

    @property
    def _compiled(self) -> ops.Compiled:
        return super()._compiled if self.degree else ops.Compiled("Heaviside")

    def _function(self, x: Array) -> Array:
        return (x >= 0) * x**self.degree

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        lower = 0.25 + pair.complement / (2 * math.pi)
        if self.degree == 0:
            # A variable of variance 0 passes the step always, not half of the time.
            value = lower * jnp.where(pair.q1 <= 0, 2, 1) * jnp.where(pair.q2 <= 0, 2, 1)
            return value, jnp.zeros_like(value)
        value = pair.cov * lower + pair.scale * pair.sine / (2 * math.pi)
        for n in range(1, self.degree):
            lower, value = value, (2 * n + 1) * pair.cov * value + n * n * pair.determinant * lower
        return value, self.degree**2 * lower

    def _lower(self, k: KernelState) -> ops.Op | str:
        return ops.ABRelu(0.0, 1.0) if self.degree == 1 else super()._lower(k)


class ExpNormalized(Pointwise):
    """The kernel sqrt(q1 q2) exp(gamma (cos t + shift)), which has no finite form.

    It is from Shankar et al. (2020), "Neural Kernels Without Tangents" (arXiv:2003.02237).
    `do_clip` changes nothing: the cosine never leaves [-1, 1].

    Returns:
        An activation layer that has only a `kernel_fn`.

    Example:
        >>> net = stax.serial(stax.Dense(1), stax.ExpNormalized())
        >>> print(f"{net.kernel_fn(np.eye(2), None, 'nngp')[0, 1]:.3f}")
        0.184
    """

    _children = ("gamma", "shift")
    gamma: Scalar
    shift: Scalar
    do_clip: bool

    def __init__(self, gamma: Scalar = 1, shift: Scalar = -1, do_clip: bool = False) -> None:
        self._set(gamma=arguments.scalar("gamma", gamma), shift=arguments.scalar("shift", shift))
        self._set(do_clip=bool(do_clip))

    @property
    def _power(self) -> int:
        return 1

    def _function(self, x: Array) -> Array:
        raise NotImplementedError(
            "ExpNormalized is a kernel that no elementwise function has, so it has no `apply_fn`. "
            "Use its `kernel_fn`, or another activation in the finite network."
        )

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        decay = jnp.exp(self.gamma * (pair.cosine + self.shift))
        return pair.scale * decay, self.gamma * decay


class Polynomial(Pointwise):
    """coef[0] + coef[1] x + ... + coef[n] x^n.

    With m_k(q) the mean of the k-th derivative at variance q, Price's theorem gives

        E[f(u) f(v)] = sum over k of  m_k(q1) m_k(q2) K^k / k!

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Polynomial([1.0, 0.0, 2.0]).apply_fn((), np.array([-2.0, 0.0, 1.0])))
        [9. 1. 3.]
    """

    _children = ("coef",)
    coef: tuple[Scalar, ...]

    def __init__(self, coef: Sequence[Scalar]) -> None:
        if not isinstance(coef, Iterable) or getattr(coef, "ndim", 1) != 1:
            raise TypeError(
                f"`coef` must be a sequence of numbers, from the constant up, but is {coef!r}."
            )
        self._set(coef=tuple(arguments.scalar(f"coef[{i}]", c) for i, c in enumerate(coef)))

    @property
    def _compiled(self) -> ops.Compiled:
        terms = max(len(self.coef), 1)
        return ops.Compiled("Polynomial", terms - 1, columns=terms)

    def _function(self, x: Array) -> Array:
        return _horner(self.coef, x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        return _polynomial_expectations(dict(enumerate(self.coef)), pair)


class Monomial(OfDegree):
    """x^degree.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Monomial(3).apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [-8.  0.  1.]
    """

    def _function(self, x: Array) -> Array:
        return x**self.degree

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        return _polynomial_expectations({self.degree: 1.0}, pair)


class Hermite(OfDegree):
    """The Hermite polynomial He_degree(x) / sqrt(degree!), for inputs of variance 1.

    Its kernel is taken to be K^degree, which is the finite network's only at that variance.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Hermite(1).apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [-2.  0.  1.]
    """

    def __init__(self, degree: int) -> None:
        super().__init__(degree)
        if self.degree > 1:
            warnings.warn(
                "Hermite's kernel is right only for inputs of variance 1. Put a LayerNorm before "
                "it, or use Polynomial, whose kernel is right at any variance.",
                stacklevel=3,
            )

    def _function(self, x: Array) -> Array:
        lower, value = jnp.zeros_like(x), jnp.ones_like(x)
        for n in range(self.degree):
            lower, value = value, (x * value - math.sqrt(n) * lower) / math.sqrt(n + 1)
        return value

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        return pair.cov**self.degree, self.degree * pair.cov ** max(self.degree - 1, 0)


def _polynomial_expectations(coef: dict[int, Scalar], pair: Pair) -> tuple[Array, Array]:
    """For the polynomial with these coefficients, by power."""

    def mean_derivative(k: int, q: Array) -> Array:
        """m_k(q) / sqrt(k!), from E[x^(2 j)] = (2 j)! q^j / (2^j j!)."""
        total = jnp.zeros_like(q)
        for n, c in coef.items():
            j, odd = divmod(n - k, 2)
            if j >= 0 and not odd:
                count = math.factorial(n) / (2**j * math.factorial(j))
                total += c * (count / math.sqrt(math.factorial(k))) * q**j
        return total

    orders = range(max(coef, default=0) + 1)
    terms = [mean_derivative(k, pair.q1) * mean_derivative(k, pair.q2) for k in orders]
    return _horner(terms, pair.cov), _horner([k * terms[k] for k in orders[1:]], pair.cov)


def _horner(coefficients: Sequence[Scalar], x: Array) -> Array:
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _degree(value: float) -> int:
    if isinstance(value, jax.Array) or not isinstance(value, numbers.Real):
        value = arguments.integer("degree", value)
    if value < 0 or value % 1:
        raise NotImplementedError(f"`degree` must be an integer of at least 0, but is {value}.")
    return int(value)
