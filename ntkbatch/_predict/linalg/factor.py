"""A Cholesky factorization that knows when it cannot be trusted."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core.types import AnyArray
from ntkbatch._predict import ridge
from ntkbatch._predict.linalg import factor_derivatives, lapack
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import Double, Precise, plain
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import ledger, reports

_SKETCH = 8
_INVERSE_ITERATIONS = 2
_FINE = 1e-10
"""A kernel whose last digit is smaller has more than float32 holds."""


class Factor(NamedTuple):
    """L Lᵀ = K + ridge + jitter diag(K), and the solution for the labels y."""

    lower: Precise
    """L, in the kernel's own precision: rounding it changes K no more than rounding K did."""
    weights: Precise
    jitter: Array
    sound: Array
    """Whether the least eigenvalue is clear of the kernel's rounding errors."""
    doubt: Array
    log_likelihood: Array

    def gain(self, times: Array, b: Array) -> Array:
        """As that of a `Spectrum`, for the one time that a factor serves: infinity."""
        return solve(plain(self.lower), b)[None]

    def diagonal(self) -> Array:
        return diagonal(plain(self.lower))

    def is_accurate(self) -> bool:
        """Whether a more precise kernel would hardly change it. Only outside transforms."""
        is_plain = bool(self.sound) and float(self.jitter) == 0
        return is_plain and float(self.doubt) <= ridge.DOUBT_WORTH_FLOAT64

    def report(self) -> None:
        sound, jitter, doubt = host.near((self.sound, self.jitter, self.doubt))
        xp = host.namespace(sound, jitter, doubt)
        ridge.report_indefinite(~sound)
        ridge.report_jitter(xp.where(sound, jitter, 0))
        ridge.report_doubt(xp.where(jitter == 0, doubt, 0))


@host.or_jit
def solve(lower: Array, b: Array) -> Array:
    """(L Lᵀ)⁻¹ b. LAPACK reads the transpose of a stored array without a copy."""
    return lapack.cho_solve(lower.T, b, lower=False)


@host.or_jit
def half_solve(lower: Array, b: Array) -> Array:
    """L⁻¹ b."""
    return lapack.solve_triangular(lower.T, b, lower=False, transposed=True)


@host.or_jit
def back_solve(lower: Array, b: Array) -> Array:
    """L⁻ᵀ b."""
    return lapack.solve_triangular(lower.T, b, lower=False, transposed=False)


@host.or_jit
def diagonal(lower: Array) -> Array:
    """That of L Lᵀ."""
    return host.einsum("ij,ij->i", lower, lower)


@host.or_jit
def sketched_solve(lower: Array, scale: Array, b: Array) -> Array:
    """A few rows whose columns are about as long as those of √`scale` (L Lᵀ)⁻¹ b, at less cost."""
    lower, scale, b = host.stop_gradient((lower, scale, b))
    noise = np.random.default_rng(0).standard_normal((len(lower), _SKETCH)).astype(lower.dtype)
    probes = solve(lower, host.namespace(scale).sqrt(scale / _SKETCH)[:, None] * noise)
    return lapack.matmul(probes.T, b)


def peak_bytes(side: int, itemsize: int, lean: bool) -> int:
    """The kernel, its factor, and the matrices in which that is computed."""
    widens = precision.can_widen() and (itemsize > 4 or not lean)
    return side**2 * (
        2 * itemsize + 16 if widens else itemsize + 2 * jnp.result_type(float).itemsize
    )


def factorize(
    kernel: Precise, y: Precise, regularizer: Ridge, repair: bool, lean: bool
) -> Factor | None:
    """The `Factor` of a matrix. Unless `repair`, None if a more precise kernel would help.

    If `lean`, a float32 kernel is factorized in float32, in half the memory.
    """
    reports.require_finite(kernel, "The training set's kernel", ridge.FINITE_KERNEL)
    epsilon = precision.epsilon(kernel)
    data = kernel, y, regularizer
    settings = {"epsilon": epsilon, "widen": not lean or isinstance(kernel, Double)}
    jitters = _jitters(kernel.shape[0], epsilon)
    if (found := ledger.current()) is not None:
        factor = _attempt(*data, jnp.array(jitters, np.float32)[found.step], **settings)
        found.retry_unless(factor.sound & (repair | (factor.doubt <= ridge.DOUBT_WORTH_FLOAT64)))
    else:
        for jitter in jitters:
            factor = _attempt(*data, np.float32(jitter), **settings)
            if not repair and not factor.is_accurate():
                return None
            if factor.sound:
                break
            if jitter != jitters[-1]:
                del factor  # Makes room for the next.
    factor.report()
    return factor


