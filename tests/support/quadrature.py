"""E[f(u) f(v)] and E[f'(u) f'(v)] to 1e-13, at any variance, for an f that bends near 0."""

import numpy as np
from scipy.special import expit

FUNCTIONS = {
    "Tanh": (np.tanh, lambda x: 4 * expit(2 * x) * expit(-2 * x)),
    "Softplus": (lambda x: np.logaddexp(x, 0), expit),
    "Silu": (lambda x: x * expit(x), lambda x: expit(x) * (1 + x * expit(-x))),
    "Elu": (
        lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
        lambda x: np.exp(np.minimum(x, 0)),
    ),
}
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(140)


def _nodes(mean, deviation, width):
    """Gauss-Legendre on each side of 0, crowded within `width` of it, for a normal density."""
    low, high = (np.arcsinh((mean + side * 9 * deviation) / width) for side in (-1, 1))
    middle = np.clip(0, low, high)
    halves = [((a + b) / 2, (b - a) / 2) for a, b in ((low, middle), (middle, high))]
    t = np.concatenate([centre + radius * _POINTS for centre, radius in halves], -1)
    weights = np.concatenate([radius * _WEIGHTS for _, radius in halves], -1)
    u = width * np.sinh(t)
    weights = weights * np.cosh(t) * np.exp(-(((u - mean) / deviation) ** 2) / 2)
    return u, weights / weights.sum(-1, keepdims=True)


def moments(functions, q1, q2, cosine):
    across, slope = (q2 * (1 - cosine**2)) ** 0.5, cosine * (q2 / q1) ** 0.5
    u, outer = _nodes(0, q1**0.5, min(1, (q1 / q2) ** 0.5, (q1 * (1 - cosine**2)) ** 0.5 or 1))
    v, inner = slope * u[:, None], 1
    if across:
        v, inner = _nodes(v, across, 1)
    return np.array([(outer * f(u)) @ (inner * f(v)).sum(-1) for f in functions])
