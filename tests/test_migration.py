"""Unusual calls that code for neural-tangents makes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax

KEY = jax.random.PRNGKey(0)
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
GRAM = np.einsum("apc,bqc->abpq", X, X) / 4
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


def close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_none_for_each_input_is_no_second_set():
    net = stax.serial(stax.parallel(stax.Dense(1), stax.Dense(1)), stax.FanInSum())
    x = [X[0], X[1]]
    expected = (X[0] @ X[0].T + X[1] @ X[1].T) / 4
    assert net.kernel_fn(x, [None, None]).cov2 is None
    close(net.kernel_fn(x, (None, None), "nngp"), expected)
    close(nb.batch(net.kernel_fn, 2)(x, [None, None], "nngp"), expected)
    params = net.init_fn(KEY, [(3, 4)] * 2)[1]
    close(nb.empirical_ntk_fn(net.apply_fn)(x, [None, None], params), expected)
    with pytest.raises(TypeError, match="NoneType"):
        net.kernel_fn(x, [X[0], None])


@pytest.mark.parametrize(
    "make",
    [
        lambda **axes: stax.GlobalAvgPool(**axes),
        lambda **axes: stax.DotGeneral(rhs=2.0, **axes),
        pytest.param(lambda **axes: stax.AvgPool((2,), **axes), marks=thorough),
        pytest.param(
            lambda **axes: stax.serial(
                stax.Dense(2, 1.5, 0.1, parameterization="standard", **axes),
                stax.Relu(),
                stax.GlobalAvgPool(**axes),
                stax.Dense(1),
            ),
            marks=thorough,
        ),
    ],
)
@pytest.mark.parametrize(
    "axes", [{"channel_axis": 1}, pytest.param({"batch_axis": 1}, marks=thorough)]
)
def test_the_axes_of_a_call_replace_default_ones(make, axes):
    moved = X.swapaxes(1, 2 if "channel_axis" in axes else 0)
    actual, expected = make().kernel_fn(moved, **axes), make().kernel_fn(X)
    close(actual.nngp, expected.nngp)
    close(actual.ntk, expected.ntk)
    assert actual.shape1 == make(**axes).init_fn(KEY, moved.shape)[0]


def test_an_axis_that_a_layer_was_given_is_kept():
    with pytest.raises(ValueError, match="has channel_axis=1"):
        stax.GlobalAvgPool(channel_axis=1).kernel_fn(X, channel_axis=2)


def test_apply_fn_passes_over_other_keywords_but_not_near_misses():
    close(stax.Relu().apply_fn((), X, train=False, is_training=True), np.maximum(X, 0))
    for name in ("mask_const", "mask_value", "patern", "rngs"):
        with pytest.raises(TypeError, match=f"no keyword '{name}'"):
            stax.Relu().apply_fn((), X, **{name: 0.0})


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
def test_the_params_say_whether_there_is_a_bias(parameterization):
    W, b, x = np.ones((4, 1), np.float32), np.full((1, 1), 7, np.float32), X[0]
    plain = x @ W / (2 if parameterization == "ntk" else 1)
    close(stax.Dense(1, 1, 0.5, parameterization=parameterization).apply_fn((W, None), x), plain)
    without = stax.Dense(1, parameterization=parameterization)
    if parameterization == "standard":
        close(without.apply_fn((W, b), x), plain + 7)
    else:
        with pytest.raises(ValueError, match="no `b_std` to scale it by"):
            without.apply_fn((W, b), x)


def attention(decay, width=2):
    options = {"pos_emb_type": "SUM", "pos_emb_decay_fn": decay, "val_pos_emb": True}
    return stax.GlobalSelfAttention(1, width, width, 2, **options)


@pytest.mark.parametrize("spatial", [(3,), pytest.param((2, 3), marks=thorough)])
def test_finite_attention_correlates_its_embeddings(spatial):
    x = np.random.default_rng(1).normal(size=(2, *spatial, 4)).astype(np.float32)
    *weights, table = attention(None).init_fn(KEY, x.shape)[1]
    places = np.argwhere(np.ones(spatial))
    root = np.linalg.cholesky(1 / (1 + ((places[:, None] - places) ** 2).sum(-1)))
    mixed = (root @ np.reshape(table, (-1, 4))).reshape(table.shape)
    actual = attention(lambda d: 1 / (1 + d)).apply_fn((*weights, table), x)
    close(actual, attention(None).apply_fn((*weights, jnp.asarray(mixed)), x))


@thorough
def test_a_decay_may_be_singular_but_not_indefinite():
    *weights, table = attention(None).init_fn(KEY, X.shape)[1]
    shared = attention(None).apply_fn((*weights, table[:, :1].repeat(3, 1)), X)
    close(attention(jnp.ones_like).apply_fn((*weights, table), X), shared, 1e-2)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        attention(lambda d: d <= 1).apply_fn((*weights, table), X)


@thorough
@pytest.mark.parametrize(("axes", "outputs"), [((0,), 3), ((0, 1), 3), ((-2,), 4)])
def test_the_ensemble_over_a_kernel_that_is_traced_over_the_examples(axes, outputs):
    rng = np.random.default_rng(2)
    x, test, y = (rng.normal(size=(4, n)).astype(np.float32) for n in (5, 5, outputs))
    net = stax.serial(stax.Dense(8), stax.Erf(), stax.Dense(outputs))
    params = net.init_fn(KEY, x.shape)[1]
    kernel_fn = nb.empirical_kernel_fn(net.apply_fn, trace_axes=axes)
    predict = nb.predict.gradient_descent_mse_ensemble(
        kernel_fn, x, y, trace_axes=axes, params=params
    )
    train, cross = (np.atleast_2d(kernel_fn(a, x, "ntk", params)) for a in (x, test))
    learnt = np.eye(len(train)) - scipy.linalg.expm(-train * 5 / y.size)
    for t, share in ((None, np.eye(len(train))), (5.0, learnt)):
        weights = np.linalg.solve(train, share @ y.T.reshape(len(train), -1))
        expected = (cross @ weights).reshape(y.T.shape).T
        close(predict(t, test, "ntk"), expected, 1e-4)
    mean, covariance = predict(5.0, test, "ntk", compute_cov=True)
    close(mean, expected, 1e-4)
    assert covariance.shape == (() if len(axes) == 2 else train.shape)


@stax.layer
def Readout():
    def kernel_fn(k):
        return k.replace(
            nngp=k.nngp.mean((2, 3)), ntk=jax.tree.map(lambda t: t.mean((2, 3)), k.ntk)
        )

    return lambda rng, shape: (shape, ()), lambda params, x: x, kernel_fn


def test_a_last_layer_of_your_own_may_leave_cov1_alone():
    net = stax.serial(stax.Dense(1), Readout())
    close(net.kernel_fn(X, None, "ntk"), GRAM.mean((2, 3)))


@thorough
def test_such_a_layer_can_be_batched_but_not_followed():
    net = stax.serial(stax.Dense(1), Readout())
    close(nb.batch(net.kernel_fn, 1)(X, None, "ntk"), GRAM.mean((2, 3)))
    for later in (stax.Relu(), stax.serial(stax.FanOut(2), stax.FanInSum())):
        with pytest.raises(ValueError, match="cannot follow Readout"):
            stax.serial(net, later).kernel_fn(X, None, "ntk")


def test_the_diagonal_of_pooled_inputs():
    P = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5]])
    expected = np.einsum("ip,abpq,iq->abi", P, GRAM, P)
    k = stax.AvgPool((2,)).kernel_fn(X, diagonal_spatial=True)
    assert k.diagonal_spatial
    close(k.nngp, expected)
    close(k.cov1, expected[[0, 1], [0, 1]])
    batched = nb.batch(stax.serial(stax.AvgPool((2,)), stax.Dense(1)).kernel_fn, 1)
    close(batched(X, None, "ntk", diagonal_spatial=True), expected)


def test_all_three_functions_have_the_layers_name_and_pack_into_it_again():
    functions = pickle.loads(pickle.dumps(tuple(stax.Dense(1))))
    assert [function.__name__ for function in functions] == ["Dense"] * 3
    assert repr(stax.serial(functions)) == repr(stax.serial(stax.Dense(1)))


def test_activations_accept_do_backprop():
    assert repr(stax.Relu(do_backprop=True)) == "Relu()"
    assert repr(stax.Erf(2.0, do_backprop=False)) == "Erf(a=2.0)"
    with pytest.raises(TypeError, match="do_backprop"):
        stax.Dense(1, do_backprop=True)