def _jitters(side: int, epsilon: float) -> list[float]:
    return [0, *(ridge.first_jitter(side, epsilon) * 30**power for power in range(ledger.RETRIES))]


def of_matrix(
    kernel: Array, y: Array, regularizer: Ridge, jitter: Array, *, epsilon: float
) -> Factor:
    """With this jitter, sound or not. To be called inside `precision.call` or `host.call`."""
    xp = host.namespace(kernel)
    diagonal = xp.diagonal(kernel)
    # A blank example has no variance, and so no scale of its own.
    fallback = xp.where(diagonal.max() > 0, xp.abs(diagonal).mean(), 1)
    scale = xp.where(diagonal > 0, diagonal, fallback)
    shift, scale = regularizer.shift(diagonal) + jitter * scale, scale[:, None]
    lower = lapack.shifted_cholesky(kernel, shift)
    if xp is np:
        return assessed(lower, lapack.cho_solve(lower, y, lower=True), y, scale, jitter, epsilon)
    parts = kernel, shift, lower
    weights = factor_derivatives.solve(*parts, y)
    volume = factor_derivatives.log_determinant(*parts)
    lower = lower if epsilon < _FINE else factor_derivatives.single(*parts)
    return assessed(lower, weights, y, scale, jitter, epsilon, log_determinant=volume)


_attempt = host.or_precise(of_matrix)


def assessed(
    lower: Array,
    weights: Array,
    y: Array,
    scale: Array,
    jitter: Array,
    epsilon: float,
    share: Array | float = 1.0,
    log_determinant: Array | None = None,
) -> Factor:
    """`scale` is a column with each example's size. That `share` of the least eigenvalue counts."""
    xp, side = host.namespace(lower), len(lower)
    if log_determinant is None:
        log_determinant = 2 * xp.log(xp.diagonal(lower)).sum()
    volume = log_determinant + side * math.log(2 * math.pi)
    log_likelihood = -((y * weights).sum() + y.shape[1] * volume) / 2
    least = _least_eigenvalue(*host.stop_gradient((lower, scale)))
    return Factor(
        Double(lower) if epsilon < _FINE else lower,
        Double(weights),
        jitter,
        share * least > ridge.rounding_floor(side, epsilon),
        ridge.doubt(epsilon, *host.stop_gradient((scale, weights, y))),
        log_likelihood,
    )


def _least_eigenvalue(lower: Array, scale: Array) -> Array:
    """Of L Lᵀ with its examples in units of `scale`, from above, by inverse iteration."""
    v: AnyArray = np.random.default_rng(0).standard_normal((len(lower), 4)).astype(lower.dtype)
    xp = host.namespace(lower)
    root = xp.sqrt(scale)
    for _ in range(_INVERSE_ITERATIONS):
        unit = v / xp.linalg.norm(v, axis=0, keepdims=True)
        v = root * lapack.cho_solve(lower, root * unit, lower=True)
    return 1 / xp.linalg.norm(v, axis=0).max()


def leave_one_out_error(lower: Precise, weights: Precise) -> Array:
    return host.applied(lambda errors: (errors**2).mean(), left_out_errors(lower, weights))


def left_out_errors(lower: Precise, weights: Precise) -> Array:
    """The error at example i is wᵢ / (K⁻¹)ᵢᵢ. Computed in the precision of `lower`."""
    return _left_out(lower, weights, widen=isinstance(lower, Double))


@host.or_precise
def _left_out(lower: Array, weights: Array) -> Array:
    inverse = half_solve(lower, host.namespace(lower).eye(len(lower), dtype=lower.dtype))
    return weights / host.einsum("ij,ij->j", inverse, inverse)[:, None]
