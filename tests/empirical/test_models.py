"""The models of Flax, Equinox and Keras, each against a Jacobian taken in its library's own way."""

import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import finite
from support.agreement import assert_close

import ntkbatch as nb

CLOSE = 1e-5
X1, X2 = (x.astype(np.float32) for x in finite.draw((4, 3), (3, 3)))
KEY = jax.random.PRNGKey(0)


def ntk_fn(model, **options):
    method = nb.NtkImplementation.STRUCTURED_DERIVATIVES
    return nb.empirical_ntk_fn(model, (), implementation=method, **options)


def explicit(f, params, x1=X1, x2=X2):
    return finite.explicit_ntk(f, params, x1, x2)


def tiled(kernel_fn):
    return nb.batch(kernel_fn, 2, device_count=1)


@pytest.fixture
def compiles():
    """A list that grows by one with each compile."""
    seen, listening = [], [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: listening and "backend_compile" in event and seen.append(event)
    )
    yield seen
    listening.clear()


def test_importing_ntkbatch_imports_no_model_library():
    code = "import sys, ntkbatch; sys.exit(bool({'flax', 'equinox', 'keras'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"XLA_FLAGS": ""})


class Linen(nn.Module):
    def setup(self):
        self.first, self.norm, self.last = nn.Dense(5), nn.BatchNorm(), nn.Dense(2)
        self.drop = nn.Dropout(0.5)

    def encode(self, x, train=False):
        return jnp.tanh(self.norm(self.first(x), use_running_average=not train))

    def __call__(self, x, train=False, noisy=False):
        return self.last(self.drop(self.encode(x, train), deterministic=not noisy))


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(Linen().init, KEY, X1)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.uniform(0.2, 1, x.shape).astype(x.dtype), shapes)


def linen_ntk(variables, **keywords):
    def f(params, x):
        return Linen().apply(variables | {"params": params}, x, mutable=True, **keywords)[0]

    return explicit(f, variables["params"])


def test_linen_holds_other_collections_fixed(variables):
    wanted = linen_ntk(variables)
    assert_close(ntk_fn(Linen())(X1, X2, variables), wanted, CLOSE)
    assert_close(tiled(ntk_fn(Linen()))(X1, X2, params=variables), wanted, CLOSE)


def test_linen_method(variables):
    wanted = linen_ntk(variables, method="encode")
    assert_close(ntk_fn(Linen(), method="encode")(X1, X2, variables), wanted, CLOSE)
    assert_close(ntk_fn(Linen(), method=Linen.encode)(X1, X2, variables), wanted, CLOSE)
    with pytest.raises(ValueError, match="no method 'decode'"):
        ntk_fn(Linen(), method="decode")


def test_linen_in_training_mode(variables):
    kernel_fn = ntk_fn(Linen())
    assert_close(kernel_fn(X1, X2, variables, train=True), linen_ntk(variables, train=True), CLOSE)
    with pytest.raises(ValueError, match="coupled"):
        tiled(kernel_fn)(X1, X2, variables, train=True)
    with pytest.raises(ValueError, match="depend on `rng`"):
        tiled(kernel_fn)(X1, X2, variables, noisy=True, rng=KEY)
    with pytest.raises(ValueError, match="random numbers"):
        tiled(kernel_fn)(X1, X2, variables, noisy=True, rngs={"dropout": KEY})


def test_linen_collections_are_mutable_only_if_the_module_writes_to_them():
    class Modal(nn.Module):
        @nn.compact
        def __call__(self, x):
            training = self.is_mutable_collection("batch_stats")
            return nn.BatchNorm(not training, epsilon=0, use_bias=False, name="norm")(x)

    ones = np.ones(3, np.float32)
    stats = {"norm": {"mean": 0 * ones, "var": ones}}
    found = nb.empirical_ntk_fn(Modal())(
        X1, X2, {"params": {"norm": {"scale": ones}}, "batch_stats": stats}
    )
    assert_close(found, X1 @ X2.T / 3, CLOSE)


def test_frozen_layers_drop_out(variables):
    hidden = [Linen().apply(variables, x, method="encode") for x in (X1, X2)]
    wanted = (np.asarray(hidden[0]) @ np.asarray(hidden[1]).T + 1)[:, :, None, None] * np.eye(2)
    mask = {"params": {"first": False, "norm": False, "last": True}, "batch_stats": True}
    for trainable in (lambda name: name.startswith("params/last/"), mask):
        assert_close(ntk_fn(Linen(), trainable=trainable)(X1, X2, variables), wanted, CLOSE)
    with pytest.raises(ValueError, match=r"chooses no parameter.*'params/first/bias'"):
        ntk_fn(Linen(), trainable=lambda name: "head" in name)(X1, X2, variables)


