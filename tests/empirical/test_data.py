"""Data in any ordinary form gives what the plain array does, and errors advise what works."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.sparse
from sklearn.metrics import pairwise
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import stax

X, W = examples(4, 4), examples(4, 2, seed=1)
X[:, 3] = [1, 0, 0, 1]
GRAM, KEY = X @ X.T, jax.random.key(0)


def frame(x):
    return pandas.DataFrame(x).astype({0: "Float32", 3: bool})


FORMS = {
    "big-endian": lambda x: x.astype(">f4"),
    "frame": frame,
    "sparse": scipy.sparse.csr_matrix,
    "rows": list,
    "rows in JAX": lambda x: list(jnp.asarray(x)),
}


def linear(w, x):
    return x @ w


def init(key, shape):
    return None, jnp.eye(shape[-1])


OURS, OWN = nb.batch(mlp().kernel_fn, 2, 1), nb.batch(lambda a, b: a @ b.T, 2, 1)
STACKING = nb.batch(lambda a, b: jnp.asarray(a) @ jnp.asarray(b).T, 2, 1)
NTK = nb.empirical_ntk_fn(linear, implementation=1)
OF_STAX = nb.empirical_ntk_fn(stax.Dense(2).apply_fn, vmap_axes=0, implementation=1)
SAMPLED = nb.monte_carlo_kernel_fn(init, linear, KEY, 1)
DOORS = {
    "batch": (lambda form: OURS(form(X), None, "ntk"), mlp_ntk(X)),
    "a user's function": (lambda form: OWN(form(X), form(X)), GRAM),
    "one that stacks lists": (lambda form: STACKING(form(X), X), GRAM),
    "scikit-learn": (lambda form: nb.batch(pairwise.linear_kernel, 2)(form(X), None), GRAM),
    "matvec": (lambda form: OWN.matvec(X, form(X), form(X)), GRAM @ X),
    "empirical": (lambda form: NTK(form(X), None, W), GRAM),
    "empirical of stax": (lambda form: OF_STAX(form(X), None, (W, None)), GRAM / 4),
    "batched empirical": (lambda form: nb.batch(NTK, 2, 1)(form(X), None, W), GRAM),
    "product": (lambda form: nb.empirical_ntk_vp_fn(linear, form(X), None, X)(form(X)), GRAM @ X),
    "Monte Carlo": (lambda form: SAMPLED(form(X), None, "nngp"), GRAM / 4),
    "expansion": (lambda form: nb.linearize(linear, W)(2 * W, form(X)), 2 * X @ W),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("door", DOORS)
def test_ordinary_data(door, form):
    call, expected = DOORS[door]
    assert_close(np.float32(call(FORMS[form])), expected)


def test_a_list_that_can_be_several_inputs_still_is():
    x = [X, 2 * X]
    summed = nb.batch(lambda a, b: sum(u @ v.T for u, v in zip(a, b, strict=True)), 2, 1)
    assert_close(summed(x, x), 5 * GRAM)
    ntk_fn = nb.empirical_ntk_fn(lambda w, x: (x[0] + x[1]) @ w, implementation=1)
    assert_close(ntk_fn(x, None, W), 9 * GRAM)
    assert_close(nb.batch(ntk_fn, 2, 1)(x, None, W), 9 * GRAM)


def centred(w, x):
    return (x - x.mean(0)[None]) @ w


def nngp(f, *args, **options):
    return nb.empirical_nngp_fn(f, *args, **options)


def weighted(a, b, w):
    return (a * w[0][:, None]) @ (b * w[1][:, None]).T


def in_numpy(a, b):
    return np.inner(a - np.mean(a), b)


ONES = np.ones(4, "float32")
REMEDIES = {
    "the last of its three": (lambda: nb.batch(mlp()), lambda: nb.batch(mlp()[-1])),
    r"`x1\[None\]`": (lambda: OWN(X[0, 0], X), lambda: OWN(X[0][None], X)),
    "`x2=None`|must be None": (
        lambda: OURS(mlp().kernel_fn(X), X),
        lambda: OURS(mlp().kernel_fn(X), None),
    ),
    "for_x1, for_x2": (
        lambda: nb.batch(lambda a, b: weighted(a, b, (ONES, ONES)), 2)(X, X),
        lambda: nb.batch(weighted, 2, 1)(X, X, w=(ONES, ONES)),
    ),
    "Call it directly": (lambda: nb.batch(in_numpy)(X, X), lambda: in_numpy(X, X)),
    "Call it outside them, or write": (
        lambda: jax.jit(nb.batch(np.inner))(X, X),
        lambda: (nb.batch(np.inner)(X, X), jax.jit(nb.batch(jnp.inner, 0, 1))(X, X)),
    ),
    r"For none, pass \(\)": (lambda: nngp(linear, None), lambda: nngp(linear, ())(X, None, W)),
    "For all entries": (
        lambda: nngp(linear, 0)(X, X[:2], W),
        lambda: nngp(linear, ())(X, X[:2], W),
    ),
    "To keep its diagonal": (
        lambda: nngp(linear, -1, -1)(X, None, W),
        lambda: nngp(linear, (), -1)(X, None, W),
    ),
    "over the examples; pass trace_axes": (
        lambda: nb.batch(nngp(linear, 0), 2)(X, None, W),
        lambda: nb.batch(nngp(linear, ()), 2, 1)(X, None, W),
    ),
    "Pass vmap_axes=None": (
        lambda: nb.empirical_kernel_fn(centred, vmap_axes=0)(X, None, "nngp", W),
        lambda: nb.empirical_kernel_fn(centred, vmap_axes=None)(X, None, "nngp", W),
    ),
    "Give an axis, a triple": (
        lambda: nb.empirical_kernel_fn(linear, vmap_axes=5)(X, None, "nngp", W),
        lambda: nb.empirical_kernel_fn(linear, vmap_axes=(0, 0, {}))(X, None, "nngp", W),
    ),
    "Return only the outputs": (
        lambda: nngp(lambda w, x: (x @ w, x > 0))(X, None, W),
        lambda: nngp(linear)(X, None, W),
    ),
    "real and imaginary": (
        lambda: nngp(lambda w, x: abs(x @ w))(X, None, W + 1j),
        lambda: nngp(lambda w, x: abs(x @ (w[0] + 1j * w[1])))(X, None, (W, W)),
    ),
    "Leave out `rng=`": (lambda: SAMPLED(X, rng=KEY), lambda: SAMPLED(X, None, "nngp")),
    "The shape may be None": (
        lambda: nb.monte_carlo_kernel_fn(lambda key, shape: W, linear, KEY, 1)(X),
        lambda: SAMPLED(X, None, "nngp"),
    ),
    "Make it floating-point": (
        lambda: nb.linearize(jnp.multiply, 1)(2, X),
        lambda: nb.linearize(jnp.multiply, 1.0)(2.0, X),
    ),
}


@pytest.mark.parametrize("advice", REMEDIES)
def test_each_remedy_works(advice):
    mistake, remedy = REMEDIES[advice]
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake()
    assert remedy() is not None


def test_arrays_that_are_kept_may_go_on_to_change():
    w, x = np.ones(2, "float32"), np.eye(2, dtype="float32")
    f_lin = nb.linearize(lambda w, x: x @ w**2, w)
    product = nb.empirical_ntk_vp_fn(lambda w, x: x @ w**2, x, None, w)
    w += 2
    assert_close(f_lin(w, x), np.full(2, 1.0 + 2 * 2))
    x *= 5
    assert_close(product(np.ones(2)), np.full(2, 4.0))


@pytest.mark.parametrize("door", ["empirical", "batched empirical", "product", "Monte Carlo"])
def test_integers_are_never_wrapped_around(door):
    with pytest.raises(OverflowError, match="floating point"):
        DOORS[door][0](lambda x: np.full(x.shape, 2**40))
