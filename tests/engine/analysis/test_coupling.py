"""Tiled equals whole: what the jaxpr shows, and what the caller's own examples do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.spatial import distance
from sklearn.metrics import pairwise
from support.agreement import assert_close
from support.kernels import examples, mlp

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._engine.analysis.spot_check import SpotCheck
from ntkbatch._engine.batch import tiler_of

X1, X2 = examples(9, 3), examples(6, 3, seed=1)
SCALED = examples(16, 3000) * np.linspace(0.2, 3, 16, dtype="float32")[:, None]
thorough = pytest.mark.thorough


def tiled(function, size=4):
    return nb.batch(function, size, device_count=1)


def squared(a, b):
    return (a**2).sum(1)[:, None] + (b**2).sum(1)[None] - 2 * a @ b.T


def gaussian(xp, a, b, gamma=0.5):
    return xp.exp(-gamma * xp.maximum(squared(a, b), 0))


def standardized(a):
    return (a - a.mean(0)[None]) / a.std(0)[None]


COUPLED = {
    "standardized": lambda xp, a, b: standardized(a) @ standardized(b).T,
    "over its maximum": lambda xp, a, b: (a / a.max()) @ (b / b.max()).T,
    "gamma from the variance": lambda xp, a, b: gaussian(xp, a, b, 1 / (3000 * a.var())),
    "the columns' median": lambda xp, a, b: a @ b.T / xp.median(abs(b)),
    "weakly": lambda xp, a, b: abs(a) @ abs(b).T * (1 + 1e-4 * a.std()),
    "weakly, by their number": lambda xp, a, b: abs(a) @ abs(b).T * (1 + 1e-5 * len(b)),
    "from some number on": lambda xp, a, b: a @ b.T * (2 if len(a) > 14 else 1),
    "by an outlier": lambda xp, a, b: a @ b.T / xp.maximum(a.max() / 10, 1),
    "clipped": lambda xp, a, b: xp.minimum(a @ b.T, xp.quantile(a @ b.T, 0.99)),
    "for equal shapes": lambda xp, a, b: a @ b.T + (a.shape == b.shape),
}


def in_numpy(function):
    return lambda a, b: function(np, np.asarray(a), np.asarray(b))


@pytest.mark.parametrize("name", COUPLED)
def test_a_coupling_in_numpy_is_found_on_the_callers_examples(name):
    with pytest.raises(ValueError, match="coupled"):
        tiled(in_numpy(COUPLED[name]))(SCALED / (10 if "shapes" in name else 1), SCALED[::-1])


@pytest.mark.parametrize("name", COUPLED)
def test_a_coupling_in_jax_is_found(name):
    with pytest.raises(ValueError, match="coupled"):
        tiled(lambda a, b: COUPLED[name](jnp, a, b))(SCALED / 10, SCALED[::-1] / 10)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda a: jnp.maximum(a.max() / 1e6, 1),
        lambda a: 1 + jnp.any(a > 1e6),
        lambda a: lax.cond(a.sum() > 1e6, lambda: 2.0, lambda: 1.0),
        lambda a: lax.while_loop(lambda s: s < 1, lambda s: s + 1 + 1e-9 * a.var(), 0.0),
        lambda a: 1 + 1e-9 * lax.map(jnp.sum, a).max(),
        lambda a: 1 + 1e-9 * mlp().kernel_fn(a, a, "nngp").mean(),
    ],
)
def test_the_jaxpr_shows_what_no_example_would(statistic):
    with pytest.raises(ValueError, match="coupled"):
        jax.jit(tiled(lambda a, b: a @ b.T * statistic(a))).lower(X1, X2)


BY_NUMBER = {
    "operands": lambda a, u, v: u - v if len(a) > 5 else v - u,
    "padding": lambda a, u, v: lax.pad(
        u[..., None], 0.0, [(0, 0, 0)] * 2 + [(len(a) % 2, 1 - len(a) % 2, 0)]
    ),
    "stride": lambda a, u, v: jnp.stack([u, v, u * v], -1)[
        ..., : 3 - (len(a) > 5) : 2 - (len(a) > 5)
    ],
}


@pytest.mark.parametrize("name", BY_NUMBER)
def test_the_number_of_examples_may_show_in_no_constant(name):
    with pytest.raises(ValueError, match="cannot be computed in tiles"):
        tiled(lambda a, b: BY_NUMBER[name](a, a @ b.T, a**2 @ b.T))(X1, X2)


@pytest.mark.parametrize("traceable", [False, True])
def test_a_verdict_on_some_data_is_not_kept_for_others(traceable):
    def scaled(a, b):
        return np.asarray(a) @ np.asarray(b).T / max(np.max(a) / 100, np.float32(1))

    def called_back(a, b):
        return jax.pure_callback(scaled, jax.ShapeDtypeStruct((len(a), len(b)), a.dtype), a, b)

    batched, x = tiled(called_back if traceable else scaled), examples(70, 3)
    assert_close(batched(x, X2), x @ X2.T)
    x[41, 1] = 1000
    with pytest.raises(ValueError, match="coupled"):
        batched(x, X2)


def test_a_jitter_that_follows_the_mean_of_the_diagonal():
    def jittered(a, b):
        kernel = np.inner(a, a if b is None else b)
        return kernel + (b is None) * 1e-6 * np.diag(kernel).mean() * np.eye(*kernel.shape)

    with pytest.raises(ValueError, match="coupled"):
        tiled(jittered)(X1.astype(float), None)


def test_random_features_that_each_call_draws_anew():
    rng = np.random.default_rng(0)

    def features(a, b):
        w = rng.standard_normal((3, 20_000))
        return np.cos(np.dot(a, w)) @ np.cos(np.dot(b, w)).T

    with pytest.raises(ValueError, match="random"):
        tiled(features)(X1, X2)


PROVEN = {
    "squared distances": lambda a, b: gaussian(jnp, a, a if b is None else b),
    "vmap of vmap": lambda a, b: jax.vmap(
        lambda u: jax.vmap(lambda v: jnp.exp(-jnp.linalg.norm(u - v)))(a if b is None else b)
    )(a),
    "a loop over layers": lambda a, b: lax.fori_loop(
        0, 3, lambda _, k: jax.nn.relu(k) / 2, a @ (a if b is None else b).T
    ),
}


@pytest.mark.parametrize("name", PROVEN)
def test_what_the_jaxpr_proves_is_never_run_to_check_it(name, monkeypatch):
    monkeypatch.delattr(SpotCheck, "compares_sets")
    assert_close(tiled(PROVEN[name])(X1, None), PROVEN[name](X1, None))


def by_diagonals(a, b):
    own = [jnp.diag(jnp.diag(x @ x.T) ** -0.5) for x in (a, b)]
    return own[0] @ (a @ b.T) @ own[1]


def compared(a, b):
    same = a.shape == b.shape and jnp.abs(a - b).sum() == 0
    return a @ b.T + same * jnp.eye(len(a), len(b))


def layer_of_ones_own(a, b):
    activation = stax.Elementwise(nngp_fn=lambda k, q1, q2: k**2 + q1 * q2)
    return stax.serial(stax.Dense(1), activation).kernel_fn(a, b, "nngp")


def wrapped_empirical(a, b):
    ntk_fn = nb.empirical_ntk_fn(lambda w, x: jnp.tanh(x @ w), implementation=2)
    return ntk_fn(a, b, examples(3, 2))


INDEPENDENT = [
    compared,
    pytest.param(lambda a, b: mlp(1.5, 0.1).kernel_fn(a, b, "ntk"), id="ours"),
    pytest.param(by_diagonals, marks=thorough),
    pytest.param(layer_of_ones_own, marks=thorough),
    pytest.param(wrapped_empirical, marks=thorough),
    pytest.param(lambda a, b: lax.map(lambda u: b @ u, a, batch_size=2), marks=thorough),
    pytest.param(lambda a, b: jnp.stack([b @ u for u in a]), marks=thorough),
    pytest.param(lambda a, b: gaussian(jnp, a - a[:1], b - a[:1]), marks=thorough),
]


@pytest.mark.parametrize("function", INDEPENDENT)
def test_what_the_jaxpr_leaves_open_is_still_tiled(function):
    assert_close(jax.jit(tiled(function))(X1, X1.copy()), function(X1, X1.copy()))


@thorough
@pytest.mark.parametrize("function", INDEPENDENT[:3])
def test_and_so_it_is_under_vmap_and_grad(function):
    def slopes(f):
        total = jax.grad(lambda s: (f(s * X1, X2) ** 2).sum())
        return jax.vmap(total)(jnp.array([1.0, 2.0]))

    scale = (function(X1, X2) ** 2).sum()
    assert_close(slopes(tiled(function)), slopes(function), scale=scale)


def test_a_mean_that_cancels_is_tiled_if_the_examples_can_show_it():
    def centred(a, b):
        centre = a.mean(0)[None]
        return gaussian(jnp, a - centre, b - centre)

    assert_close(tiled(centred)(X1, X2), centred(X1, X2))
    with pytest.raises(ValueError, match="subtracts their mean"):
        jax.jit(tiled(centred))(X1, X2)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_function_that_asks_whether_x1_is_x2(xp):
    def noisy(a, b):
        return xp.inner(a, b) + (a is b) * xp.eye(len(a), len(b))

    assert_close(tiled(noisy)(X1, X1), X1 @ X1.T + np.eye(9))
    assert_close(tiled(noisy)(X1, X1.copy()), X1 @ X1.T)


def test_a_function_that_cannot_be_traced_is_given_the_callers_kind_of_array():
    def zeroed(a, b):
        return a.at[:, 0].set(0) @ b.T if float(a[0, 0]) < 1e9 else None

    x = jnp.asarray(X1)
    assert_close(tiled(zeroed)(x, x[:6]), X1[:, 1:] @ X1[:6, 1:].T)


ROUNDED = {
    "cdist": distance.cdist,
    "scikit-learn": pairwise.rbf_kernel,
    "cosines": pairwise.cosine_similarity,
    "a root of a difference": in_numpy(
        lambda xp, a, b: np.exp(-np.sqrt(np.maximum(squared(a, b), 0) / a.shape[1]))
    ),
    "an angle": lambda a, b: np.arccos(np.clip(pairwise.cosine_similarity(a, b), -1, 1)),
    "float32 inside": lambda a, b: np.inner(np.float32(a), np.float32(b)).astype(a.dtype) / 3,
}


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_rounding_is_not_taken_for_a_coupling(name, kind):
    for seed, (features, offset) in enumerate([(1, 0), (3, 10), (40, 0), (3000, 1)]):
        x = (np.random.default_rng(seed).standard_normal((12, features)) + offset).astype(kind)
        assert tiled(ROUNDED[name]).plan(x, x.copy()).tile == (4, 4)


def precisions(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            yield eqn.params["precision"][0]


def test_products_are_at_full_precision_unless_the_user_chose():
    def precision_of(function):
        job = tiler_of(tiled(function)).bind((X1, X2), {}).tiled.job
        return set(precisions(jax.make_jaxpr(job.compute)(np.zeros(2, "int32"), X1, X2).jaxpr))

    assert precision_of(lambda a, b: a @ b.T) == {lax.Precision.HIGHEST}
    assert precision_of(lambda a, b: jnp.dot(a, b.T, precision="high")) == {lax.Precision.HIGH}
    with jax.default_matmul_precision("bfloat16"):
        assert precision_of(lambda a, b: a @ b.T) == {lax.Precision.DEFAULT}
