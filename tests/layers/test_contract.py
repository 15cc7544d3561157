"""What every layer promises. A new layer joins with one line in `LAYERS`."""

import gc
import pickle
import weakref

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

from ntkbatch import stax
from ntkbatch._network import compiled as compiled_module
from ntkbatch._network.layer import Layer

X = np.random.RandomState(0).normal(size=(3, 3, 2, 2)).astype(np.float32)

# Name: the layer, given a hyperparameter, and its number of leaves.
LAYERS = {
    "serial": (lambda h: stax.serial(stax.Dense(2, h), stax.Relu()), 1),
    "parallel": (lambda h: stax.parallel(stax.Dense(2, h), stax.Identity()), 1),
    "FanOut": (lambda h: stax.FanOut(2), 0),
    "FanInSum": (lambda h: stax.FanInSum(), 0),
    "Identity": (lambda h: stax.Identity(), 0),
    "Dense": (lambda h: stax.Dense(2, h, h), 2),
    "Conv": (lambda h: stax.Conv(2, [2, 2], [1, 1], stax.Padding.SAME, h), 1),
    "AvgPool": (lambda h: stax.AvgPool([2, 1]), 0),
    "GlobalAvgPool": (lambda h: stax.GlobalAvgPool(), 0),
    "Flatten": (lambda h: stax.Flatten(), 0),
    "repeat": (lambda h: stax.repeat(stax.Dense(2, h), 3), 1),
    "FanInProd": (lambda h: stax.FanInProd(), 0),
    "FanInConcat": (lambda h: stax.FanInConcat(1), 0),
    "ConvLocal": (lambda h: stax.ConvLocal(2, (2, 1), W_std=h), 1),
    "ConvTranspose": (lambda h: stax.ConvTranspose(2, (2, 1), W_std=h), 1),
    "SumPool": (lambda h: stax.SumPool((2, 1)), 0),
    "GlobalSumPool": (lambda h: stax.GlobalSumPool(), 0),
    "LayerNorm": (lambda h: stax.LayerNorm(eps=0.5), 0),
    "Dropout": (lambda h: stax.Dropout(h / 2), 1),
    "Aggregate": (lambda h: stax.Aggregate(1), 0),
    "DotGeneral": (lambda h: stax.DotGeneral(rhs=h), 1),
    "Index": (lambda h: stax.Index(stax.Slice[:, 1:, 0]), 0),
    "ImageResize": (lambda h: stax.ImageResize((-1, 2, -1, -1), "linear"), 0),
    "GlobalSelfAttention": (
        lambda h: stax.GlobalSelfAttention(2, 2, 2, 1, True, *[h] * 5, W_pos_emb_std=h),
        6,
    ),
    "RNN": (lambda h: stax.RNN(2, stax.LeakyRelu(h / 4), h, h, h), 4),
    "Relu": (lambda h: stax.Relu(), 0),
    "LeakyRelu": (lambda h: stax.LeakyRelu(h), 1),
    "Abs": (lambda h: stax.Abs(), 0),
    "ABRelu": (lambda h: stax.ABRelu(-h, h), 2),
    "Erf": (lambda h: stax.Erf(h, h, h), 3),
    "Sin": (lambda h: stax.Sin(h, h, h), 3),
}
TRANSFORMED = list(LAYERS)
# These differ from Sin or Erf only in their formulas, which test_activations.py transforms.
LAYERS |= {
    "Sigmoid_like": (lambda h: stax.Sigmoid_like(), 0),
    "Cos": (lambda h: stax.Cos(h, h, h), 3),
    "Rbf": (lambda h: stax.Rbf(h), 1),
    "Exp": (lambda h: stax.Exp(h, h / 4), 2),
    "Gaussian": (lambda h: stax.Gaussian(h, -h), 2),
    "Gabor": (lambda h: stax.Gabor(), 0),
    "Gelu": (lambda h: stax.Gelu(True), 0),
    "Tanh": (lambda h: stax.Tanh(), 0),
    "Silu": (lambda h: stax.Silu(), 0),
    "Softplus": (lambda h: stax.Softplus(), 0),
    "Elu": (lambda h: stax.Elu(), 0),
    "Sign": (lambda h: stax.Sign(), 0),
    "ExpNormalized": (lambda h: stax.ExpNormalized(h, -h, True), 2),
    "Hermite": (lambda h: stax.Hermite(1), 0),
    "Monomial": (lambda h: stax.Monomial(2), 0),
    "RectifiedMonomial": (lambda h: stax.RectifiedMonomial(2), 0),
    "Polynomial": (lambda h: stax.Polynomial([h, -h]), 2),
    "Elementwise": (lambda h: stax.Elementwise(abs, pow), 0),
    "ElementwiseNumerical": (lambda h: stax.ElementwiseNumerical(abs, 2), 0),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def network(name, h):
    """The layer on Gaussian input, with one output."""
    middle = [LAYERS[name][0](h)]
    if name in ("FanOut", "parallel") or name.startswith("FanIn"):
        merge = name if name.startswith("FanIn") else "FanInSum"
        middle = [LAYERS[part][0](h) for part in ("FanOut", "parallel", merge)]
    if name == "RNN":
        middle.insert(0, stax.Index(stax.Slice[:, :, 0]))
    return stax.serial(stax.Dense(2, h, 0.1), *middle, stax.Flatten())


def test_the_table_has_every_layer():
    found = {name: getattr(stax, name) for name in stax.__all__}
    assert set(LAYERS) == {
        n for n, v in found.items() if isinstance(v, type) and issubclass(v, Layer)
    }


def test_classes_have_unequal_treedefs():
    trees = [jax.tree.structure(make(0.5)) for make, _ in LAYERS.values()]
    assert all((a == b) == (a is b) for a in trees for b in trees)
    assert jax.tree.structure(stax.Dense(1)) != jax.tree.structure(stax.Dense(1, b_std=0.0))


@every_layer
def test_is_a_triple_and_a_pytree(name):
    make, count = LAYERS[name]
    layer = make(np.float32(0.5))
    init_fn, apply_fn, kernel_fn = layer
    assert (init_fn, apply_fn) == (layer.init_fn, layer.apply_fn) == layer[:2]
    assert kernel_fn is layer[2] is layer[-1] is layer.kernel_fn
    assert [type(leaf) for leaf in jax.tree.leaves(kernel_fn)] == [float] * count
    assert repr(jax.tree.map(lambda h: 2 * h, layer)) == repr(make(1))
    for twin in (pickle.loads(pickle.dumps(layer)), eval(repr(layer), vars(stax))):
        assert jax.tree.flatten(twin) == jax.tree.flatten(layer)
    with pytest.raises(AttributeError, match="immutable"):
        layer.W_std = 2.0
    with pytest.raises(TypeError, match="no keyword 'wdith'"):
        type(layer)(wdith=1)


@pytest.fixture(scope="module")
def kernel():
    """The inputs' kernel costs more to compile than most layers, so it is computed once."""
    with unoptimized():
        return stax.Identity().kernel_fn(X)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms_tiles_and_one_trace(name, kernel, monkeypatch):
    traces, evaluate = [], compiled_module.evaluate
    monkeypatch.setattr(compiled_module, "evaluate", lambda *a: traces.append(1) or evaluate(*a))

    def ntk(net, k=kernel):
        return net.kernel_fn(k, None, "ntk")

    def with_slope(net):
        return jax.jvp(lambda h: ntk(network(name, h)), (net.layers[0].W_std,), (1.0,))

    nets = [network(name, h) for h in (1.24, 1.25, 1.26)]
    tile = kernel.slice(slice(None), slice(1, None))
    with unoptimized():
        stacked = jax.tree.map(lambda *h: np.array(h), *nets)
        values, slopes = map(np.asarray, jax.jit(jax.vmap(with_slope))(stacked))
        first = ntk(nets[0], tile)
        traces.clear()
        second = ntk(nets[1], tile)
    assert not traces
    assert_close(slopes[1], (values[2] - values[0]) / 0.02, 1e-3)
    own = np.eye(3, dtype=bool)[:, 1:] & (name == "Dropout")  # Only there do whole sets matter.
    for found, whole in ((first, values[0]), (second, values[1])):
        assert_close(np.where(own, whole[:, 1:], found), whole[:, 1:], 1e-5)


def test_no_tracer_leaks():
    def ntk(h):
        names = ("repeat", "Dropout", "DotGeneral", "GlobalSelfAttention", "Relu", "Flatten")
        return stax.serial(*(LAYERS[name][0](h) for name in names)).kernel_fn(X, None, "ntk")

    with jax.checking_leaks():
        assert jax.eval_shape(jax.vmap(ntk), np.ones(2, np.float32)).shape == (2, 3, 3)


@unoptimized()
def test_the_ways_people_compile_a_kernel_fn():
    net = network("Relu", 1.5)
    expected = net.kernel_fn(X, None, "ntk")
    for found in (
        jax.jit(net.kernel_fn, static_argnums=2)(X, None, "ntk"),
        jax.jit(net.kernel_fn, static_argnames="get")(X, get=("ntk",)).ntk,
        jax.jit(lambda f: f(X, get="ntk"))(net.kernel_fn),
        jax.jit(lambda f: f(X, get="ntk"), static_argnums=0)(net.kernel_fn),
    ):
        assert_close(found, expected, 1e-6)


@unoptimized()
def test_a_network_is_freed_without_a_collection():
    net = network("Relu", 1.5)
    net.kernel_fn(X, None, "ntk")
    alive = weakref.ref(net.kernel_fn.layer)
    gc.disable()
    try:
        del net
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("deep", "backend"),
    [
        (lambda block, depth: stax.serial(*[block] * depth), "xla"),
        (stax.repeat, "xla"),
        (stax.repeat, "reference"),
    ],
)
def test_the_traced_program_does_not_grow_with_depth(deep, backend):
    def size(depth):
        block = stax.serial(stax.Dense(1, 1.4, 0.1), stax.Relu())
        net = stax.serial(deep(block, depth), stax.Dense(1))
        jaxpr = jax.make_jaxpr(lambda x: net.kernel_fn(x, None, "ntk", backend=backend))(X[:, 0, 0])
        return str(jaxpr).count(" = ")

    assert size(1000) <= 1.5 * size(100)