class Nnx(nnx.Module):
    def __init__(self, seed):
        rngs, zeros = nnx.Rngs(seed), nnx.initializers.zeros  # Some versions keep it in the graph.
        self.first = nnx.Linear(3, 5, kernel_init=zeros, rngs=rngs)
        self.norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
        self.last = nnx.Linear(5, 2, kernel_init=zeros, rngs=rngs)
        draws = finite.draw((3, 5), (5, 2), seed=seed)
        for layer, draw in zip((self.first, self.last), draws, strict=True):
            layer.kernel = nnx.Param(jnp.asarray(draw, "float32"))

    def encode(self, x):
        return jnp.tanh(self.norm(self.first(x)))

    def __call__(self, x):
        return self.last(self.encode(x))


def nnx_ntk(model, method="__call__"):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def f(params, x):
        return getattr(nnx.merge(graph, params, jax.tree.map(lambda a: a, rest)), method)(x)

    return explicit(f, params)


def test_nnx_is_read_at_each_call():
    model, other = Nnx(0), Nnx(1)
    kernel_fn, wanted = ntk_fn(model), nnx_ntk(other)
    batched = tiled(kernel_fn)
    assert_close(batched(X1, X2), nnx_ntk(model), CLOSE)
    assert_close(kernel_fn(X1, X2, other), wanted, CLOSE)
    assert_close(kernel_fn(X1, X2, nnx.state(other, nnx.Param)), wanted, CLOSE)
    nnx.update(model, nnx.state(other))
    assert_close(kernel_fn(X1, X2), wanted, CLOSE)
    assert_close(batched(X1, X2), wanted, CLOSE)
    assert_close(ntk_fn(lambda m, x: m(x))(X1, X2, model), wanted, CLOSE)


def test_nnx_method_in_training_mode_leaves_the_statistics_alone():
    model = Nnx(0)
    model.train()
    found = ntk_fn(model, method=model.encode)(X1, X2)
    assert_close(found, nnx_ntk(model, "encode"), CLOSE)
    np.testing.assert_array_equal(model.norm.mean[...], 0)


class Shifted(nnx.Module):
    def __init__(self):
        self.w, self.table = nnx.Param(jnp.asarray(X2[:, :2])), jnp.asarray(X1[:1, :2])

    def __call__(self, x):
        return jnp.exp(x @ self.w[...] + self.table)


def test_a_bare_array_in_an_nnx_module_is_no_parameter():
    wanted = explicit(lambda w, x: jnp.exp(x @ w + X1[:1, :2]), X2[:, :2])
    assert_close(ntk_fn(Shifted())(X1, X2), wanted, CLOSE)


def test_an_nnx_module_is_expanded_about_its_weights_before_training():
    model = Shifted()
    series, before = nb.taylor_expand(model, model, 2), np.exp(X1 @ X2[:, :2] + X1[:1, :2])
    model.w[...] += 1
    step = X1.sum(1, keepdims=True)
    for params in (model, nnx.state(model, nnx.Param), None):
        assert_close(series(params, X1), before * (1 + step + step**2 / 2), CLOSE)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_second_model_does_not_recompile(library, variables, compiles):
    if library == "linen":
        calls = [(Linen(), jax.tree.map(lambda x, i=i: x + i, variables)) for i in (0, 1)]
        inside = jax.jit(lambda model, params: ntk_fn(model)(X1, X2, params), static_argnums=0)
    else:
        calls = [((Nnx if library == "nnx" else Equinox)(seed), None) for seed in (0, 1)]
        jit = nnx.jit if library == "nnx" else eqx.filter_jit
        inside = jit(lambda model, params: ntk_fn(model)(X1, X2, params))
    as_argument = jax.jit(lambda kernel_fn, params: kernel_fn(X1, X2, params))

    def every_way(model, params):
        kernel_fn = ntk_fn(model)
        return inside(model, params), as_argument(kernel_fn, params), kernel_fn(X1, X2, params)

    before = every_way(*calls[0])
    assert compiles
    compiles.clear()
    after = every_way(*calls[1])
    assert not compiles
    for old, new in zip(before, after, strict=True):
        assert_close(new, after[0], CLOSE)
        assert not np.allclose(old, new)


class Equinox(eqx.Module):
    weights: list
    gain: float
    activation: object
    drop: eqx.nn.Dropout

    def __init__(self, seed):
        self.weights = [w.astype(np.float32) for w in finite.draw((5, 3), (2, 5), seed=seed)]
        self.gain, self.activation, self.drop = 1.5, jnp.tanh, eqx.nn.Dropout(0.5)

    def __call__(self, x, shift=0, key=None):
        h = self.activation(self.gain * self.weights[0] @ x + shift)
        return self.weights[1] @ self.drop(h, key=key, inference=key is None)


def equinox_ntk(model, x1, x2, **mapped):
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return explicit(lambda p, x: jax.vmap(eqx.combine(p, rest))(x, **mapped), params, x1, x2)


