"""Small kernel functions with known values, and ways to watch the engine run them."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
from support.compiling import usual_buffers

from ntkbatch import stax


def examples(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.result_type(float))


def mlp(W_std=1.0, b_std=None, depth=1):
    hidden = [stax.Dense(8, W_std, b_std), stax.Relu()] * depth
    return stax.serial(*hidden, stax.Dense(1, W_std, b_std))


def mlp_ntk(x1, x2=None):
    """The closed form for `mlp()`, from Cho and Saul (2009), in float64."""
    x1, x2 = np.asarray(x1, float), np.asarray(x1 if x2 is None else x2, float)
    u, v = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (x1, x2))
    chords = [np.linalg.norm(u[:, None] + sign * v[None], axis=-1) for sign in (-1, 1)]
    t = 2 * np.arctan2(*chords)
    p = np.outer(np.linalg.norm(x1, axis=1), np.linalg.norm(x2, axis=1)) / x1.shape[1]
    return p * (np.sin(t) + 2 * (np.pi - t) * np.cos(t)) / (2 * np.pi)


def pooled_cnn(W_std=1.5, depth=3):
    block = [stax.Conv(16, (3, 3), padding="SAME", W_std=W_std, b_std=0.05), stax.Relu()]
    return stax.serial(*block * depth, stax.GlobalAvgPool(), stax.Dense(10, W_std, 0.05))


def rbf(x1, x2, scale=1.0):
    """A user's function, with scratch of one feature vector for each pair."""
    x2 = x1 if x2 is None else x2
    hidden = jnp.sin(scale * (x1[:, None] - x2[None]))
    return jnp.exp(-jnp.cumsum(hidden**2, -1).mean(-1))


def program_bytes(function, *args):
    """Scratch and result of `function` compiled, by XLA's own account."""
    with usual_buffers():
        analysis = jax.jit(function).lower(*args).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


@contextlib.contextmanager
def logged_plans():
    plans = []
    handler = logging.Handler()
    handler.emit = lambda record: hasattr(record, "plan") and plans.append(record.plan)
    logger = logging.getLogger("ntkbatch")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield plans
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
