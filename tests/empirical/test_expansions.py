"""Taylor expansions against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, mlp

import ntkbatch as nb
from ntkbatch import stax

X = examples(4, 3)


@pytest.mark.parametrize("degree", [0, 1, 2, 5])
def test_the_series_of_the_exponential(dtype, degree):
    x, w, step = examples(4, 3), examples(3, seed=1) / 3, examples(3, seed=2)
    series = nb.taylor_expand(lambda w, x: jnp.exp(x @ w), w, degree)
    found = jax.jit(series)(w + step, x)
    assert found.dtype == dtype
    terms = [(x @ step) ** k / math.factorial(k) for k in range(degree + 1)]
    assert_close(found, np.exp(x @ w) * sum(terms))


def test_a_polynomial_in_a_tree_with_any_arguments():
    def f(params, x, shift, *, scale):
        return {"cubic": [scale * params["a"] ** 2 * params["b"][0] * x], "constant": shift}

    def expanded(degree):
        series = nb.taylor_expand(f, {"a": 1.0, "b": (np.float32(2),)}, degree)
        return series({"a": 3, "b": (5.0,)}, 1.0, 7.0, scale=10)

    # (1 + 2t)^2 (2 + 3t) = 2 + 11 t + 20 t^2 + 12 t^3
    for degree, value in enumerate([20, 130, 330, 450, 450]):
        assert expanded(degree) == {"cubic": [value], "constant": 7}


def test_a_linearized_network_is_its_closed_form_and_keeps_its_ntk():
    _, apply_fn, _ = mlp()
    u, v, du, dv = (examples(*shape, seed=i) for i, shape in enumerate([(3, 8), (8, 1)] * 2))
    start, moved = ([(a, None), (), (b, None)] for a, b in ((u, v), (u + du, v + dv)))
    f_lin, on = nb.linearize(apply_fn, start), X @ u > 0
    expected = (on * (X @ u) @ (v + dv) + on * (X @ du) @ v) / np.sqrt(24)
    assert_close(jax.jit(f_lin)(moved, X), expected)
    ntk = (on * (X @ u)) @ (on * (X @ u)).T + X @ X.T * ((on * v.T) @ (on * v.T).T)
    assert_close(nb.empirical_ntk_fn(f_lin)(X, None, moved), ntk / 24)


def test_derivatives_in_the_new_parameters_and_in_the_centre():
    def series(centre, w):
        return nb.taylor_expand(jnp.sin, centre, 2)(w)

    c, w = 0.5, np.float32([0.5, 1.5])
    by_centre, by_w = jax.jit(jax.vmap(jax.grad(series, (0, 1)), (None, 0)))(c, w)
    assert_close(by_w, np.cos(c) - np.sin(c) * (w - c))
    assert_close(by_centre, -np.cos(c) * (w - c) ** 2 / 2)


def test_leaves_that_are_no_parameters_and_outputs_that_are_no_floats():
    def f(params):
        y = params["act"](params["w"])[params["order"]] if params["rate"] > 0 else None
        return y, params["w"] > 0.5

    fixed = {"act": jnp.square, "order": np.array([1, 0]), "name": "a", "rate": 0.5}
    f_lin = nb.linearize(f, fixed | {"w": np.float32([0, 1])})
    y, large = f_lin(fixed | {"w": np.float32([2, 3])})
    assert (y.tolist(), large.tolist()) == ([5, 0], [False, True])


def test_a_mask_passes_through():
    layer, x = stax.Dense(1), np.float32([[[1], [9]]])
    f_lin = nb.linearize(layer.apply_fn, (np.float32([[2]]), None))
    found = f_lin((np.float32([[3]]), None), x, mask_constant=9)
    assert (found.masked_value[0, 0], found.mask.ravel().tolist()) == (3, [False, True])


def test_narrow_and_complex_parameters():
    found = nb.linearize(jnp.square, jnp.bfloat16(2))(jnp.bfloat16(3))
    assert (found, found.dtype) == (8, jnp.bfloat16)
    assert nb.linearize(jnp.square, 1j)(1 + 1j) == -1 + 2j


def test_a_flax_module_whose_statistics_are_not_expanded_in():
    linen = pytest.importorskip("flax.linen")
    norm = linen.BatchNorm(use_running_average=True, epsilon=0, use_bias=False)

    def variables(scale, variance):
        stats = {"mean": np.zeros(3, "float32"), "var": np.full(3, variance, "float32")}
        return {"params": {"scale": np.full(3, scale, "float32")}, "batch_stats": stats}

    f_lin = nb.linearize(norm, variables(1, 1))
    assert_close(f_lin(variables(3, 4), X), 1.5 * X)
    with pytest.raises(TypeError, match="one input"):
        f_lin(variables(3, 4), X, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nb.taylor_expand(jnp.sin, 1.0, -1), ValueError, "at least 0"),
        (lambda: nb.taylor_expand(jnp.sin, 1.0, 1.5), TypeError, "integer"),
        (lambda: nb.linearize(mlp(), 1.0), TypeError, "apply_fn"),
        (lambda: nb.linearize(jnp.sin, [1.0])((1.0,)), ValueError, "structure"),
        (lambda: nb.linearize(jnp.sin, {"w": X})({"w": X[:1]}), ValueError, r"'w' has shape \(1"),
        (lambda: nb.linearize(jnp.sin, object()), TypeError, "holds no array"),
        (lambda: nb.linearize(jnp.sin, 1)(2), TypeError, "integers"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
