"""Layers that users write themselves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch.typing import InternalLayer

X = np.random.RandomState(0).normal(size=(3, 4, 2)).astype(np.float32)
KEY = jax.random.PRNGKey(0)
GRAM = np.einsum("apc,bqc->abpq", X, X) / 2


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


def keep_shape(rng, shape):
    return shape, ()


@stax.layer
def Scale(factor) -> InternalLayer:
    return keep_shape, lambda params, x, **kwargs: factor * x, lambda k, **kwargs: factor * k


@stax.layer
@stax.supports_masking(remask_kernel=True)
def Differences():
    def init_fn(rng, shape):
        return (shape[0], shape[1] - 1, shape[2]), ()

    def apply_fn(params, x, mask=None, **kwargs):
        return jnp.diff(x, axis=1)

    @stax.requires(batch_axis=0, diagonal_spatial=stax.Diagonal(input=stax.Bool.NO))
    def kernel_fn(k, **kwargs):
        def both(m):
            return m if m is None or not m.ndim else jnp.diff(jnp.diff(m, axis=-1), axis=-2)

        return k.replace(**{n: both(getattr(k, n)) for n in ("nngp", "ntk", "cov1", "cov2")})

    return init_fn, apply_fn, kernel_fn, lambda mask, shape: mask[:, 1:] | mask[:, :-1]


def test_a_layer_takes_arrays_and_get():
    init_fn, apply_fn, kernel_fn = Scale(3.0)
    assert kernel_fn.__name__ == "Scale" and init_fn(KEY, X.shape) == (X.shape, ())
    assert_close(apply_fn((), X), 3 * X, 1e-6)
    assert_close(jax.jit(kernel_fn, static_argnums=2)(X, X[1:], "nngp"), 9 * GRAM[:, 1:], 1e-6)


def test_requirements_shapes_and_masks():
    x = X.copy()
    x[0, 3] = 9
    net = stax.serial(Differences(), stax.Flatten())
    steps = np.diff(X, axis=1)
    steps[0, 2] = 0
    steps = steps.reshape(3, 6)
    outputs = stax.unmask_fn(net.apply_fn)([(), ()], x, mask_constant=9)
    assert_close(outputs, steps, 1e-6)
    kernel = jax.jit(lambda x: net.kernel_fn(x, mask_constant=9))(x)
    assert_close(kernel.nngp, steps @ steps.T / 6, 1e-5)
    assert kernel.shape1 == (3, 6) and kernel.mask1.sum() == 2
    with pytest.raises(ValueError, match=r"Differences at serial\[0\].*diagonal_spatial=False"):
        jax.eval_shape(lambda x: net.kernel_fn(x, diagonal_spatial=True), x)


def test_a_plain_triple_has_its_own_keywords_and_may_wrap_ours():
    inner = stax.Dense(1, 2.0)

    def kernel_fn(k, gain=1.0, **kwargs):
        return inner.kernel_fn(k * gain, gain=gain, **kwargs)

    triple = inner.init_fn, lambda p, x, gain=1.0: gain * inner.apply_fn(p, x), kernel_fn
    net = stax.serial(triple, stax.GlobalSumPool())
    found = jax.jit(lambda x: net.kernel_fn(x, None, "nngp", gain=3.0))(X)
    assert_close(found, 36 * GRAM.sum((2, 3)), 1e-5)
    params = [(np.ones((2, 1), np.float32), None), ()]
    assert_close(net.apply_fn(params, X, gain=3.0), 3 * net.apply_fn(params, X), 1e-6)
    with pytest.raises(TypeError, match="no keyword 'gain'"):
        inner.kernel_fn(X, gain=3.0)


def test_a_rule_may_use_numpy_and_change_between_calls():
    factor = [1.0]

    def kernel_fn(k):
        return k.replace(nngp=factor[0] * np.asarray(k.nngp), cov1=factor[0] * np.asarray(k.cov1))

    net, x = stax.serial(stax.Dense(1), (None, None, kernel_fn)), X[:, 0]
    assert_close(net.kernel_fn(x, None, "nngp"), GRAM[:, :, 0, 0], 1e-6)
    factor[0] = 2.0
    assert_close(net.kernel_fn(x, None, "nngp"), 2 * GRAM[:, :, 0, 0], 1e-6)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("before_a_rule", [False, True])
def test_an_activation_follows_a_change_to_what_it_reads(backend, before_a_rule):
    gain, traces, x = [1.0], [], np.arange(6.0).reshape(3, 2)

    def nngp_fn(cov, q1, q2):
        traces.append(None)
        return gain[0] * cov

    same = (lambda rng, shape: (shape, ()), lambda params, x: x, lambda k, **kwargs: k)
    layers = [stax.Dense(1), stax.Elementwise(nngp_fn=nngp_fn), *[same] * before_a_rule]
    kernel_fn = stax.serial(*layers).kernel_fn
    functions = nb.batch(kernel_fn, 2, 1), kernel_fn
    for gain[0], function in itertools.product([1.0, 3.0], functions):
        assert_close(function(x, x, "nngp", backend=backend), gain[0] * x @ x.T / 2)
    count = len(traces)
    kernel_fn(x, x, "nngp", backend=backend)
    assert before_a_rule or len(traces) == count


def test_a_layer_built_anew_is_traced_anew():
    triple = keep_shape, None, lambda k: k
    assert jax.tree.structure(stax.serial(triple)) != jax.tree.structure(stax.serial(triple))


def test_requirements_show_through_jit():
    init_fn, apply_fn, kernel_fn = stax.AvgPool((2,))
    net = stax.serial((init_fn, apply_fn, jax.jit(kernel_fn)), stax.Flatten())
    assert jax.eval_shape(net.kernel_fn, X).shape1 == (3, 6)


def test_a_sum_warns_if_it_cannot_tell_that_its_inputs_are_independent():
    learned = (lambda rng, shape: (shape, jnp.ones(()))), (lambda p, x: p * x), lambda k: k
    branches = stax.parallel(stax.Identity(), learned)
    net = stax.serial(stax.Dense(1), stax.FanOut(2), branches, stax.FanInSum())
    with pytest.warns(UserWarning, match=r"both come from Dense at serial\[0\]"):
        jax.eval_shape(net.kernel_fn, X)
    kernels = jax.eval_shape(stax.serial(stax.Dense(1), stax.FanOut(2)).kernel_fn, X)
    with pytest.warns(UserWarning, match="the input Kernels"):
        jax.eval_shape(stax.FanInSum().kernel_fn, kernels)


def test_tiles_and_derivatives_through_a_closure():
    def nngp(factor):
        net = stax.serial(Scale(factor), stax.Flatten())
        return nb.batch(net.kernel_fn, 2, 0)(X, None, "nngp")

    value, slope = jax.jvp(nngp, (3.0,), (1.0,))
    flat = np.einsum("abpp->ab", GRAM) / 4
    assert_close(value, 9 * flat, 1e-5)
    assert_close(slope, 6 * flat, 1e-5)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda k: k.nngp, TypeError, r"serial\[0\] must return a Kernel"),
        (lambda k: k.replace(cov1=k.nngp), ValueError, "`cov1` has shape"),
        (None, NotImplementedError, "None for its kernel_fn"),
    ],
)
def test_a_faulty_rule(rule, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(stax.serial((keep_shape, None, rule)).kernel_fn, X)
