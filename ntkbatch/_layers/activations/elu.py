"""Elu, whose kernel is Mehler's series, summed over three powers of each octave.

With s^2 exponential of mean 2, exp(-|x|) / 2 is the mean of the Gaussian densities N(x; s^2). So
Elu's slope is a mixture of Gaussians and of Erfs, whose Hermite coefficients all come from

    m_n(q) = E[(q / (q + s^2))^n / sqrt(q + s^2)] = sqrt(q) exp(q / 2) E_(n+1/2)(q / 2) / 2

where E is the exponential integral. With c the correlation, w_n = (2n - 1)!! / (2n)!! and
t_n = w_n m_n(q1) m_n(q2) c^(2n) / (2 pi),

    E[f'(u) f'(v)] = 1 / 4 + (m_0(q1) + m_0(q2)) / sqrt(8 pi) + sum of t_n (1 + K / (2n + 1))

and E[f(u) f(v)] is the product of the means, plus the integral of that in K.

Near |c| = 1 the terms fall only as a power of n. But they are smooth in log n, where the
trapezoidal rule converges geometrically. It takes n = 4, 5 and 6 times each power of two.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.hints import stored
from ntkbatch._core.sameness import pin
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._program import angles
from ntkbatch._program.pair import Pair

# The lengths in log n that the three stand for. They add up to log 2, and cancel the rule's first
# harmonic, of period log 2.
_LENGTHS = np.array([0.28723418944549317, 0.14664736511084794, 0.25926562600360414])
_CHAINS = np.array([4.0, 5.0, 6.0])
# Below 256 the weights are a least-squares fit, with which all give (1 - c^2)^(-1/2) to 6e-11.
_DENSE = 8
_NEAR = (*range(_DENSE), *(int(n) << octave for octave in range(1, 6) for n in _CHAINS))
_NEAR_WEIGHTS = (
    *(1.0, 0.4999999880294534, 0.3750011164958331, 0.31246494821024506, 0.2739735738297671),
    *(0.24144592270345766, 0.2501063812768643, 0.12891697617087555, 0.3579939544895328),
    *(0.30387692294857205, 0.4750358226419311, 0.6577597785646919, 0.353460025074022),
    *(0.7227427287432536, 0.9074426556975744, 0.5268253737033712, 1.0075742387262654),
    *(1.2953247197696698, 0.7379115626399512, 1.4317604889944266, 1.831554066583179),
    *(1.045759574335772, 2.025521393709513),
)
_PEAK = 1 / math.sqrt(2 * math.pi)


class Elu(Pointwise):
    """x where x > 0, and exp(x) - 1 elsewhere (Clevert et al., 2016).

    Its kernel is a series, whose error does not grow with the variance.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Elu().apply_fn((), np.array([-20.0, 0.0, 2.0])).round(2))
        [-1.  0.  2.]
    """

    def __init__(self) -> None:
        pass

    def _function(self, x: Array) -> Array:
        return jax.nn.elu(x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        cov, dtype = pair.cov, pair.cov.dtype
        (mean1, near1), (mean2, near2) = _near_terms(pair.q1), _near_terms(pair.q2)
        roots, y = [angles.root(q / 2) for q in (pair.q1, pair.q2)], pair.cosine**2
        # Below this the octaves' terms are nothing, and the logarithm must stay finite.
        least = 1 / 64
        sine_squared = jnp.minimum(pair.gap * (2 - pair.gap), 1 - least)
        log_y = pin(jnp.log(jnp.where(y < least, least, y)), jnp.log1p(-sine_squared))

        def added(sums: list[Array], n: Array | int, term: Array) -> list[Array]:
            rise = cov / (2 * n + 1)
            return [sums[0] + term * rise * (1 + cov / (2 * n + 2)), sums[1] + term * (1 + rise)]

        def add(sums: list[Array], octave: tuple[Array, ...]) -> tuple[list[Array], None]:
            n, weights, *sides = octave
            first, second = sides or (_fraction(root, n, 5) for root in roots)
            for i in range(len(_CHAINS)):
                sums = added(sums, n[i], weights[i] * first[i] * second[i] * jnp.exp(n[i] * log_y))
            return sums, None

        # The terms past n add up to less than n^(-1/2), at any variance. Small ones come first.
        far = _CHAINS * 2.0 ** np.arange(6, 73 if dtype == np.float64 else 43)[:, None]
        far_weights = _LENGTHS * np.sqrt(far / np.pi) * np.exp(-1 / (8 * far))
        near = (np.array(_NEAR, dtype), np.array(_NEAR_WEIGHTS, dtype), near1, near2)
        sums = [0 * lax.stop_gradient(cov + pair.gap)] * 2  # Varies as they do under `shard_map`.
        for octaves in (
            (far.astype(dtype), far_weights.astype(dtype)),
            tuple(a[_DENSE:].reshape(-1, len(_CHAINS), *a.shape[1:]) for a in near),
        ):
            sums = lax.scan(jax.checkpoint(add, prevent_cse=False), sums, octaves, reverse=True)[0]
        for n in reversed(range(_DENSE)):
            sums = added(sums, n, _NEAR_WEIGHTS[n] * near1[n] * near2[n] * y**n)
        level = 0.25 + _PEAK / 2 * (near1[0] + near2[0])
        value, slope = (total / (2 * math.pi) for total in sums)
        return mean1 * mean2 + cov * level + value, level + slope


def _fraction(root: Array, n: Array | np.ndarray, depth: int) -> Array:
    """m_n at q = 2 root^2 along a new first axis, unless both are small.

    This is the continued fraction 5.1.22 of Abramowitz and Stegun.
    """
    order, root = n.reshape(-1, *(1,) * root.ndim) + 0.5, root[None]
    x = root * root

    def deeper(tail: Array, k: Array) -> tuple[Array, None]:
        return k * (order + k - 1) / (x + order + 2 * k - tail), None

    levels = jnp.asarray(np.arange(depth, 0, -1, dtype=x.dtype))
    tail = lax.scan(deeper, 0 * (x + order), levels)[0]
    return math.sqrt(0.5) * root / (x + order - tail)


@jax.jit
def _near_terms(q: Array) -> tuple[Array, Array]:
    """Elu's mean, and m_n for each of `_NEAR` along a new first axis."""
    is_double = q.dtype == np.float64
    terms = _fraction(angles.root(q / 2), np.array(_NEAR, q.dtype), 16)
    mean = _PEAK * (angles.root(q) + terms[0]) - 0.5

    # Where both are small, m_0 comes from the series of erf and the next by recurrence (5.1.14).
    is_small = q < (6 if is_double else 2)
    x = jnp.where(is_small, q / 2, 0)
    height, series = angles.root(x / 2), jnp.zeros_like(x)
    for k in range(28 if is_double else 11, 0, -1):
        series = (series + 1) * x * (2 / (2 * k + 1))
    small_mean = stored(jnp.expm1(x) / 2 - 2 * _PEAK * height * series)
    recurred = [(small_mean + 0.5) / _PEAK - 2 * height]
    for n in range(12):
        recurred.append((height - x * recurred[-1]) / (n + 0.5))
    small = jnp.stack([recurred[n] for n in _NEAR if n < len(recurred)])
    first = jnp.where(is_small[None], small, terms[: len(small)])
    return jnp.where(is_small, small_mean, mean), jnp.concatenate([first, terms[len(small) :]])