def test_equinox_is_called_on_each_example():
    model = Equinox(0)
    wanted = equinox_ntk(model, X1, X2)
    assert_close(tiled(ntk_fn(model))(X1, X2), wanted, CLOSE)
    assert_close(ntk_fn(Equinox(1))(X1, X2, eqx.filter(model, eqx.is_array)), wanted, CLOSE)
    assert_close(ntk_fn(lambda m, x: jax.vmap(m)(x))(X1, X2, model), wanted, CLOSE)
    shift = X1[:, 0]
    found = ntk_fn(model)(X1, None, shift=(shift, shift), rng=KEY)
    wanted = equinox_ntk(model, X1, None, shift=shift, key=jax.random.split(KEY, 4))
    assert_close(found, wanted, CLOSE)


def test_a_linearized_equinox_module():
    old, new = Equinox(0), Equinox(1)
    (u, _), (new_u, new_v), v = old.weights, new.weights, old.weights[1]
    hidden = np.tanh(1.5 * X1 @ u.T)
    wanted = hidden @ new_v.T + ((1 - hidden**2) * (1.5 * X1 @ (new_u - u).T)) @ v.T
    assert_close(eqx.filter_jit(nb.linearize(old, old))(new, X1), wanted, CLOSE)


def test_equinox_layers():
    model = eqx.filter_jit(
        lambda key: eqx.nn.Sequential(
            [eqx.nn.Embedding(9, 4, key=key), eqx.nn.MLP(4, 2, 5, 1, key=key)]
        )
    )(KEY)
    ids = np.array([1, 8, 1, 0])
    assert_close(ntk_fn(model)(ids, None), equinox_ntk(model, ids, None), CLOSE)
    assert ntk_fn(model)._traits(ids, None).separable


def test_a_tree_that_mixes_arrays_with_anything():
    def f(p, x):
        assert p["name"] == "net"
        return p["activation"](x[:, p["order"]] @ p["w"])[:, : p["outputs"]]

    (w,), order = finite.draw((3, 4)), np.array([2, 0, 1])
    params = {"w": w, "name": "net", "activation": jnp.tanh, "order": order, "outputs": 2}
    wanted = explicit(lambda w, x: f(params | {"w": w}, x), w)
    assert_close(ntk_fn(f)(X1, X2, params), wanted, CLOSE)
    assert_close(tiled(ntk_fn(f))(X1, X2, params), wanted, CLOSE)


class Box:
    def __init__(self, value):
        self._value = value

    def __jax_array__(self):
        return jnp.asarray(self._value)


def test_objects_with_jax_array_stand_for_arrays():
    def f(w, x, gain):
        return gain * (x @ w)

    w, gain = Box(np.ones((3, 1), np.float32)), Box(np.float32(2))
    for kernel_fn in (ntk_fn(f), tiled(ntk_fn(f))):
        assert_close(kernel_fn(Box(X1), Box(X2), w, gain=gain)[..., 0, 0], 4 * X1 @ X2.T, CLOSE)
    product = nb.empirical_ntk_vp_fn(f, Box(X1), Box(X2), w, gain=gain)
    assert_close(product(Box(X2[:, :1])), 4 * X1 @ X2.T @ X2[:, :1], CLOSE)


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        import keras
    # Keras adds its biases by rank promotion.
    with jax.numpy_rank_promotion("allow"):
        yield keras


def keras_ntk(model, x1=X1, x2=X2, **keywords):
    fixed = [variable.value for variable in model.non_trainable_variables]
    params = [variable.value for variable in model.trainable_variables]
    return explicit(lambda p, x: model.stateless_call(p, fixed, x, **keywords)[0], params, x1, x2)


def test_keras(keras):
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dense(2)]
    )
    kernel_fn, wanted = ntk_fn(model), keras_ntk(model)
    assert_close(kernel_fn(keras.Variable(X1), X2), wanted, CLOSE)
    assert_close(tiled(kernel_fn)(X1, X2, model.trainable_variables), wanted, CLOSE)
    with pytest.raises(ValueError, match="coupled"):
        tiled(kernel_fn)(X1, X2, training=True)
    model.layers[0].trainable = False
    model.layers[2].kernel.assign(np.ones((5, 2)))
    assert_close(kernel_fn(X1, X2), keras_ntk(model), CLOSE)
    assert isinstance(model.layers[2].kernel.numpy(), np.ndarray)  # No tracer was left in it.
    with pytest.raises(ValueError, match="no weights yet"):
        ntk_fn(keras.Sequential([layers.Dense(2)]))(X1, X2)


def test_a_keras_model_is_expanded_about_its_weights_before_training(keras):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "exponential")])
    f_lin, before = nb.linearize(model, model.trainable_variables), np.asarray(model(X1))
    model.layers[0].bias.assign(np.ones(2))
    for params in (model.trainable_variables, None):
        assert_close(f_lin(params, X1), 2 * before, CLOSE)
    model.layers[0].bias.trainable = False
    with pytest.raises(ValueError, match="Other parameters are trainable"):
        f_lin(None, X1)
